//! Locks for long work that only one of the processes that share the store may do, such as running a schedule. Taking
//! one writes nothing, and a process that dies loses its locks.

use std::path::PathBuf;

#[cfg(feature = "postgres")]
use super::postgres;
use super::sqlite;

/// It is released when it is dropped.
pub struct ExclusiveLock(pub(super) Held);

pub(super) enum Held {
    /// With the state folder.
    Sqlite(sqlite::lease::Held, PathBuf),
    #[cfg(feature = "postgres")]
    Postgres(postgres::Lease),
}

impl ExclusiveLock {
    /// Whether another process could take it now, because the state folder was replaced or the connection has ended.
    pub fn is_lost(&self) -> bool {
        match &self.0 {
            Held::Sqlite(held, folder) => !held.is_in(folder),
            #[cfg(feature = "postgres")]
            Held::Postgres(lease) => lease.is_lost(),
        }
    }
}
