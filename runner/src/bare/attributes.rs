//! `chmod`, `chown` and `utimensat`, which Landlock does not guard, and git and `cp` need.
//!
//! The program could change a path after init had approved it. So init opens the file itself, asks
//! the kernel where that is, and makes the change through its own handle.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{
    self, AtFlags, CWD, FileType, Gid, Mode, OFlags, ResolveFlags, Timespec, Timestamps, Uid,
};
use rustix::io::Errno;

use super::Reach;
use crate::watch::caller::Caller;

enum Change {
    Mode(u64),
    Owner(u64, u64),
    /// The address of the two times, or zero for now.
    Times(u64),
}

/// Carries out the call `name` for `caller`, if it is on a file that the program may change.
pub fn change(reach: &Reach, caller: Caller, name: &str, args: [u64; 6]) -> io::Result<()> {
    let (here, link) = (libc::AT_FDCWD as u64, libc::AT_SYMLINK_NOFOLLOW as u64);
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
    let path = path.map(|address| caller.path(address)).transpose()?;
    let file = open(caller, folder as i32, path, flags as i32)?;
    let handle = format!("/proc/self/fd/{}", file.as_raw_fd());
    if !reach.lets_change(&std::fs::read_link(&handle)?) {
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
            fs::utimensat(CWD, handle, &times(caller, address)?, AtFlags::empty())
        }
    }?)
}

/// The file that the caller means by `path` from its descriptor `folder`.
fn open(caller: Caller, folder: i32, path: Option<PathBuf>, flags: i32) -> io::Result<OwnedFd> {
    let handle = OFlags::PATH | OFlags::CLOEXEC;
    let theirs = |fd| match fd {
        libc::AT_FDCWD => fs::open(format!("/proc/{}/cwd", caller.0), handle, Mode::empty()),
        fd => fs::open(format!("/proc/{}/fd/{fd}", caller.0), handle, Mode::empty())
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

/// libc's way to change a file without following a symlink, which to init would mean its own files.
fn descriptor(path: &Path) -> Option<i32> {
    path.to_str()?.strip_prefix("/proc/self/fd/")?.parse().ok()
}

fn times(caller: Caller, address: u64) -> io::Result<Timestamps> {
    let [access, access_nanos, change, change_nanos] = match address {
        0 => [0, fs::UTIME_NOW, 0, fs::UTIME_NOW],
        _ => caller.words(address)?,
    };
    let time = |tv_sec, tv_nsec| Timespec { tv_sec, tv_nsec };
    Ok(Timestamps {
        last_access: time(access, access_nanos),
        last_modification: time(change, change_nanos),
    })
}
