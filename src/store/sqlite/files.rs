//! Which files are at the database's paths. SQLite keeps using the files that it opened, whatever has their names now.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

pub const DATABASE: &str = "state.db";
pub const WAL: &str = "state.db-wal";
const SHARED_MEMORY: &str = "state.db-shm";

/// Tells one file from another. An inode's number can be reused, so it has the time of birth too, where that is known.
#[derive(Clone, Copy, PartialEq)]
pub struct Identity(u64, u64, Option<SystemTime>);

impl Identity {
    pub fn of(metadata: &Metadata) -> Self {
        Self(metadata.dev(), metadata.ino(), metadata.created().ok())
    }
}

/// The database's size and change time. A checkpoint changes them, and so does a copy over the file.
type Written = (u64, i64, i64);

fn written(database: Option<Metadata>) -> Written {
    database.map_or((0, 0, 0), |file| {
        (file.len(), file.ctime(), file.ctime_nsec())
    })
}

#[derive(Clone, Copy)]
pub struct Files {
    database: Option<Identity>,
    wal: Option<Identity>,
    shared_memory: Option<Identity>,
    pub written: Written,
    pub wal_size: u64,
}

impl Files {
    pub fn look(folder: &Path) -> Self {
        let [database, wal, shared_memory] =
            [DATABASE, WAL, SHARED_MEMORY].map(|name| fs::metadata(folder.join(name)).ok());
        Self {
            database: database.as_ref().map(Identity::of),
            wal: wal.as_ref().map(Identity::of),
            shared_memory: shared_memory.as_ref().map(Identity::of),
            written: written(database),
            wal_size: wal.map_or(0, |file| file.len()),
        }
    }

    /// The field of that name alone.
    pub fn written(folder: &Path) -> Written {
        written(fs::metadata(folder.join(DATABASE)).ok())
    }

    pub fn are_same(&self, other: &Self) -> bool {
        self.database == other.database
            && self.wal == other.wal
            && self.shared_memory == other.shared_memory
    }

    pub fn has_database(&self) -> bool {
        self.written.0 > 0
    }

    /// Whether the log of `earlier` is now beside another database. SQLite would apply it to that one.
    pub fn has_wal_of(&self, earlier: &Self) -> bool {
        self.database != earlier.database && self.wal == earlier.wal && self.wal_size > 0
    }
}
