//! Keeps the write-ahead log small beside what the state folder may hold.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use rusqlite::Connection;

use super::files::WAL;
use crate::store::disk::Disk;

/// The range of the length at which the log is copied into the database. Each copy waits for the disk twice.
const CHECKPOINT_BYTES: (u64, u64) = (64 << 10, 4 << 20);
/// A longer log is truncated when the store is opened, because the first process to open it reads all of the log.
pub const MAX_AT_OPEN: u64 = 512 << 10;
/// How long a log that has outgrown its bound waits for the readers that keep it from being used again.
pub const READERS_TIMEOUT: Duration = Duration::from_millis(100);

/// The most that the log should take, when the audit log may take `max_audit_bytes`.
pub fn bound(folder: &Path, max_audit_bytes: u64) -> io::Result<u64> {
    let room = Disk::of(folder)?.size.min(max_audit_bytes);
    Ok(2 * (room / 32).clamp(CHECKPOINT_BYTES.0, CHECKPOINT_BYTES.1))
}

/// Has SQLite begin the log again at half of `bound`, which leaves room for the transaction that passes that.
pub fn configure(connection: &Connection, bound: u64) -> rusqlite::Result<()> {
    let page_size: u32 = connection.pragma_query_value(None, "page_size", |row| row.get(0))?;
    connection.pragma_update(None, "wal_autocheckpoint", bound as u32 / 2 / page_size)?;
    connection.pragma_update(None, "journal_size_limit", bound as u32)
}

/// Empties the log if it is longer than `bytes`. If other connections use it for longer than `timeout`, or the disk is
/// full, it stays as it is until the next try.
pub fn truncate_if_over(
    bytes: u64,
    folder: &Path,
    connection: &Connection,
    timeout: Duration,
) -> Result<(), rusqlite::Error> {
    if fs::metadata(folder.join(WAL)).is_ok_and(|wal| wal.len() > bytes) {
        let usual: u32 = connection.pragma_query_value(None, "busy_timeout", |row| row.get(0))?;
        connection.busy_timeout(timeout)?;
        let _ = connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)");
        connection.pragma_update(None, "busy_timeout", usual)?;
    }
    Ok(())
}
