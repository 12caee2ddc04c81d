//! Stages the mounts that withhold a part of a bound host folder: those that hide it, that make it
//! read-only, and that keep it in its place.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags, fstat, openat2};
use rustix::io::Errno;
use rustix::mount::MountAttrFlags;

use super::mounts::{attach, clone_tree, mount_on, new_mount};
use super::{View, open_path};

/// A file that nobody may open, which is mounted over files to hide them.
const CLOSED_FILE: &str = "/closed";
const EMPTY_FOLDER: &str = "/nothing";
/// The folder where the second mounts of writable folders are stacked. No program sees it.
const PINS_FOLDER: &str = "/pins";

/// Hides the staged `path`. A program that opens it gets `EACCES`: if it looked empty, a program
/// could copy or commit it so. Returns whether it mounted a folder, which is still writable.
pub fn hide(path: &Path) -> io::Result<bool> {
    let Some((target, kind)) = find(CWD, path)? else {
        return Ok(false);
    };
    match kind {
        FileType::Symlink => Ok(false),
        FileType::Directory => {
            let cover = new_mount(
                c"tmpfs",
                &[("mode", "111")],
                MountAttrFlags::MOUNT_ATTR_NODEV,
            )?;
            mount_on(cover, &target).map(|()| true)
        }
        _ => mount_on(closed_file()?, &target).map(|()| false),
    }
}

/// Makes the staged `path` read-only. A symlink cannot be changed, and [`pin`] keeps it in place.
pub fn freeze(path: &Path) -> io::Result<()> {
    match find(CWD, path)? {
        None | Some((_, FileType::Symlink)) => Ok(()),
        Some((target, _)) => mount_on(
            clone_tree(&target, MountAttrFlags::MOUNT_ATTR_RDONLY)?,
            &target,
        ),
    }
}

/// Keeps the program from moving or removing what leads to the nodes inside `bind`, a writable
/// folder that is at `at` in the view. Nothing may be mounted on those nodes yet.
///
/// The kernel refuses to move a mount point, even one that was mounted on through another mount of
/// its file system. Using a second mount leaves no boundary in the program's way, across which a
/// rename would fail.
pub fn pin(view: &View, at: &Path, bind: &OwnedFd) -> io::Result<()> {
    let mut pins = BTreeSet::new();
    for (path, node) in view.iter() {
        if let Ok(within) = path.strip_prefix(at)
            && node.is_mount()
        {
            pins.extend(within.ancestors().filter(|path| path.parent().is_some()));
        }
    }
    if pins.is_empty() {
        return Ok(());
    }
    let second = clone_tree(bind, MountAttrFlags::MOUNT_ATTR_RDONLY)?;
    fs::create_dir_all(PINS_FOLDER)?;
    fs::create_dir_all(EMPTY_FOLDER)?;
    attach(&second, Path::new(PINS_FOLDER))?;
    // The deepest come first, as each mount hides what is below it.
    for path in pins.into_iter().rev() {
        if let Some((target, kind)) = find(second.as_fd(), path)? {
            let cover = match kind {
                FileType::Directory => read_only_clone(EMPTY_FOLDER)?,
                _ => closed_file()?,
            };
            mount_on(cover, &target)?;
        }
    }
    Ok(())
}

/// Opens `path`, following no symlink. `None` if it has gone, or if it is in a folder that is closed
/// to the keeper, and so to the program too.
fn find(folder: BorrowedFd, path: &Path) -> io::Result<Option<(OwnedFd, FileType)>> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    match openat2(
        folder,
        path,
        flags,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    ) {
        Ok(handle) => {
            let kind = FileType::from_raw_mode(fstat(&handle)?.st_mode);
            Ok(Some((handle, kind)))
        }
        Err(Errno::NOENT | Errno::ACCESS) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

fn closed_file() -> io::Result<OwnedFd> {
    File::options()
        .append(true)
        .create(true)
        .mode(0o000)
        .open(CLOSED_FILE)?;
    read_only_clone(CLOSED_FILE)
}

fn read_only_clone(path: &str) -> io::Result<OwnedFd> {
    clone_tree(
        open_path(Path::new(path))?,
        MountAttrFlags::MOUNT_ATTR_RDONLY,
    )
}
