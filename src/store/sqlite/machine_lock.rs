//! Keeps a second machine away from the database. Its processes share memory, which a network file system does not
//! carry, so two machines that used one state folder, as with a home on NFS, would corrupt it.
//!
//! Each machine that has the database open holds a shared lock on a byte of its own, above the leases' bytes.

use std::fs::File;
use std::io;
use std::path::Path;

use nix::libc::F_RDLCK;

use super::lock_file::{self, RANGE};
use crate::base::clock;

/// The lock, or `None` if another machine has one.
pub fn take(folder: &Path) -> io::Result<Option<File>> {
    take_as(folder, clock::boot_id())
}

fn take_as(folder: &Path, machine: &str) -> io::Result<Option<File>> {
    let file = lock_file::open(folder)?;
    let own = RANGE + lock_file::offset(machine);
    lock_file::lock(&file, F_RDLCK, own)?;
    for others in [RANGE - 1..own, own + 1..2 * RANGE + 1] {
        if lock_file::is_locked(&file, others)? {
            return Ok(None);
        }
    }
    Ok(Some(file))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Database;

    #[test]
    fn a_store_that_another_machine_has_open_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let check = || Database::sqlite(folder.path().into()).check();
        let own = take(folder.path()).unwrap().unwrap();
        check().unwrap();
        assert!(take_as(folder.path(), "other").unwrap().is_none());
        drop(own);

        let other = take_as(folder.path(), "other").unwrap().unwrap();
        assert!(check().unwrap_err().message.contains("another machine"));
        drop(other);
        check().unwrap();
    }
}
