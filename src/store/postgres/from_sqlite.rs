//! Copies a SQLite store into an empty database, in one transaction.

use std::collections::BTreeSet;

use rusqlite::types::Value;

use crate::result::{Code, Failure};
use crate::store::package::snapshot;
use crate::store::release_folders::release_folder;
use crate::store::row::{Param, first};
use crate::store::{Database, Tx};

/// Each table, its columns, and an `ORDER BY` clause if the order of its rows matters.
const TABLES: [(&str, &str, &str); 14] = [
    ("releases", "skill_id, version, digest, body", ""),
    ("aliases", "skill_id, body", ""),
    ("health", "skill, body", ""),
    ("tokens", "hash, body", ""),
    ("claims", "slot, execution_id, expires, body", ""),
    ("kept", "key, position, time, expires, body", ""),
    ("done", "key, expires", ""),
    ("jobs", "id, time, expires, size, body, input", ""),
    ("outbox", "output, position, id, name, body", ""),
    ("choices", "key, body", ""),
    ("streaks", "rule, body", ""),
    ("tallies", "skill_id, version, since, count", ""),
    ("vectors", "model, text, vector", ""),
    (
        "audit",
        "seq, chain, position, hash, body, attempts, written",
        "ORDER BY seq",
    ),
];
/// One `INSERT` has at most this many rows, and about this many bytes.
const BATCH_ROWS: usize = 256;
const BATCH_BYTES: usize = 4 << 20;

impl Database {
    /// Copies the SQLite store in the state folder into this database, and makes SQLite refuse new calls and records.
    /// `check` sees the copy before it commits. Returns how many rows each table had.
    pub fn import_sqlite(
        &self,
        check: impl FnOnce(&Tx) -> Result<(), Failure>,
    ) -> Result<Vec<(&'static str, usize)>, Failure> {
        let old = Self::sqlite(self.folder().into());
        let refuse = |why: String| Err(Code::CHANGE_REFUSED.because(why));
        if !old.exists() {
            return refuse(format!("there is no SQLite store in {old}"));
        }
        // A write transaction, so that nothing is added to the SQLite store meanwhile.
        old.write(|from| {
            from.record_lost_calls()?;
            if from
                .one(
                    "SELECT execution_id FROM running LIMIT 1",
                    &[],
                    first::<String>,
                )?
                .is_some()
            {
                return refuse(
                    "a call is running on the SQLite store; stop what uses it first".into(),
                );
            }
            self.write(|to| {
                to.run("SET LOCAL idle_in_transaction_session_timeout = 0", &[])?;
                to.lock("registry", "")?;
                for (table, ..) in TABLES {
                    if to
                        .one(&format!("SELECT 1 FROM {table} LIMIT 1"), &[], first::<i64>)?
                        .is_some()
                    {
                        return refuse(format!(
                            "the database is not empty: it has rows in {table}"
                        ));
                    }
                }
                for digest in BTreeSet::from_iter(from.all(
                    "SELECT digest FROM releases",
                    &[],
                    first::<String>,
                )?) {
                    let folder = release_folder(old.folder(), &digest);
                    if snapshot::digest(&folder).ok().as_ref() != Some(&digest) {
                        return refuse(format!(
                            "the files in {} are damaged; publish that version again, or remove it",
                            folder.display()
                        ));
                    }
                    to.upload(&digest, &folder)?;
                }
                let counts = TABLES
                    .into_iter()
                    .map(|table| Ok((table.0, copy(from, to, table)?)))
                    .collect::<Result<_, Failure>>()?;
                // The rows' times are those of the SQLite store's clock.
                from.now()?;
                let clock = from.one("SELECT body FROM clock", &[], first::<String>)?;
                to.run("UPDATE clock SET body = ?", &[&clock])?;
                to.bump_catalog_revision()?;
                // A server that was left running would go on with a history of its own.
                for table in ["audit", "running", "claims", "jobs", "outbox"] {
                    from.run(&format!("CREATE TRIGGER IF NOT EXISTS moved_{table} BEFORE INSERT ON {table} BEGIN SELECT RAISE(ABORT, 'its store has moved to PostgreSQL'); END"), &[])?;
                }
                check(to).map(|()| counts)
            })
        })
    }
}

fn copy(from: &Tx, to: &Tx, (table, columns, order): (&str, &str, &str)) -> Result<usize, Failure> {
    let width = columns.split(',').count();
    let mut count = 0;
    let mut insert = |cells: &[Value]| {
        let rows =
            vec![format!("({})", vec!["?"; width].join(", ")); cells.len() / width].join(", ");
        count += to.run(
            &format!("INSERT INTO {table} ({columns}) VALUES {rows}"),
            &Vec::from_iter(cells.iter().map(|cell| cell as &dyn Param)),
        )?;
        Ok::<_, Failure>(())
    };
    let mut cells = Vec::new();
    let mut bytes = 0;
    from.rows(
        &format!("SELECT {columns} FROM {table} {order}"),
        &[],
        &mut |row| {
            bytes += row
                .0
                .iter()
                .map(|cell| {
                    rusqlite::types::ValueRef::from(cell)
                        .as_bytes()
                        .map_or(0, <[u8]>::len)
                })
                .sum::<usize>();
            cells.extend(row.0);
            if cells.len() == BATCH_ROWS * width || bytes > BATCH_BYTES {
                insert(&std::mem::take(&mut cells))?;
                bytes = 0;
            }
            Ok(())
        },
    )?;
    if !cells.is_empty() {
        insert(&cells)?;
    }
    Ok(count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_stored_column_is_moved() {
        let folder = tempfile::tempdir().unwrap();
        let sql = "SELECT t.name || ': ' || group_concat(c.name, ', ') FROM sqlite_schema t, pragma_table_info(t.name) c \
            WHERE t.type = 'table' AND t.name NOT IN ('clock', 'edition', 'running') GROUP BY t.name";
        let tables = Database::sqlite(folder.path().into())
            .read(|tx| tx.all(sql, &[], first::<String>))
            .unwrap();
        assert_eq!(
            BTreeSet::from_iter(tables),
            TABLES
                .iter()
                .map(|(table, columns, _)| format!("{table}: {columns}"))
                .collect()
        );
    }
}
