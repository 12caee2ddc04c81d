//! Removes the slot folders that a killed keeper, or a power cut, left behind. A keeper holds a lock
//! on its folder, so a folder with no lock has no keeper.

use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use rustix::fs::Mode;

use super::slot_folder::{FOLDER_FLAGS, SCRATCH_PREFIX, SlotFolder, remove};

/// A folder that changed more recently may belong to a keeper that has not locked it yet.
const MIN_AGE: Duration = Duration::from_secs(60);

/// Marks the folder as in use until the returned file is closed.
pub fn lock(slot_folder: &SlotFolder) -> io::Result<File> {
    let folder = Path::new(&slot_folder.root).parent();
    let folder = open(folder.ok_or(io::ErrorKind::NotFound)?)?;
    folder.lock_shared()?;
    Ok(folder)
}

/// Removes this user's abandoned folders beside `slot_folder`. What cannot be removed is left for
/// the next try.
pub fn sweep(slot_folder: &SlotFolder) {
    let base = Path::new(&slot_folder.root).ancestors().nth(2);
    for entry in base.into_iter().flat_map(fs::read_dir).flatten().flatten() {
        let name = entry.file_name();
        if name.as_bytes().starts_with(SCRATCH_PREFIX.as_bytes()) {
            let _ = remove_if_abandoned(&entry.path());
        }
    }
}

fn remove_if_abandoned(path: &Path) -> io::Result<()> {
    let folder = open(path)?;
    let status = folder.metadata()?;
    let is_ours = status.uid() == rustix::process::geteuid().as_raw();
    let is_old = status.modified()?.elapsed().is_ok_and(|age| age > MIN_AGE);
    if is_ours && is_old && folder.try_lock().is_ok() {
        remove(path)?;
    }
    Ok(())
}

fn open(folder: &Path) -> io::Result<File> {
    Ok(rustix::fs::open(folder, FOLDER_FLAGS, Mode::empty())?.into())
}
