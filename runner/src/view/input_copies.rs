//! Makes the folder of a call's inputs writable, so that a program can put a lock file beside an
//! input, or replace it.
//!
//! A mount cannot be replaced, and programs take a symlink for its target. So each host file or
//! folder is copied if there is room. One that is larger, or that a copy would differ from, stays
//! a read-only mount, or a symlink.

use std::ffi::{CString, OsString};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use rustix::mount::{self, FsPickFlags, UnmountFlags};
use walkdir::WalkDir;

use super::copier::{Copier, Room};
use super::mounts::{make_read_only, used_space};
use super::{Access, Node, join_under, open_parent, open_path};
use crate::call_sandbox::CallSandbox;
use crate::landlock;
use crate::limits::Limits;
use crate::no_namespaces::slot_folder::remove;
use crate::slot_config::SlotConfig;

/// The most files and folders that are copied for one call.
const MAX_ENTRIES: u64 = 1000;

/// A host file or folder among the inputs.
struct HostInput<'a> {
    /// Its path in the view.
    at: &'a Path,
    /// Where the program finds it.
    place: PathBuf,
    /// Where init can read it.
    source: PathBuf,
}

impl HostInput<'_> {
    fn check_unchanged(&self, files: &[(OsString, SystemTime)]) -> io::Result<()> {
        for (path, modified) in files {
            let Ok(within) = Path::new(path).strip_prefix(self.at) else {
                continue;
            };
            let original = PathBuf::from_iter(self.source.iter().chain(within));
            if original.metadata()?.modified()? != *modified {
                return Err(io::Error::other(format!(
                    "{path:?} changed while it was copied; try again, or pass a backup of it"
                )));
            }
        }
        Ok(())
    }
}

/// `folder` is the path of the view's [`Node::Inputs`].
pub fn make_writable(
    config: &SlotConfig,
    sandbox: &mut CallSandbox,
    folder: &Path,
) -> io::Result<()> {
    let Some(Node::Inputs { unchanged }) = config.view.get(folder) else {
        return Ok(());
    };
    let has_mounts = sandbox.root.is_empty();
    let binds = config.view.binds();
    let inputs = binds.filter(|(at, ..)| at.parent() == Some(folder));
    let inputs = Vec::from_iter(inputs.map(|(at, source, ..)| HostInput {
        at,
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
        let copies = copy_all(&inputs, &hidden, &config.limits, &folder)?;
        for (input, copy) in inputs.iter().zip(copies) {
            let Some(copy) = copy else {
                // Landlock's right to write would reach down to the FIFOs in a mounted folder.
                can_be_writable &= input.place.is_file();
                continue;
            };
            input.check_unchanged(unchanged)?;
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
    bound_growth(&tmpfs, &config.limits, (0, 0))?;
    match &mut sandbox.ruleset {
        Some(ruleset) => landlock::allow(ruleset, tmpfs, Access::Write),
        None => Ok(()),
    }
}

/// The copy of each input for which there is room, and which can be copied faithfully. It is made
/// in `folder` itself, because a read-only folder cannot be moved to another.
fn copy_all(
    inputs: &[HostInput],
    hidden: &[PathBuf],
    limits: &Limits,
    folder: &Path,
) -> io::Result<Vec<Option<PathBuf>>> {
    // With namespaces, the copies are in memory.
    let mut room = Room {
        bytes: limits.disk.min(limits.memory),
        entries: MAX_ENTRIES,
    };
    let handle = open_path(folder)?;
    let mut copies = Vec::new();
    for input in inputs {
        let Some(left) = room_after(&input.source, hidden, room) else {
            copies.push(None);
            continue;
        };
        let (parent, name) = open_parent(&input.source)?;
        // The file is removed at once, which leaves a name that no input has.
        let copy = tempfile::NamedTempFile::new_in(folder)?.path().to_owned();
        let copy_name = copy.file_name().unwrap_or_default();
        let copied = Copier::for_owner(hidden, room).copy_entry(
            (parent.as_fd(), &CString::new(name.as_bytes())?),
            (handle.as_fd(), &CString::new(copy_name.as_bytes())?),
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

/// Gives the inputs' tmpfs as much free room as scratch space has, beyond the `coming` bytes and
/// files of inputs that are still to be written. The watchdog ends a call before that is used up.
pub fn bound_growth(tmpfs: impl AsFd, limits: &Limits, coming: (u64, u64)) -> io::Result<()> {
    let (bytes, files) = used_space(&tmpfs)?;
    let (more_bytes, more_files) = limits.scratch_capacity();
    let flags = FsPickFlags::FSPICK_EMPTY_PATH | FsPickFlags::FSPICK_CLOEXEC;
    let context = mount::fspick(tmpfs, "", flags)?;
    for (key, used, more) in [
        ("size", bytes + coming.0, more_bytes),
        ("nr_inodes", files + coming.1, more_files),
    ] {
        mount::fsconfig_set_string(&context, key, used.saturating_add(more).to_string())?;
    }
    Ok(mount::fsconfig_reconfigure(&context)?)
}
