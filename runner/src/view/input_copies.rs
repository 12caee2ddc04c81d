//! Makes the folder of a call's inputs writable, so that a program can put a lock file beside an
//! input, or replace it.
//!
//! A mount cannot be replaced, and programs take a symlink for its target. So each host file or
//! folder is copied if there is room. One that is larger stays a read-only mount, or a symlink.

use std::ffi::CString;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::mount::{self, FsPickFlags, UnmountFlags};
use walkdir::WalkDir;

use super::copier::{Copier, Room};
use super::{Access, Node, join_under, make_read_only, open_parent, open_path, used_space};
use crate::call_sandbox::CallSandbox;
use crate::landlock;
use crate::limits::Limits;
use crate::no_namespaces::slot_folder::remove;
use crate::slot_config::SlotConfig;

/// The most files and folders that are copied for one call.
const MAX_ENTRIES: u64 = 1000;
/// How often files that belong together are copied, if they keep changing meanwhile.
const MAX_TRIES: usize = 10;

/// A host file or folder among the inputs.
struct HostInput {
    /// Where the program finds it.
    place: PathBuf,
    /// Where init can read it.
    source: PathBuf,
}

/// `folder` is the path of the view's [`Node::Inputs`].
pub fn make_writable(
    config: &SlotConfig,
    sandbox: &mut CallSandbox,
    folder: &Path,
) -> io::Result<()> {
    let has_mounts = sandbox.root.is_empty();
    let binds = config.view.binds();
    let inputs = binds.filter(|(at, ..)| at.parent() == Some(folder));
    let inputs = Vec::from_iter(inputs.map(|(at, source, ..)| HostInput {
        place: join_under(&sandbox.root, at),
        source: if has_mounts { at } else { source }.into(),
    }));
    let hidden = if has_mounts {
        let nodes = config.view.iter();
        let covers = nodes.filter(|(path, node)| {
            path.starts_with(folder) && matches!(node, Node::Hidden | Node::ReadOnlyFolder)
        });
        covers.map(|(path, _)| path.into()).collect()
    } else {
        config.view.hidden_host_paths()
    };

    let mut can_be_writable = true;
    let folder = join_under(&sandbox.root, folder);
    if !inputs.is_empty() {
        let staging = tempfile::tempdir_in(&folder)?;
        let copies = copy_steady(&inputs, &hidden, &config.limits, staging.path())?;
        for (input, copy) in inputs.iter().zip(copies) {
            let Some(copy) = copy else {
                // Landlock's right to write would reach down to the FIFOs in a mounted folder.
                can_be_writable &= input.place.is_file();
                continue;
            };
            if has_mounts {
                mount::unmount(&input.place, UnmountFlags::DETACH)?;
            }
            if input.place.symlink_metadata()?.is_symlink() {
                fs::remove_file(&input.place)?;
            }
            fs::rename(copy, &input.place)?;
        }
    }
    if !has_mounts {
        return Ok(());
    }
    let tmpfs = open_path(&folder)?;
    if !can_be_writable {
        return make_read_only(tmpfs);
    }
    bound_growth(&tmpfs, &config.limits)?;
    match &mut sandbox.ruleset {
        Some(ruleset) => landlock::allow(ruleset, tmpfs, Access::Write),
        None => Ok(()),
    }
}

/// Like [`copy_all`]. A file and its side files, such as `a.db` and `a.db-wal`, only make sense as
/// they were at one moment.
fn copy_steady(
    inputs: &[HostInput],
    hidden: &[PathBuf],
    limits: &Limits,
    staging: &Path,
) -> io::Result<Vec<Option<PathBuf>>> {
    let is_side_file = |side: &HostInput, main: &HostInput| {
        let [side, main] = [side, main].map(|input| input.place.as_os_str().as_bytes());
        side.strip_prefix(main)
            .is_some_and(|rest| rest.starts_with(b"-"))
    };
    let related = Vec::from_iter(inputs.iter().filter(|one| {
        let mut others = inputs.iter();
        others.any(|other| is_side_file(one, other) || is_side_file(other, one))
    }));
    let stamps = || {
        let statuses = related.iter().flat_map(|input| input.source.metadata());
        Vec::from_iter(statuses.map(|status| (status.len(), status.ctime(), status.ctime_nsec())))
    };
    for _ in 0..MAX_TRIES {
        let before = stamps();
        let copies = copy_all(inputs, hidden, limits, staging)?;
        if stamps() == before {
            return Ok(copies);
        }
        for copy in copies.iter().flatten() {
            discard(copy)?;
        }
    }
    Err(io::Error::other(
        "a file or its side file kept changing while it was copied; pass a backup of it",
    ))
}

/// The copy in `staging` of each input for which there is room, and which can be read in full.
fn copy_all(
    inputs: &[HostInput],
    hidden: &[PathBuf],
    limits: &Limits,
    staging: &Path,
) -> io::Result<Vec<Option<PathBuf>>> {
    // With namespaces, the copies are in memory.
    let mut room = Room {
        bytes: limits.disk.min(limits.memory),
        entries: MAX_ENTRIES,
    };
    let staging_folder = open_path(staging)?;
    let mut copies = Vec::new();
    for (index, input) in inputs.iter().enumerate() {
        let Some(left) = room_after(&input.source, hidden, room) else {
            copies.push(None);
            continue;
        };
        let (parent, name) = open_parent(&input.source)?;
        let copy = staging.join(index.to_string());
        let copied = Copier::for_owner(hidden, room).copy_entry(
            (parent.as_fd(), &CString::new(name.as_bytes())?),
            (staging_folder.as_fd(), &CString::new(index.to_string())?),
        );
        if copied.is_ok() {
            room = left;
            copies.push(Some(copy));
        } else {
            discard(&copy)?;
            copies.push(None);
        }
    }
    Ok(copies)
}

/// What is left of `room` once `source` is copied, if it fits.
fn room_after(source: &Path, hidden: &[PathBuf], mut room: Room) -> Option<Room> {
    let walk = WalkDir::new(source).follow_root_links(false).into_iter();
    for entry in walk.filter_entry(|entry| !hidden.iter().any(|path| path == entry.path())) {
        let status = entry.ok()?.metadata().ok()?;
        room.take(if status.is_file() { status.len() } else { 0 })
            .ok()?;
    }
    Some(room)
}

fn discard(copy: &Path) -> io::Result<()> {
    match copy.symlink_metadata() {
        Ok(status) if status.is_dir() => remove(copy),
        Ok(_) => fs::remove_file(copy),
        Err(_) => Ok(()),
    }
}

/// Gives the inputs' tmpfs as much free room as scratch space has. The watchdog ends a call before
/// that is used up.
fn bound_growth(tmpfs: impl AsFd, limits: &Limits) -> io::Result<()> {
    let (bytes, files) = used_space(&tmpfs)?;
    let (more_bytes, more_files) = limits.scratch_capacity();
    let flags = FsPickFlags::FSPICK_EMPTY_PATH | FsPickFlags::FSPICK_CLOEXEC;
    let context = mount::fspick(tmpfs, "", flags)?;
    for (key, used, more) in [
        ("size", bytes, more_bytes),
        ("nr_inodes", files, more_files),
    ] {
        mount::fsconfig_set_string(&context, key, used.saturating_add(more).to_string())?;
    }
    Ok(mount::fsconfig_reconfigure(&context)?)
}
