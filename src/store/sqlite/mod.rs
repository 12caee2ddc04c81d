//! The store as one file, for the processes of one machine.

pub mod lease;
mod open;

use std::path::Path;

use rusqlite::{Connection, params_from_iter};

use super::connections::Connections;
use super::tx::{Row, Values};
use super::{Database, Link, Mode, Tx};
use crate::result::{Code, Failure};

pub struct Sqlite(Connections<Connection>);

impl Sqlite {
    pub fn new() -> Self {
        Self(Connections::new())
    }

    pub(super) fn transact<T>(
        &self,
        store: &Database,
        mode: Mode,
        work: impl FnOnce(&Tx) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let mut kept = match mode {
            Mode::Read => self.0.for_reading(),
            Mode::Write | Mode::Durable => self.0.for_writing(),
        };
        let connection = kept.take().map_or_else(|| open::open(&store.folder), Ok);
        let connection = connection.map_err(|error| store.failed(error))?;
        let tx = Tx {
            link: Link::Sqlite(&connection),
            store,
            mode,
        };
        let wait_for_disk = |level| match mode {
            Mode::Durable => connection
                .pragma_update(None, "synchronous", level)
                .map_err(|error| store.failed(error)),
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
            &[],
        )?;
        let done = work(&tx);
        // After an error of the store's, the next use starts afresh.
        if !done
            .as_ref()
            .is_err_and(|failure| failure.is(Code::STORE_UNAVAILABLE))
        {
            tx.run(if done.is_ok() { "COMMIT" } else { "ROLLBACK" }, &[])?;
            *kept = wait_for_disk("NORMAL").ok().map(|()| connection);
        }
        done
    }
}

/// Gives `work` a store with nothing in it.
pub fn in_memory<T>(
    store: &Database,
    work: impl FnOnce(&Tx) -> Result<T, Failure>,
) -> Result<T, Failure> {
    let connection = open::empty().map_err(|error| store.failed(error))?;
    work(&Tx {
        link: Link::Sqlite(&connection),
        store,
        mode: Mode::Read,
    })
}

pub(super) fn rows(
    store: &Database,
    connection: &Connection,
    sql: &str,
    values: Values,
    take: &mut dyn FnMut(Row) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let failed = |error| store.failed(error);
    let mut statement = connection.prepare_cached(sql).map_err(failed)?;
    let columns = statement.column_count();
    let mut rows = statement
        .query_map(
            params_from_iter(values.iter().map(|value| value.value())),
            |row| (0..columns).map(|column| row.get(column)).collect(),
        )
        .map_err(failed)?;
    rows.try_for_each(|row| take(Row(row.map_err(failed)?)))
}

pub fn exists(folder: &Path) -> bool {
    folder.join(open::FILE).try_exists().unwrap_or(true)
}

pub fn check_room(store: &Database) -> Result<(), Failure> {
    const ROOM: u64 = 256 << 10;
    let disk = rustix::fs::statvfs(&store.folder).map_err(|error| store.failed(error))?;
    // A file system with no bound says that it has no blocks.
    if disk.f_blocks > 0 && disk.f_bavail.saturating_mul(disk.f_frsize) < ROOM {
        return Err(store.failed("its disk is full"));
    }
    Ok(())
}
