//! Each skill's health, as it is stored. `call::health` decides what it becomes. A key is a
//! manifest's absolute path, or `ID@VERSION`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rusqlite::{Row, params};

use super::{Store, Tx};
use crate::failure::Failure;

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
    /// Failed probes in a row.
    pub probes: u32,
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
    /// Replaces a record by what `change` makes of it, atomically among all processes. `change` may
    /// run twice: when it changes nothing, no write lock is taken.
    pub fn update_health<T>(
        &self,
        key: &Path,
        change: impl Fn(Option<&HealthRecord>) -> (HealthRecord, T),
    ) -> Result<T, Failure> {
        let old = self.read(|tx| tx.health(key))?;
        let (new, answer) = change(old.as_ref());
        if old == Some(new) {
            return Ok(answer);
        }
        self.write(|tx| {
            let (new, answer) = change(tx.health(key)?.as_ref());
            tx.set_health(key, &new)?;
            Ok(answer)
        })
    }
}

impl Tx<'_> {
    pub fn health(&self, key: &Path) -> Result<Option<HealthRecord>, Failure> {
        self.one("SELECT * FROM health WHERE skill = ?", [bytes(key)], record)
    }

    /// Every record with its key, by id.
    pub fn all_health(&self) -> Result<Vec<(PathBuf, HealthRecord)>, Failure> {
        self.all("SELECT * FROM health ORDER BY skill_id, skill", [], |row| {
            Ok((
                OsStr::from_bytes(row.get_ref(0)?.as_blob()?).into(),
                record(row)?,
            ))
        })
    }

    pub fn forget_health(&self, key: &Path) -> Result<(), Failure> {
        self.run("DELETE FROM health WHERE skill = ?", [bytes(key)])
            .map(drop)
    }

    fn set_health(&self, key: &Path, record: &HealthRecord) -> Result<(), Failure> {
        let outage = record.standing.outage.as_ref();
        let values = params![
            bytes(key),
            record.skill_id,
            record.version,
            record.content_digest,
            record.grants_digest,
            record.standing.timeouts,
            record.standing.probes,
            outage.map(|outage| &outage.cause),
            outage.map(|outage| outage.since),
            outage.map(|outage| outage.decided),
            outage.map(|outage| outage.wait),
            outage.map(|outage| outage.next_trial),
        ];
        self.run(
            "INSERT OR REPLACE INTO health VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            values,
        )
        .map(drop)
    }
}

fn bytes(key: &Path) -> &[u8] {
    key.as_os_str().as_bytes()
}

fn record(row: &Row) -> rusqlite::Result<HealthRecord> {
    let outage = |cause| -> rusqlite::Result<_> {
        Ok(Outage {
            cause,
            since: row.get(8)?,
            decided: row.get(9)?,
            wait: row.get(10)?,
            next_trial: row.get(11)?,
        })
    };
    Ok(HealthRecord {
        skill_id: row.get(1)?,
        version: row.get(2)?,
        content_digest: row.get(3)?,
        grants_digest: row.get(4)?,
        standing: Standing {
            timeouts: row.get(5)?,
            probes: row.get(6)?,
            outage: row.get::<_, Option<String>>(7)?.map(outage).transpose()?,
        },
    })
}
