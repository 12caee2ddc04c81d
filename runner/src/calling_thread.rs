//! The thread whose system call waits for init: its memory, its descriptors and its paths. The
//! program can change all of these at any moment. So use them only for work that init does itself,
//! and never to decide that a system call is safe to continue.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;
use rustix::fs::{Mode, OFlags, ResolveFlags, openat, openat2};
use rustix::io::Errno;
use rustix::process::{PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use crate::procfs::{LazyProcfs, Procfs, line_after, numbers};
use crate::sys::{self, Notification};

/// The smallest page size, which is also `PATH_MAX`.
const PAGE: usize = 4096;
/// The kernel's own errno for a system call that it restarts or fails, as the signal's handler asks.
const ERESTARTSYS: i32 = 512;

#[derive(Clone, Copy)]
pub struct CallingThread<'a> {
    pub id: i32,
    pub args: [u64; 6],
    notification: u64,
    listener: BorrowedFd<'a>,
    procfs: &'a LazyProcfs<'a>,
}

impl<'a> CallingThread<'a> {
    pub fn new(waiting: &Notification, listener: BorrowedFd<'a>, procfs: &'a LazyProcfs) -> Self {
        Self {
            id: waiting.pid as i32,
            args: waiting.data.args,
            notification: waiting.id,
            listener,
            procfs,
        }
    }

