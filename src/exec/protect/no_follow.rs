//! File operations that follow no symlink. They work in folders that another call may be changing at the same time.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};

pub fn open(path: &Path, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?.into())
}

/// A handle on the parent of `path`, and the last component of `path`.
pub fn parent(path: &Path) -> io::Result<(File, &OsStr)> {
    let (parent, name) = path
        .parent()
        .zip(path.file_name())
        .ok_or(io::ErrorKind::InvalidInput)?;
    Ok((open(parent, OFlags::PATH | OFlags::DIRECTORY)?, name))
}

pub fn list(
    folder: &Path,
) -> io::Result<impl Iterator<Item = io::Result<(OsString, fs::FileType)>>> {
    let handle = open(folder, OFlags::PATH | OFlags::DIRECTORY)?;
    Ok(fs::read_dir(path_of(&handle))?.map(move |entry| {
        // Some file systems need the path again, to tell an entry's type.
        let _open = &handle;
        let entry = entry?;
        Ok((entry.file_name(), entry.file_type()?))
    }))
}

pub fn change_folder_mode(folder: &Path, change: impl FnOnce(u32) -> u32) -> io::Result<()> {
    let handle = open(folder, OFlags::PATH | OFlags::DIRECTORY)?;
    let mode = change(handle.metadata()?.permissions().mode());
    fs::set_permissions(path_of(&handle), Permissions::from_mode(mode))
}

/// Whether `error` says that a path is not there, or leads through a file or a symlink.
pub fn is_gone(error: &io::Error) -> bool {
    use rustix::io::Errno;
    matches!(
        Errno::from_io_error(error),
        Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP)
    )
}

fn path_of(handle: &File) -> PathBuf {
    format!("/proc/self/fd/{}", handle.as_raw_fd()).into()
}
