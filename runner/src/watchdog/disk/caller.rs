//! Finds the files that a waiting system call names, as its thread would find them.
//!
//! The thread can change a path after init has read it. So what is found here is only ever measured
//! or refused: the kernel still decides what the thread may open.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{FileType, Mode, OFlags, ResolveFlags, Stat, fstat, openat2};
use rustix::io::Errno;

use crate::calling_thread::CallingThread;
use crate::procfs::{Procfs, unless_gone};
use crate::seccomp::Operand;
use crate::sys::Notification;

/// A thread whose system call waits for init.
pub struct Caller<'a> {
    pub thread: i32,
    pub args: [u64; 6],
    pub procfs: &'a Procfs,
}

/// A name in a folder, whether or not a file has it.
pub struct Place {
    pub folder: Found,
    name: OsString,
}

/// A file of any type, by a descriptor that can only name it.
pub struct Found {
    pub handle: OwnedFd,
    pub status: Stat,
}

/// A file's device and inode.
pub type FileId = (u64, u64);

impl<'a> Caller<'a> {
    pub fn new(waiting: &Notification, procfs: &'a Procfs) -> Self {
        Self {
            thread: waiting.pid as i32,
            args: waiting.data.args,
            procfs,
        }
    }

    /// The file that the thread has open as `fd`, or its working folder for `AT_FDCWD`.
    pub fn descriptor(&self, fd: i32) -> io::Result<Option<Found>> {
        let Some(folder) = unless_gone(self.procfs.thread_folder(self.thread))? else {
            return Ok(None);
        };
        let link = match fd {
            libc::AT_FDCWD => format!("{folder}/cwd"),
            fd => format!("{folder}/fd/{fd}"),
        };
        let handle = unless_gone(self.procfs.follow(&link))?;
        handle.map(Found::new).transpose()
    }

    /// The place that `operand` names. `None` if it names none, so that the system call will fail,
    /// or if this host lets no process read another's memory.
    pub fn place(&self, operand: Operand) -> io::Result<Option<Place>> {
        let (start, address) = match operand {
            Operand::Path(index) => (libc::AT_FDCWD, self.args[index]),
            Operand::At(index) => (self.args[index] as i32, self.args[index + 1]),
        };
        let path = CallingThread(self.thread).path(address).unwrap_or_default();
        let start = if path.is_absolute() {
            libc::AT_FDCWD
        } else {
            start
        };
        // This fails if the thread has hidden itself from init, whatever the path is.
        let start = self.descriptor(start)?;
        let (Some(start), Some(parent), Some(name)) = (start, path.parent(), path.file_name())
        else {
            return Ok(None);
        };
        let parent = Path::new(".").join(parent);
        let folder = find(&start.handle, parent.as_os_str(), OFlags::DIRECTORY)?;
        Ok(folder.map(|folder| Place {
            folder,
            name: name.into(),
        }))
    }
}

impl Place {
    /// What has this name now.
    pub fn entry(&self) -> io::Result<Option<Found>> {
        find(&self.folder.handle, &self.name, OFlags::NOFOLLOW)
    }

    /// What opening this name leads to now.
    pub fn target(&self) -> io::Result<Option<Found>> {
        find(&self.folder.handle, &self.name, OFlags::empty())
    }
}

impl Found {
    pub fn new(handle: OwnedFd) -> io::Result<Self> {
        let status = fstat(&handle)?;
        Ok(Self { handle, status })
    }

    pub fn id(&self) -> FileId {
        (self.status.st_dev, self.status.st_ino)
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.status.st_mode)
    }
}

/// A link in `/proc` is not followed, because `/proc/self` would lead to init's own files.
fn find(start: impl AsFd, path: &OsStr, flags: OFlags) -> io::Result<Option<Found>> {
    let flags = flags | OFlags::PATH | OFlags::CLOEXEC;
    match openat2(
        start,
        path,
        flags,
        Mode::empty(),
        ResolveFlags::NO_MAGICLINKS,
    ) {
        Ok(handle) => Ok(Found::new(handle).ok()),
        Err(error @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => Err(error.into()),
        Err(_) => Ok(None),
    }
}