    pub fn procfs(self) -> io::Result<&'a Procfs> {
        self.procfs.get()
    }

    /// Fails if the system call waits no more. The thread's id may then be another's.
    pub fn check_waiting(self) -> io::Result<()> {
        sys::check_waiting(self.listener, self.notification)
    }

    pub fn path(self, address: u64) -> io::Result<PathBuf> {
        let mut bytes = [0; PAGE];
        // Most paths are short, and each page that is read costs time.
        for size in [256, PAGE] {
            let length = self.read(address, &mut bytes[..size])?;
            if let Ok(path) = CStr::from_bytes_until_nul(&bytes[..length]) {
                return Ok(OsStr::from_bytes(path.to_bytes()).into());
            }
        }
        Err(Errno::NAMETOOLONG.into())
    }

    pub fn words<const N: usize>(self, address: u64) -> io::Result<[i64; N]> {
        let mut words = [[0; 8]; N];
        self.fill(address, words.as_flattened_mut())?;
        Ok(words.map(i64::from_ne_bytes))
    }

    pub fn fill(self, address: u64, into: &mut [u8]) -> io::Result<()> {
        if !into.is_empty() && self.read(address, into)? < into.len() {
            return Err(Errno::FAULT.into());
        }
        Ok(())
    }

    /// Reads in two parts, because the second page may not be mapped.
    fn read(self, address: u64, into: &mut [u8]) -> nix::Result<usize> {
        let base = address as usize;
        let first = (PAGE - base % PAGE).min(into.len());
        let parts = [
            (base, first),
            (base.wrapping_add(first), into.len() - first),
        ];
        let parts = parts.map(|(base, len)| RemoteIoVec { base, len });
        process_vm_readv(Pid::from_raw(self.id), &mut [IoSliceMut::new(into)], &parts)
    }

    /// Writes each of `parts` at its address.
    pub fn write(self, parts: &[(u64, &[u8])]) -> io::Result<()> {
        // Among the host's pids, this thread's could pass to an outside process before the write.
        // An open file stays with the process that it was opened for.
        let mut memory = None;
        if let Some(procfs) = self.procfs.if_open().filter(|its| its.has_hosts_pids()) {
            let flags = OFlags::WRONLY | OFlags::CLOEXEC;
            let opened = openat(procfs, format!("{}/mem", self.id), flags, Mode::empty())?;
            memory = Some(File::from(opened));
        }
        self.check_waiting()?;
        for (address, bytes) in parts.iter().filter(|(_, bytes)| !bytes.is_empty()) {
            let place = [RemoteIoVec {
                base: *address as usize,
                len: bytes.len(),
            }];
            let written = match &memory {
                Some(memory) => memory.write_at(bytes, *address).ok(),
                None => {
                    process_vm_writev(Pid::from_raw(self.id), &[IoSlice::new(bytes)], &place).ok()
                }
            };
            if written != Some(bytes.len()) {
                return Err(Errno::FAULT.into());
            }
        }
        Ok(())
    }

    /// Writes `bytes` at `place` as the kernel writes an address: as many as the number at `size` has
    /// room for, and then their whole size there.
    pub fn write_sized(self, place: u64, size: u64, bytes: &[u8]) -> io::Result<()> {
        let mut room = [0; 4];
        self.fill(size, &mut room)?;
        let fitting = &bytes[..bytes.len().min(u32::from_ne_bytes(room) as usize)];
        self.write(&[
            (place, fitting),
            (size, &(bytes.len() as u32).to_ne_bytes()),
        ])
    }

    /// The file that the thread's process runs.
    pub fn executable(self) -> io::Result<PathBuf> {
        let procfs = self.procfs()?;
        procfs.path_of(procfs.follow(&self.entry("exe")?)?.as_fd())
    }

    /// The inode of the socket that the thread has as `fd`, if that is a socket.
    pub fn socket_inode(self, fd: i32) -> Option<u64> {
        let link = self.entry(&format!("fd/{fd}")).ok()?;
        self.procfs().ok()?.socket_inode(&link)
    }

    /// A copy of the thread's descriptor `fd`. Docker's default filter denies this.
    pub fn copy_descriptor(self, fd: i32) -> io::Result<OwnedFd> {
        if fd < 0 {
            return Err(Errno::BADF.into());
        }
        let open = |id, flags| {
            let id = rustix::process::Pid::from_raw(id).ok_or(Errno::SRCH)?;
            io::Result::Ok(pidfd_open(id, PidfdFlags::from_bits_retain(flags))?)
        };
        // Before Linux 6.9 only a process's first thread can be asked, which may have exited.
        let process = open(self.id, libc::PIDFD_THREAD).or_else(|_| open(self.process()?, 0))?;
        Ok(pidfd_getfd(process, fd, PidfdGetfdFlags::empty())?)
    }

    /// The pid of the thread's process.
    pub fn process(self) -> io::Result<i32> {
        let pids = numbers(line_after(&self.status()?, "NStgid:").unwrap_or_default());
        Ok(*pids.last().ok_or(Errno::SRCH)?)
    }

    pub fn umask(self) -> io::Result<u32> {
        Ok(field(&self.status()?, "Umask:", 8) as u32)
    }

    /// If a signal waits for the thread, the errno with which its system call is interrupted. The
    /// kernel does not interrupt one that init has received.
    pub fn interruption(self) -> Option<i32> {
        let status = self.status().ok()?;
        let [own, shared, blocked] =
            ["SigPnd:", "ShdPnd:", "SigBlk:"].map(|key| field(&status, key, 16));
        let is_alone = field(&status, "Threads:", 10) == 1;
        if (own | shared) & !blocked == 0 {
            None
        } else if own & !blocked != 0 || is_alone {
            Some(ERESTARTSYS)
        } else {
            // Another thread may take the signal, and this one would then see the kernel's errno.
            Some(libc::EINTR)
        }
    }

    /// Opens with `O_PATH` what `path` names for the thread, relative to its descriptor `folder`.
    /// With no path, it is that descriptor's own file.
    pub fn open(self, folder: i32, path: Option<&Path>, flags: OFlags) -> io::Result<OwnedFd> {
        let theirs = |fd| match fd {
            libc::AT_FDCWD => self.procfs()?.follow(&self.entry("cwd")?),
            fd => {
                let file = self.procfs()?.follow(&self.entry(&format!("fd/{fd}"))?);
                file.map_err(|_| Errno::BADF.into())
            }
        };
        let Some(path) = path else {
            return theirs(folder);
        };
        let (start, path) = match through_descriptor(path) {
            Some((fd, rest)) if rest.as_os_str().is_empty() => return theirs(fd),
            Some(found) => found,
            None if path.is_absolute() => (libc::AT_FDCWD, path),
            None => (folder, path),
        };
        let flags = flags | OFlags::PATH | OFlags::CLOEXEC;
        let resolve = ResolveFlags::NO_MAGICLINKS;
        Ok(openat2(
            theirs(start)?,
            path,
            flags,
            Mode::empty(),
            resolve,
        )?)
    }

    fn status(self) -> io::Result<Vec<u8>> {
        self.procfs()?.read(&self.entry("status")?)
    }

    fn entry(self, name: &str) -> io::Result<String> {
        Ok(format!("{}/{name}", self.procfs()?.thread_folder(self.id)?))
    }
}

/// Splits a path of the form `/proc/self/fd/N/REST`, which libc uses to change a file without
/// following a symlink. If init opened that path as it is, it would get a file of its own.
fn through_descriptor(path: &Path) -> Option<(i32, &Path)> {
    let mut parts = path.strip_prefix("/proc/self/fd").ok()?.iter();
    let fd = parts.next()?.to_str()?.parse().ok()?;
    Some((fd, parts.as_path()))
}

fn field(status: &[u8], key: &str, radix: u32) -> u64 {
    let text = String::from_utf8_lossy(line_after(status, key).unwrap_or_default());
    u64::from_str_radix(text.trim(), radix).unwrap_or(0)
}
