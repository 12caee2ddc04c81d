//! The store as one file, for the processes of one machine.

pub mod lease;
mod open;
pub mod statement;

use std::path::Path;

use rusqlite::Connection;

use super::connections::Connections;
use super::error::folder_error;
use super::time::Clocks;
use super::tx::{self, Mode, Tx};
use crate::result::{Code, Failure};

pub struct Sqlite(Connections<Connection>);

impl Sqlite {
    pub fn new() -> Self {
        Self(Connections::new())
    }

    pub(super) fn transact<T>(
        &self,
        folder: &Path,
        mode: Mode,
        clocks: Clocks,
        work: impl FnOnce(&Tx) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let mut slot = match mode {
            Mode::Read => self.0.for_reading(),
            Mode::Write | Mode::Durable => self.0.for_writing(),
        };
        let connection = slot.take().map_or_else(|| open::open(folder), Ok);
        let connection = connection.map_err(|error| folder_error(folder, error))?;
        let tx = Tx::new(tx::Connection::Sqlite(&connection), folder, mode, clocks);
        let set_synchronous = |level| match mode {
            Mode::Durable => connection
                .pragma_update(None, "synchronous", level)
                .map_err(|error| folder_error(folder, error)),
            Mode::Read | Mode::Write => Ok(()),
        };
        // Closing the connection, as each early return does, rolls back.
        set_synchronous("FULL")?;
        tx.run(
            if mode == Mode::Read {
                "BEGIN"
            } else {
                "BEGIN IMMEDIATE"
            },
            &[],
        )?;
        let result = work(&tx);
        // After an error of the store's own, the connection is closed, and the next transaction opens a new one.
        if !result
            .as_ref()
            .is_err_and(|failure| failure.is(Code::STORE_UNAVAILABLE))
        {
            tx.run(if result.is_ok() { "COMMIT" } else { "ROLLBACK" }, &[])?;
            *slot = set_synchronous("NORMAL").ok().map(|()| connection);
        }
        result
    }
}

/// Runs `work` on an empty store in memory. `folder` is only named in errors.
pub fn in_memory<T>(
    folder: &Path,
    clocks: Clocks,
    work: impl FnOnce(&Tx) -> Result<T, Failure>,
) -> Result<T, Failure> {
    let connection = open::empty().map_err(|error| folder_error(folder, error))?;
    let connection = tx::Connection::Sqlite(&connection);
    work(&Tx::new(connection, folder, Mode::Read, clocks))
}

pub fn exists(folder: &Path) -> bool {
    folder.join(open::FILE).try_exists().unwrap_or(true)
}

pub fn check_disk_space(folder: &Path) -> Result<(), Failure> {
    const MIN_FREE_BYTES: u64 = 256 << 10;
    let disk = rustix::fs::statvfs(folder).map_err(|error| folder_error(folder, error))?;
    // A file system with no size limit reports that it has no blocks.
    if disk.f_blocks > 0 && disk.f_bavail.saturating_mul(disk.f_frsize) < MIN_FREE_BYTES {
        return Err(folder_error(folder, "its disk is full"));
    }
    Ok(())
}
