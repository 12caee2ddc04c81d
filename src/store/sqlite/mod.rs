//! The store as one file, for the processes of one machine.

pub mod lease;
mod open;

use std::path::Path;
use std::sync::Mutex;

use rusqlite::{Connection, params_from_iter};

use super::tx::{Row, Values};
use super::{Link, Mode, Store, Tx};
use crate::failure::{Code, Failure};
use crate::sync::lock;

/// It is opened on first use.
#[derive(Default)]
pub struct Sqlite(Mutex<Option<Connection>>);

impl Sqlite {
    pub(super) fn transact<T>(
        &self,
        store: &Store,
        mode: Mode,
        work: impl FnOnce(&Tx) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let mut kept = lock(&self.0);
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

    pub(super) fn is_open(&self) -> bool {
        lock(&self.0).is_some()
    }

    /// Saves their first use the time. That use reports any error.
    pub(super) fn compile(&self, statements: &[&str]) {
        if let Some(connection) = &*lock(&self.0) {
            statements
                .iter()
                .for_each(|sql| _ = connection.prepare_cached(sql));
        }
    }
}

/// Gives `work` a store with nothing in it.
pub fn in_memory<T>(
    store: &Store,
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
    store: &Store,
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

pub fn check_room(store: &Store) -> Result<(), Failure> {
    const ROOM: u64 = 256 << 10;
    let disk = rustix::fs::statvfs(&store.folder).map_err(|error| store.failed(error))?;
    // A file system with no bound says that it has no blocks.
    if disk.f_blocks > 0 && disk.f_bavail.saturating_mul(disk.f_frsize) < ROOM {
        return Err(store.failed("its disk is full"));
    }
    Ok(())
}
