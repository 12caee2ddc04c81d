//! Gives a program a `/dev/shm` of its own, in which libc keeps semaphores and shared memory.
//!
//! Init carries out the three system calls that libc uses there, in a folder of the call's scratch
//! space. It is Landlock that keeps the program out of the host's `/dev/shm`.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

const FOLDER: &str = "/dev/shm";

/// The name of the file, if `path` is directly in `/dev/shm`.
pub fn name(path: &Path) -> Option<&OsStr> {
    if path.parent()? != Path::new(FOLDER) {
        return None;
    }
    path.file_name()
}

pub struct SharedMemory(OwnedFd);

impl SharedMemory {
    /// `None` if the view has no such folder in `scratch`.
    pub fn find(scratch: &OwnedFd) -> Option<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let within = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
        let folder = fs::openat2(scratch, FOLDER, flags, Mode::empty(), within);
        folder.ok().map(Self)
    }

    pub fn open(&self, name: &OsStr, flags: OFlags, mode: u32) -> io::Result<OwnedFd> {
        let passed =
            OFlags::RWMODE | OFlags::CREATE | OFlags::EXCL | OFlags::TRUNC | OFlags::APPEND;
        // Without `O_NONBLOCK`, a FIFO or a lease would keep init waiting.
        let own = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = fs::openat(&self.0, name, (flags & passed) | own, (mode & 0o777).into())?;
        if !FileType::from_raw_mode(fs::fstat(&file)?.st_mode).is_file() {
            return Err(Errno::ACCESS.into());
        }
        fs::fcntl_setfl(&file, flags & (OFlags::APPEND | OFlags::NONBLOCK))?;
        Ok(file)
    }

    pub fn link(&self, old: &OsStr, new: &OsStr) -> io::Result<()> {
        Ok(fs::linkat(&self.0, old, &self.0, new, AtFlags::empty())?)
    }

    pub fn unlink(&self, name: &OsStr) -> io::Result<()> {
        Ok(fs::unlinkat(&self.0, name, AtFlags::empty())?)
    }
}
