//! Emulates `chmod`, `chown` and `utimensat`. Landlock does not guard them, and git and `cp` need
//! them.
//!
//! The program could change a path after init had approved it. So init opens the file itself, asks
//! the kernel for that file's path, and makes the change through its own descriptor.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{
    self, AtFlags, CWD, FileType, Gid, Mode, OFlags, ResolveFlags, Timespec, Timestamps, Uid,
};
use rustix::io::Errno;

use super::allowed_paths::AllowedPaths;
use crate::calling_thread::CallingThread;

enum Change {
    Mode(u64),
    Owner(u64, u64),
    /// The address of the two timestamps, or zero for the current time.
    Times(u64),
}

/// Carries out the system call `name` for `thread`, if the program may change the file.
pub fn change(
    allowed_paths: &AllowedPaths,
    thread: CallingThread,
    name: &str,
    args: [u64; 6],
) -> io::Result<()> {
    let here = libc::AT_FDCWD as u64;
    let link = libc::AT_SYMLINK_NOFOLLOW as u64;
    let [a, b, c, d, e, _] = args;
    let (folder, path, flags, change) = match name {
        "chmod" => (here, Some(a), 0, Change::Mode(b)),
        "fchmod" => (a, None, 0, Change::Mode(b)),
        "fchmodat" => (a, Some(b), 0, Change::Mode(c)),
        "fchmodat2" => (a, Some(b), d, Change::Mode(c)),
        "chown" => (here, Some(a), 0, Change::Owner(b, c)),
        "lchown" => (here, Some(a), link, Change::Owner(b, c)),
        "fchown" => (a, None, 0, Change::Owner(b, c)),
        "fchownat" => (a, Some(b), e, Change::Owner(c, d)),
        "utimensat" => (a, Some(b).filter(|path| *path != 0), d, Change::Times(c)),
        _ => return Err(Errno::PERM.into()),
    };
    let path = path.map(|address| thread.path(address)).transpose()?;
    let file = open(thread, folder as i32, path, flags as i32)?;
    let handle = format!("/proc/self/fd/{}", file.as_raw_fd());
    if !allowed_paths.can_write(&std::fs::read_link(&handle)?) {
        return Err(Errno::PERM.into());
    }
    Ok(match change {
        Change::Mode(_) if FileType::from_raw_mode(fs::fstat(&file)?.st_mode).is_symlink() => {
            Err(Errno::OPNOTSUPP)
        }
        Change::Mode(mode) => fs::chmod(handle, Mode::from(mode as u32 & 0o1777)),
        Change::Owner(user, group) => {
            let [user, group] =
                [user, group].map(|id| Some(id as u32).filter(|id| *id != u32::MAX));
            fs::chownat(
                &file,
                "",
                user.map(Uid::from_raw),
                group.map(Gid::from_raw),
                AtFlags::EMPTY_PATH,
            )
        }
        Change::Times(address) => {
            fs::utimensat(CWD, handle, &times(thread, address)?, AtFlags::empty())
        }
    }?)
}

/// Opens the file that `path` names for `thread`, relative to the thread's descriptor `folder`.
fn open(
    thread: CallingThread,
    folder: i32,
    path: Option<PathBuf>,
    flags: i32,
) -> io::Result<OwnedFd> {
    let handle = OFlags::PATH | OFlags::CLOEXEC;
    let theirs = |fd| match fd {
        libc::AT_FDCWD => fs::open(format!("/proc/{}/cwd", thread.0), handle, Mode::empty()),
        fd => fs::open(format!("/proc/{}/fd/{fd}", thread.0), handle, Mode::empty())
            .map_err(|_| Errno::BADF),
    };
    let is_empty = |path: &PathBuf| path.as_os_str().is_empty() && flags & libc::AT_EMPTY_PATH != 0;
    let Some(path) = path.filter(|path| !is_empty(path)) else {
        return Ok(theirs(folder)?);
    };
    if let Some(fd) = descriptor(&path) {
        return Ok(theirs(fd)?);
    }
    let start = theirs(if path.is_absolute() {
        libc::AT_FDCWD
    } else {
        folder
    })?;
    let mut handle = handle;
    handle.set(OFlags::NOFOLLOW, flags & libc::AT_SYMLINK_NOFOLLOW != 0);
    Ok(fs::openat2(
        start,
        path,
        handle,
        Mode::empty(),
        ResolveFlags::NO_MAGICLINKS,
    )?)
}

/// The number in a path of the form `/proc/self/fd/N`, which libc uses to change a file without
/// following a symlink. If init opened that path as it is, it would get a file of its own.
fn descriptor(path: &Path) -> Option<i32> {
    path.to_str()?.strip_prefix("/proc/self/fd/")?.parse().ok()
}

fn times(thread: CallingThread, address: u64) -> io::Result<Timestamps> {
    let [access, access_nanos, change, change_nanos] = match address {
        0 => [0, fs::UTIME_NOW, 0, fs::UTIME_NOW],
        _ => thread.words(address)?,
    };
    let time = |tv_sec, tv_nsec| Timespec { tv_sec, tv_nsec };
    Ok(Timestamps {
        last_access: time(access, access_nanos),
        last_modification: time(change, change_nanos),
    })
}
