//! What lasts between calls: one SQLite file in the state folder, shared by every process that uses
//! that folder, and the published skills' files beside it. Nothing outside this module writes SQL.
//! Its callers decide, within a transaction that it gives them.

mod audit;
mod claims;
mod contents;
mod health;
mod lease;
mod open;
mod record;
mod registry;
mod rules;
mod tokens;
mod vectors;

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rusqlite::{Connection, Params, Row};
use serde::de::DeserializeOwned;

use crate::failure::{Code, Failure};
use crate::sync::lock;
pub use audit::{Entry, Filter};
pub use claims::Claim;
pub use contents::Shelf;
pub use health::{HealthRecord, Outage, Standing, Suspect};
pub use lease::Lease;
pub use record::{Alert, Attempt, Kind, Record};
pub use registry::{Aliases, Canary, Release, Sample, Withdrawn};
pub use rules::Streak;
pub use tokens::Token;

pub struct Store {
    folder: PathBuf,
    /// Opened on first use.
    connection: Mutex<Option<Connection>>,
}

/// A transaction. It is committed if the work that it is given succeeds.
pub struct Tx<'a> {
    sql: &'a Connection,
    store: &'a Store,
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Read,
    Write,
    Durable,
}

impl Store {
    pub fn new(folder: PathBuf) -> Self {
        Self {
            folder,
            connection: Mutex::default(),
        }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Opens the store, and creates it if need be.
    pub fn check(&self) -> Result<(), Failure> {
        self.read(|_| Ok(()))
    }

    /// Sees one state of the store, and waits for no writer.
    pub fn read<T>(&self, work: impl FnOnce(&Tx) -> Result<T, Failure>) -> Result<T, Failure> {
        self.transact(Mode::Read, work)
    }

    /// As `read`, for commands that only look: a store that is not there is empty, and is not created.
    pub fn look<T>(&self, work: impl FnOnce(&Tx) -> Result<T, Failure>) -> Result<T, Failure> {
        if self.exists() {
            return self.read(work);
        }
        let sql = &open::empty().map_err(|error| self.failed(error))?;
        work(&Tx { sql, store: self })
    }

    /// Alone among all processes. What it writes outlasts this process, and perhaps not a power cut.
    pub fn write<T>(&self, work: impl FnOnce(&Tx) -> Result<T, Failure>) -> Result<T, Failure> {
        self.transact(Mode::Write, work)
    }

    /// As `write`, and waits for the disk.
    pub fn write_durably<T>(
        &self,
        work: impl FnOnce(&Tx) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        self.transact(Mode::Durable, work)
    }

    /// Refuses to begin what there might be no room to finish.
    pub fn check_room(&self) -> Result<(), Failure> {
        const ROOM: u64 = 256 << 10;
        let disk = rustix::fs::statvfs(&self.folder).map_err(|error| self.failed(error))?;
        // A file system with no bound says that it has no blocks.
        if disk.f_blocks > 0 && disk.f_bavail.saturating_mul(disk.f_frsize) < ROOM {
            return Err(self.failed(open::Error::Full));
        }
        Ok(())
    }

    pub fn exists(&self) -> bool {
        self.folder.join(open::FILE).try_exists().unwrap_or(true)
    }

    fn transact<T>(
        &self,
        mode: Mode,
        work: impl FnOnce(&Tx) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let mut kept = lock(&self.connection);
        let connection = kept.take().map_or_else(|| open::open(&self.folder), Ok);
        let connection = connection.map_err(|error| self.failed(error))?;
        let tx = Tx {
            sql: &connection,
            store: self,
        };
        let wait_for_disk = |level| match mode {
            Mode::Durable => connection
                .pragma_update(None, "synchronous", level)
                .map_err(|error| self.failed(error)),
            Mode::Read | Mode::Write => Ok(()),
        };
        // Closing the connection, as each early return does, rolls back.
        wait_for_disk("FULL")?;
        tx.run(
            if mode == Mode::Read {
                "BEGIN"
            } else {
                "BEGIN IMMEDIATE"
            },
            [],
        )?;
        let done = work(&tx);
        // After an error of the store's, the next use starts afresh.
        if !done
            .as_ref()
            .is_err_and(|failure| failure.is(Code::STORE_UNAVAILABLE))
        {
            tx.run(if done.is_ok() { "COMMIT" } else { "ROLLBACK" }, [])?;
            *kept = wait_for_disk("NORMAL").ok().map(|()| connection);
        }
        done
    }

    fn failed(&self, error: impl Display) -> Failure {
        unavailable(format!(
            "cannot use the state folder {}: {error}",
            self.folder.display()
        ))
    }
}

impl Tx<'_> {
    /// Returns how many rows it changed.
    fn run(&self, sql: &str, values: impl Params) -> Result<usize, Failure> {
        let changed = self
            .sql
            .prepare_cached(sql)
            .and_then(|mut statement| statement.execute(values));
        changed.map_err(|error| self.store.failed(error))
    }

    fn each<T>(
        &self,
        sql: &str,
        values: impl Params,
        read: impl FnMut(&Row) -> rusqlite::Result<T>,
        mut take: impl FnMut(T) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let failed = |error| self.store.failed(error);
        let mut statement = self.sql.prepare_cached(sql).map_err(failed)?;
        let mut rows = statement.query_map(values, read).map_err(failed)?;
        rows.try_for_each(|row| take(row.map_err(failed)?))
    }

    fn all<T>(
        &self,
        sql: &str,
        values: impl Params,
        read: impl FnMut(&Row) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>, Failure> {
        let mut all = Vec::new();
        self.each(sql, values, read, |row| {
            all.push(row);
            Ok(())
        })?;
        Ok(all)
    }

    /// For a query that gives one row at most.
    fn one<T>(
        &self,
        sql: &str,
        values: impl Params,
        read: impl FnMut(&Row) -> rusqlite::Result<T>,
    ) -> Result<Option<T>, Failure> {
        Ok(self.all(sql, values, read)?.pop())
    }
}

/// What the JSON in a row's first column holds.
fn body<T: DeserializeOwned>(row: &Row) -> rusqlite::Result<T> {
    serde_json::from_str(row.get_ref(0)?.as_str()?).map_err(|error| {
        rusqlite::Error::FromSqlConversionFailure(0, rusqlite::types::Type::Text, error.into())
    })
}

/// For when there is no place for a store.
pub fn homeless() -> Failure {
    unavailable("there is no state folder, as this user has no home")
}

fn unavailable(message: impl Into<String>) -> Failure {
    Code::STORE_UNAVAILABLE.because(message).suggest(
        "Mend that, or set SANDBOX_HOME to a folder that you can write. `exec --no-state` runs a skill by its path with no health and no record.",
    )
}
