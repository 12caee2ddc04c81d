//! Finds where a private copy differs from its index, and takes that out of it again.

use std::collections::{BTreeMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;

use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use rustix::fs::FileType;

use super::change_set::have_same_bytes;
use super::index::{Copied, Index};
use super::refresh::{FILE_ACCESS, FOLDER_ACCESS};
use super::tree::{self, Stamp, Tree, at};
use super::walk::{WalkError, walk};

/// What the copy now has at each path whose stamp differs from the index's.
pub type Differences = BTreeMap<OsString, Option<Stamp>>;

/// Walks the copy. Whatever the program has closed is opened again.
pub fn find(workspace: &Tree, copy: &Tree, index: &Index) -> Result<Differences, WalkError> {
    let open = |path: &OsStr, mode| {
        fs::set_permissions(copy.path.join(path), Permissions::from_mode(mode))
    };
    fs::set_permissions(&copy.path, Permissions::from_mode(FOLDER_ACCESS))?;
    let entries = walk(copy, &|path, stamp| {
        let access = match stamp.kind() {
            FileType::Directory if index.0.get(path).is_some_and(|copied| copied.is_withheld) => {
                return true;
            }
            FileType::Directory => FOLDER_ACCESS,
            FileType::RegularFile => FILE_ACCESS,
            _ => 0,
        };
        if stamp.mode & access != access {
            // If this fails, so does reading it.
            let _ = open(path, stamp.permissions() | access);
        }
        false
    })?;
    let mut differences = Differences::new();
    // On a tmpfs, a write through a mapping leaves the stamp as it was.
    let must_read = statfs(&copy.path)
        .map_err(io::Error::from)?
        .filesystem_type()
        == TMPFS_MAGIC;
    let mut known = 0;
    for entry in &entries {
        let copied = index.0.get(&entry.path);
        if entry.is_withheld && !copied.is_some_and(|copied| copied.is_withheld) {
            return Err(at(&entry.path)(io::ErrorKind::PermissionDenied.into()).into());
        }
        known += usize::from(copied.is_some());
        match copied.filter(|copied| copied.copy == entry.stamp) {
            None => _ = differences.insert(entry.path.clone(), Some(entry.stamp)),
            Some(copied)
                if must_read
                    && entry.stamp.is_file()
                    && has_other_bytes(workspace, copy, &entry.path, copied)? =>
            {
                let stamp = Stamp {
                    modified: tree::now(),
                    ..entry.stamp
                };
                differences.insert(entry.path.clone(), Some(stamp));
            }
            Some(_) => {}
        }
    }
    if known < index.0.len() {
        let present: HashSet<_> = entries.iter().map(|entry| &entry.path).collect();
        let gone = index.0.keys().filter(|path| !present.contains(path));
        differences.extend(gone.map(|path| (path.clone(), None)));
    }
    Ok(differences)
}

/// Removes all differences from the copy, so that the next call sees nothing of them. Its refresh fills the gaps.
pub fn purge(copy: &Tree, index: &mut Index, differences: &Differences) -> io::Result<()> {
    for (path, now) in differences {
        match index.0.get_mut(path) {
            Some(copied)
                if copied.copy.is_folder()
                    && !copied.is_withheld
                    && now.is_some_and(|now| now.is_folder()) =>
            {
                // No folder has this stamp, so the refresh resets this one.
                copied.original.changed = i64::MIN;
            }
            _ => {
                index.0.remove(path);
                copy.remove_all(path).map_err(at(path))?;
            }
        }
    }
    Ok(())
}

/// Whether the copy's file has other bytes than its original, which nobody has changed.
fn has_other_bytes(
    workspace: &Tree,
    copy: &Tree,
    path: &OsStr,
    copied: &Copied,
) -> io::Result<bool> {
    let Ok(original) = workspace.file(path) else {
        return Ok(false);
    };
    Ok(!have_same_bytes(&original, copy.file(path)?)? && Stamp::of(original)? == copied.original)
}
