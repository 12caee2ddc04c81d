//! The room on the state folder's disk. On a gateway, that can be a partition of a few megabytes.

use std::path::Path;

use super::Tx;
use super::error::folder_error;
use super::row::first;
use crate::result::Failure;

/// With less than this free, no call is begun, as its end could not be recorded.
const MIN_FREE_BYTES: u64 = 256 << 10;
/// With less room than this, the tables that have a bound stop growing, so that calls can go on.
const LOW_BYTES: u64 = 1 << 20;

pub(super) struct Disk {
    pub size: u64,
    free: u64,
}

impl Disk {
    pub fn of(folder: &Path) -> std::io::Result<Self> {
        let disk = rustix::fs::statvfs(folder)?;
        // A file system with no size limit reports that it has no blocks.
        let bytes = |blocks: u64| match disk.f_blocks {
            0 => u64::MAX,
            _ => blocks.saturating_mul(disk.f_frsize),
        };
        Ok(Self {
            size: bytes(disk.f_blocks),
            free: bytes(disk.f_bavail),
        })
    }

    pub fn is_full(&self) -> bool {
        self.free < MIN_FREE_BYTES
    }
}

impl Tx<'_> {
    /// The disk's size, if the database has little room left: on the disk, and in the pages that it can use again.
    pub(super) fn nearly_full_disk(&self) -> Result<Option<u64>, Failure> {
        if self.is_shared() {
            return Ok(None);
        }
        let disk = Disk::of(self.folder).map_err(|error| folder_error(self.folder, error))?;
        if disk.free >= LOW_BYTES {
            return Ok(None);
        }
        let sql = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size";
        let reusable = self.one(sql, &[], first::<i64>)?.unwrap_or(0) as u64;
        Ok((disk.free + reusable < LOW_BYTES).then_some(disk.size))
    }
}
