//! Loads a seccomp filter, and receives and answers its notifications.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use serde::{Deserialize, Serialize};

use super::errno::check;

/// One instruction of classic BPF: the kernel's `struct sock_filter`.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[repr(C)]
pub struct Instruction {
    pub code: u16,
    pub jt: u8,
    pub jf: u8,
    pub k: u32,
}

/// Whether this thread already runs under a filter.
pub fn is_filtered() -> bool {
    // SAFETY: the call reads a flag of this thread, and takes no memory.
    unsafe { libc::prctl(libc::PR_GET_SECCOMP) != 0 }
}

/// Loads `program` into this thread.
pub fn load_filter(program: &[Instruction]) -> io::Result<()> {
    load(program, 0).map(drop)
}

/// Loads `program` into this thread, and returns the listener for its notifications.
pub fn load_listening_filter(program: &[Instruction]) -> io::Result<OwnedFd> {
    // `WAIT_KILLABLE_RECV` keeps a signal from interrupting a system call that the listener has
    // received. Linux before 5.19 rejects the flag.
    let listen = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
    let listener = match load(
        program,
        listen | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV,
    ) {
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => load(program, listen)?,
        listener => listener?,
    };
    // SAFETY: with NEW_LISTENER the call returns a new descriptor, which nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(listener as i32) })
}

fn load(program: &[Instruction], flags: libc::c_ulong) -> io::Result<i64> {
    let program = libc::sock_fprog {
        len: u16::try_from(program.len()).map_err(io::Error::other)?,
        filter: program.as_ptr().cast_mut().cast(),
    };
    let mode = libc::SECCOMP_SET_MODE_FILTER;
    // SAFETY: the kernel copies `len` instructions from `filter`, and never writes to them.
    check(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &program) })
}

/// Has a waiting thread and the listener's reader hand one core back and forth. That is quicker, and
/// so leaves a signal less time to interrupt the system call. Linux before 6.6 refuses this.
pub fn wake_on_same_core(listener: BorrowedFd) -> io::Result<()> {
    const SYNC_WAKE_UP: libc::c_ulong = 1;
    let request = libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS;
    // SAFETY: this request takes its flags by value, and touches no memory.
    check(unsafe { libc::ioctl(listener.as_raw_fd(), request as _, SYNC_WAKE_UP) }).map(drop)
}

/// A system call that waits for the listener's reply.
pub type Notification = libc::seccomp_notif;

/// Receives the next waiting system call. `NotFound` means that its thread was interrupted or has
/// died.
pub fn receive_notification(listener: BorrowedFd) -> io::Result<Notification> {
    // SAFETY: the struct holds only integers, and the kernel insists that they start as zero.
    let mut notification: Notification = unsafe { std::mem::zeroed() };
    let fd = listener.as_raw_fd();
    let request = libc::SECCOMP_IOCTL_NOTIF_RECV;
    // SAFETY: the request's number encodes this struct's size, so the kernel writes no more.
    check(unsafe { libc::ioctl(fd, request as _, &mut notification) })?;
    Ok(notification)
}

/// The reply to a waiting system call.
pub enum Reply {
    /// The system call runs. Decide this only from its registers: the program may change its memory
    /// meanwhile.
    Continue,
    /// The system call fails with this errno.
    Fail(i32),
    /// The system call returns this number without running, because init has done its work.
    Return(usize),
    /// The system call returns a copy of this descriptor, with `O_CLOEXEC` if these flags have it.
    AddFd(OwnedFd, i32),
}

impl Reply {
    pub const DONE: Self = Self::Return(0);

    pub fn failed(error: io::Error) -> Self {
        Self::Fail(error.raw_os_error().unwrap_or(libc::EPERM))
    }
}

/// Fails with `NotFound` if the system call no longer waits for its reply.
pub fn check_waiting(listener: BorrowedFd, id: u64) -> io::Result<()> {
    let request = libc::SECCOMP_IOCTL_NOTIF_ID_VALID;
    // SAFETY: the kernel reads the one `u64`, and writes nothing.
    check(unsafe { libc::ioctl(listener.as_raw_fd(), request as _, &id) }).map(drop)
}

pub fn reply(listener: BorrowedFd, to: &Notification, reply: Reply) -> io::Result<()> {
    let (value, error, flags) = match reply {
        Reply::Continue => (0, 0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
        Reply::Fail(errno) => (0, -errno, 0),
        Reply::Return(value) => (value as i64, 0, 0),
        Reply::AddFd(fd, flags) => match add_fd(listener, to, fd.as_fd(), flags) {
            Ok(()) => return Ok(()),
            Err(error) => (0, -error.raw_os_error().unwrap_or(libc::EIO), 0),
        },
    };
    let response = libc::seccomp_notif_resp {
        id: to.id,
        val: value,
        error,
        flags,
    };
    let fd = listener.as_raw_fd();
    let request = libc::SECCOMP_IOCTL_NOTIF_SEND;
    // SAFETY: the request's number encodes this struct's size, so the kernel reads no more.
    check(unsafe { libc::ioctl(fd, request as _, &response) }).map(drop)
}

fn add_fd(listener: BorrowedFd, to: &Notification, fd: BorrowedFd, flags: i32) -> io::Result<()> {
    let addfd = libc::seccomp_notif_addfd {
        id: to.id,
        flags: libc::SECCOMP_ADDFD_FLAG_SEND as u32,
        srcfd: fd.as_raw_fd() as u32,
        newfd: 0,
        newfd_flags: (flags & libc::O_CLOEXEC) as u32,
    };
    let listener = listener.as_raw_fd();
    let request = libc::SECCOMP_IOCTL_NOTIF_ADDFD;
    // SAFETY: the request's number encodes this struct's size, and the new descriptor is made in
    // the other process.
    check(unsafe { libc::ioctl(listener, request as _, &addfd) }).map(drop)
}
