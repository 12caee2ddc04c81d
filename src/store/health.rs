//! Each skill's health, as it is stored. `call::health` decides what it becomes.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rusqlite::{Connection, OptionalExtension, Row, TransactionBehavior, params};

use super::Store;
use crate::failure::Failure;

/// Times are milliseconds since 1970. The last five columns are null together, while it is healthy.
pub(super) const TABLE: &str = "
    CREATE TABLE health (
        skill BLOB PRIMARY KEY,
        skill_id TEXT NOT NULL,
        version TEXT NOT NULL,
        content_digest TEXT NOT NULL,
        grants_digest TEXT NOT NULL,
        timeouts INTEGER NOT NULL,
        cause TEXT,
        since INTEGER,
        decided INTEGER,
        wait INTEGER,
        next_trial INTEGER
    ) STRICT, WITHOUT ROWID";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HealthRecord {
    pub skill_id: String,
    pub version: String,
    /// What `standing` is about. Both are empty while there is nothing against the skill.
    pub content_digest: String,
    pub grants_digest: String,
    pub standing: Standing,
}

/// What there is against a skill. The default is nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Standing {
    /// Timeouts in a row.
    pub timeouts: u32,
    pub outage: Option<Outage>,
}

/// A time of being unhealthy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outage {
    /// The code of the last failure.
    pub cause: String,
    pub since: i64,
    /// When `next_trial` was set.
    pub decided: i64,
    /// The wait that the last failure earned.
    pub wait: i64,
    pub next_trial: i64,
}

impl Store {
    /// Replaces the record of the manifest at `path` by what `change` makes of it, atomically among
    /// all processes. `change` may run twice: when it changes nothing, no write lock is taken.
    pub fn update_health<T>(
        &self,
        path: &Path,
        mut change: impl FnMut(Option<&HealthRecord>) -> (HealthRecord, T),
    ) -> Result<T, Failure> {
        self.with(|connection| {
            let old = read(connection, path)?;
            let (new, answer) = change(old.as_ref());
            if old == Some(new) {
                return Ok(answer);
            }
            let transaction =
                connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let old = read(&transaction, path)?;
            let (new, answer) = change(old.as_ref());
            if old.as_ref() != Some(&new) {
                write(&transaction, path, &new)?;
            }
            transaction.commit()?;
            Ok(answer)
        })
    }

    /// Every record, by id.
    pub fn all_health(&self) -> Result<Vec<(PathBuf, HealthRecord)>, Failure> {
        self.with(|connection| {
            let mut all = connection.prepare("SELECT * FROM health ORDER BY skill_id, skill")?;
            let entry = |row: &Row| {
                Ok((
                    OsStr::from_bytes(&row.get::<_, Vec<u8>>(0)?).into(),
                    record(row)?,
                ))
            };
            all.query_map([], entry)?.collect()
        })
    }

    pub fn forget_health(&self, path: &Path) -> Result<(), Failure> {
        self.with(|connection| {
            connection
                .execute("DELETE FROM health WHERE skill = ?", [key(path)])
                .map(drop)
        })
    }
}

fn key(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

fn read(connection: &Connection, path: &Path) -> rusqlite::Result<Option<HealthRecord>> {
    connection
        .prepare_cached("SELECT * FROM health WHERE skill = ?")?
        .query_row([key(path)], record)
        .optional()
}

fn record(row: &Row) -> rusqlite::Result<HealthRecord> {
    let outage = |cause| -> rusqlite::Result<_> {
        Ok(Outage {
            cause,
            since: row.get(7)?,
            decided: row.get(8)?,
            wait: row.get(9)?,
            next_trial: row.get(10)?,
        })
    };
    Ok(HealthRecord {
        skill_id: row.get(1)?,
        version: row.get(2)?,
        content_digest: row.get(3)?,
        grants_digest: row.get(4)?,
        standing: Standing {
            timeouts: row.get(5)?,
            outage: row.get::<_, Option<String>>(6)?.map(outage).transpose()?,
        },
    })
}

fn write(connection: &Connection, path: &Path, record: &HealthRecord) -> rusqlite::Result<()> {
    let outage = record.standing.outage.as_ref();
    let values = params![
        key(path),
        record.skill_id,
        record.version,
        record.content_digest,
        record.grants_digest,
        record.standing.timeouts,
        outage.map(|outage| &outage.cause),
        outage.map(|outage| outage.since),
        outage.map(|outage| outage.decided),
        outage.map(|outage| outage.wait),
        outage.map(|outage| outage.next_trial),
    ];
    connection
        .execute(
            "INSERT OR REPLACE INTO health VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            values,
        )
        .map(drop)
}
