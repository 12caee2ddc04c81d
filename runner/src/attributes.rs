//! Emulates `chmod`, `chown` and `utimensat`. Landlock does not guard them, and git and `cp` need
//! them. With namespaces, only a `chmod` to set-gid comes here, which is for folders alone.
//!
//! The program could change a path after init had approved it. So init opens the file itself, asks
//! the kernel for that file's path, and makes the change through its own descriptor.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use rustix::io::Errno;

use crate::call_sandbox::CallSandbox;
use crate::calling_thread::CallingThread;

/// What became of a change that did not fail.
pub enum Changed {
    Done,
    /// It would have made a file set-gid.
    Denied,
}

enum Change {
    Mode(u64),
    Owner(u64, u64),
    /// The address of the two timestamps, or zero for the current time.
    Times(u64),
}

/// Carries out the system call `name` for `thread`, if the program may change the file.
pub fn change(sandbox: &CallSandbox, thread: CallingThread, name: &str) -> io::Result<Changed> {
    let here = libc::AT_FDCWD as u64;
    let link = libc::AT_SYMLINK_NOFOLLOW as u64;
    let [a, b, c, d, e, _] = thread.args;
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
    let mut path = path.map(|address| thread.path(address)).transpose()?;
    path.take_if(|path| path.as_os_str().is_empty() && flags & libc::AT_EMPTY_PATH as u64 != 0);
    let mut follow = OFlags::empty();
    follow.set(OFlags::NOFOLLOW, flags & link != 0);
    let file = thread.open(folder as i32, path.as_deref(), follow)?;
    let procfs = thread.procfs()?;
    if !sandbox.can_write(procfs, file.as_fd())? {
        return Err(Errno::PERM.into());
    }
    let handle = format!("self/fd/{}", file.as_raw_fd());
    let kind = FileType::from_raw_mode(fs::fstat(&file)?.st_mode);
    match change {
        Change::Mode(_) if kind.is_symlink() => Err(Errno::OPNOTSUPP),
        Change::Mode(mode) if mode as u32 & libc::S_ISGID != 0 && !kind.is_dir() => {
            return Ok(Changed::Denied);
        }
        Change::Mode(mode) => {
            let mode = Mode::from(mode as u32 & 0o3777);
            fs::chmodat(procfs, handle, mode, AtFlags::empty())
        }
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
            fs::utimensat(procfs, handle, &times(thread, address)?, AtFlags::empty())
        }
    }?;
    Ok(Changed::Done)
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
