//! The store as one file, for the processes of one machine.

mod files;
pub mod lease;
mod lock_file;
mod machine_lock;
mod open;
mod pool;
pub mod statement;
mod wal;

use std::path::Path;
use std::sync::Arc;

use super::connections::Connections;
use super::disk::Disk;
use super::error::folder_error;
use super::time::Clocks;
use super::tx::{self, Mode, Tx};
use crate::result::{Code, Failure};
use lease::Lease;
use pool::{Pool, Taken};

pub struct Sqlite {
    pool: Arc<Pool>,
    /// The right to take a connection from the pool. So writers queue here, and not in SQLite's busy handler.
    turns: Connections<()>,
    /// `audit.max_size`, by which the write-ahead log is sized.
    pub max_audit_bytes: u64,
}

impl Sqlite {
    pub fn new(folder: &Path, max_audit_bytes: u64) -> Self {
        Self {
            pool: Pool::of(folder),
            turns: Connections::new(),
            max_audit_bytes,
        }
    }

    pub(super) fn transact<T>(
        &self,
        folder: &Path,
        mode: Mode,
        clocks: Clocks,
        work: impl FnOnce(&Tx) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let _turn = match mode {
            Mode::Read => self.turns.for_reading(),
            Mode::Write | Mode::Durable => self.turns.for_writing(),
        };
        let taken = self.pool.take(self.max_audit_bytes);
        let taken = taken.map_err(|error| folder_error(folder, error))?;
        let begin = match mode {
            Mode::Read => "BEGIN",
            Mode::Write | Mode::Durable => "BEGIN IMMEDIATE",
        };
        // Closing the connection, as each early return does, rolls back.
        set_synchronous(&taken, mode, "FULL").map_err(|error| folder_error(folder, error))?;
        statement::run(folder, &taken.connection, begin, &[])?;
        finish(taken, folder, mode, clocks, work)
    }

    /// Reads with a connection that is free now. If there is none, or the database is locked, it gives `work` back.
    pub(super) fn try_read<T, W: FnOnce(&Tx) -> Result<T, Failure>>(
        &self,
        folder: &Path,
        clocks: Clocks,
        work: W,
    ) -> Result<Result<T, Failure>, W> {
        match self.pool.try_take() {
            Some(taken) if open::begin_read_at_once(&taken.connection).is_ok() => {
                Ok(finish(taken, folder, Mode::Read, clocks, work))
            }
            _ => Err(work),
        }
    }

    pub fn release_memory(&self) {
        self.pool.release_memory();
    }

    pub fn lease(&self, folder: &Path, execution_id: &str) -> Result<Lease, Failure> {
        let lease = self.pool.leases.take(folder, execution_id);
        lease.map_err(|error| folder_error(folder, error))
    }
}

/// Runs `work` in the transaction that `taken` has begun, and ends that.
fn finish<T>(
    taken: Taken,
    folder: &Path,
    mode: Mode,
    clocks: Clocks,
    work: impl FnOnce(&Tx) -> Result<T, Failure>,
) -> Result<T, Failure> {
    let tx = Tx::new(
        tx::Connection::Sqlite(&taken.connection),
        folder,
        mode,
        clocks,
    );
    let result = work(&tx);
    match &result {
        // After an error of the store's own, the next transaction opens a new connection.
        Err(failure) if failure.is(Code::STORE_UNAVAILABLE) => return result,
        Ok(_) if mode != Mode::Read => taken
            .commit()
            .map_err(|error| folder_error(folder, error))?,
        _ => _ = tx.run("ROLLBACK", &[])?,
    }
    if set_synchronous(&taken, mode, "NORMAL").is_ok() {
        taken.keep();
    }
    result
}

/// Only a durable transaction changes that setting.
fn set_synchronous(taken: &Taken, mode: Mode, level: &str) -> rusqlite::Result<()> {
    match mode {
        Mode::Durable => taken.connection.pragma_update(None, "synchronous", level),
        Mode::Read | Mode::Write => Ok(()),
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
    folder.join(files::DATABASE).try_exists().unwrap_or(true)
}

pub fn check_disk_space(folder: &Path) -> Result<(), Failure> {
    let disk = Disk::of(folder).map_err(|error| folder_error(folder, error))?;
    if disk.is_full() {
        return Err(folder_error(folder, "its disk is full"));
    }
    Ok(())
}
