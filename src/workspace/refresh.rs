//! Makes a private copy equal to the workspace. Only what has another stamp than last time is copied.

use std::collections::{BTreeSet, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use tokio_util::sync::CancellationToken;

use super::git_index;
use super::index::{Copied, Index};
use super::tree::{Stamp, Tree, at, is_gone, modified_at, parent_of, wait_until_settled};
use super::walk::Entry;

/// The owner's rights on each folder of a copy, so that it can be filled and emptied.
pub const FOLDER_ACCESS: u32 = 0o700;
pub const FILE_ACCESS: u32 = 0o400;
/// A disk keeps this much free, or a tenth of its size if that is less.
const MAX_RESERVE: u64 = 256 << 20;

/// `entries` are the workspace's, each after its folder. After an error the copy is of no use.
pub fn refresh(
    workspace: &Tree,
    entries: &[Entry],
    copy: &Tree,
    index: &mut Index,
    cancel: &CancellationToken,
) -> io::Result<()> {
    let mut wanted = Vec::new();
    let mut folders = BTreeSet::from([OsString::new()]);
    let mut kept = 0;
    for entry in entries {
        match index.0.get_mut(&entry.path) {
            Some(copied) if copied.is_withheld != entry.is_withheld => wanted.push(entry),
            Some(copied) if copied.original == entry.stamp => kept += 1,
            Some(copied)
                if copied.original.is_folder() && entry.stamp.is_folder() && !entry.is_withheld =>
            {
                copied.original = entry.stamp;
                folders.insert(entry.path.clone());
                kept += 1;
            }
            _ => wanted.push(entry),
        }
    }
    let mut stale = Vec::from_iter(
        wanted
            .iter()
            .filter_map(|entry| Some(index.0.remove_entry(&entry.path)?.0)),
    );
    if index.0.len() > kept {
        let present: HashSet<_> = entries.iter().map(|entry| &entry.path).collect();
        stale.extend(
            index
                .0
                .extract_if(|path, _| !present.contains(path))
                .map(|(path, _)| path),
        );
    }
    stale.sort();
    for path in &stale {
        copy.remove_all(path).map_err(at(path))?;
        folders.insert(parent_of(path).into());
    }

    let readable = || {
        wanted
            .iter()
            .filter(|entry| !entry.is_withheld && !entry.stamp.is_folder())
            .map(|entry| &entry.stamp)
    };
    check_room(
        copy.folder("".as_ref())?,
        readable().map(|stamp| stamp.size).sum(),
    )?;
    wait_until_settled(readable());
    let mut written = Vec::new();
    for entry in wanted {
        if cancel.is_cancelled() {
            return Err(io::ErrorKind::Interrupted.into());
        }
        folders.insert(parent_of(&entry.path).into());
        match add(workspace, copy, entry) {
            Ok(copied) => {
                if entry.stamp.is_folder() && !copied.is_withheld {
                    folders.insert(entry.path.clone());
                }
                written.push(copied.copy);
                index.0.insert(entry.path.clone(), copied);
            }
            Err(error) if is_gone(&error) => {}
            Err(error) => return Err(at(&entry.path)(error)),
        }
    }
    for path in folders {
        if path.is_empty() {
            reset_folder(copy.folder(&path)?, &Stamp::of(workspace.folder(&path)?)?)?;
        } else if let Some(copied) = index
            .0
            .get_mut(&path)
            .filter(|copied| copied.copy.is_folder() && !copied.is_withheld)
        {
            copied.copy = reset_folder(copy.folder(&path)?, &copied.original).map_err(at(&path))?;
            written.push(copied.copy);
        }
    }
    wait_until_settled(written.iter());
    Ok(())
}

/// Refuses to add `bytes` to the disk of `file`, if that would take the last of it.
pub fn check_room(file: impl std::os::fd::AsFd, bytes: u64) -> io::Result<()> {
    let disk = fs::fstatvfs(file)?;
    let reserve = (disk.f_blocks.saturating_mul(disk.f_frsize) / 10)
        .min(MAX_RESERVE)
        .min(bytes);
    if disk.f_blocks > 0
        && disk.f_bavail.saturating_mul(disk.f_frsize) < bytes.saturating_add(reserve)
    {
        let message = format!("the disk has no room for {}", bytesize::ByteSize(bytes));
        return Err(io::Error::new(io::ErrorKind::StorageFull, message));
    }
    Ok(())
}

/// Copies one entry. What cannot be read gets a placeholder, and not a gap: git would commit a gap as a deletion. A
/// file's is a socket, because not even a program with root's rights can read that as empty.
fn add(workspace: &Tree, copy: &Tree, entry: &Entry) -> io::Result<Copied> {
    let Entry { path, stamp, .. } = entry;
    // The git that holds the lock is not at work in the copy.
    if git_index::is_lock(path) && stamp.is_file() {
        return Err(rustix::io::Errno::NOENT.into());
    }
    let (folder, name) = copy.parent(path)?;
    let mut is_withheld = entry.is_withheld;
    match stamp.kind() {
        FileType::Directory => fs::mkdirat(
            &folder,
            name,
            Mode::from(if is_withheld { 0 } else { FOLDER_ACCESS }),
        )?,
        _ if is_withheld => {}
        FileType::Symlink => {
            fs::symlinkat(workspace.read_link(path)?, &folder, name)?;
            fs::utimensat(
                &folder,
                name,
                &modified_at(stamp.modified),
                AtFlags::SYMLINK_NOFOLLOW,
            )?;
        }
        FileType::RegularFile => match workspace.file(path) {
            Ok(original) => copy_file(original, stamp, &folder, name)?,
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => is_withheld = true,
            Err(error) => return Err(error),
        },
        _ => is_withheld = true,
    }
    if is_withheld && !stamp.is_folder() {
        fs::mknodat(&folder, name, FileType::Socket, Mode::empty(), 0)?;
    }
    let is_index = !is_withheld && stamp.is_file() && git_index::is_index(path);
    Ok(Copied {
        original: *stamp,
        staged: if is_index {
            git_index::staged(copy.file(path)?)
        } else {
            None
        },
        copy: Stamp::new(&fs::statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW)?),
        is_withheld,
    })
}

/// The copy is never a hard link, through which a program could write to the original. Where the file system can share
/// the blocks, it does.
fn copy_file(original: File, stamp: &Stamp, folder: &File, name: &OsStr) -> io::Result<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut file = File::from(fs::openat(folder, name, flags, Mode::from(FILE_ACCESS))?);
    io::copy(&mut original.take(stamp.size), &mut file)?;
    fs::fchmod(&file, Mode::from(stamp.permissions() | FILE_ACCESS))?;
    Ok(fs::futimens(&file, &modified_at(stamp.modified))?)
}

/// Gives a folder the original's mode and time, and takes away the attributes that a program gave it.
fn reset_folder(folder: File, original: &Stamp) -> io::Result<Stamp> {
    let mut names = vec![0; fs::flistxattr(&folder, &mut [0u8; 0][..]).unwrap_or(0)];
    if !names.is_empty() {
        fs::flistxattr(&folder, &mut names[..])?;
    }
    fs::fchmod(&folder, Mode::from(original.permissions() | FOLDER_ACCESS))?;
    for name in names.split(|byte| *byte == 0) {
        if name.starts_with(b"user.") || name.starts_with(b"system.posix_acl") {
            fs::fremovexattr(&folder, name)?;
        }
    }
    fs::futimens(&folder, &modified_at(original.modified))?;
    Stamp::of(folder)
}
