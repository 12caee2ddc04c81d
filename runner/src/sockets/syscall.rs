//! A system call on a socket that waits for init's answer.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::{Errno, ioctl_fionbio};
use rustix::net::sockopt::{Timeout, socket_timeout};

use crate::calling_thread::CallingThread;
use crate::sys::{self, Reply};

/// The size of the kernel's `sockaddr_storage`.
const MAX_ADDRESS: usize = 128;

/// The reply to a system call, or `None` if it must wait. An error is the system call's own.
pub type Answered = io::Result<Option<Reply>>;

#[derive(Clone, Copy)]
pub struct Syscall<'a> {
    pub thread: CallingThread<'a>,
    pub waited: Duration,
}

/// Why a system call can wait no longer.
pub enum Cut {
    /// Its socket does not block, or its timeout has passed.
    Time,
    /// A signal interrupts it, with this errno.
    Signal(i32),
}

impl Syscall<'_> {
    pub fn fd(self) -> i32 {
        self.thread.args[0] as i32
    }

    /// The address of a `bind` or a `connect`.
    pub fn address(self) -> io::Result<Vec<u8>> {
        self.read_address(self.thread.args[1], self.thread.args[2] as u32)
    }

    pub fn read_address(self, place: u64, size: u32) -> io::Result<Vec<u8>> {
        if size as usize > MAX_ADDRESS {
            return Err(Errno::INVAL.into());
        }
        let mut bytes = vec![0; size as usize];
        self.thread.fill(place, &mut bytes)?;
        Ok(bytes)
    }

    /// Whether the wait is over. A system call on a socket that does not block may wait for `grace`.
    pub fn cut(
        self,
        socket: &OwnedFd,
        timeout: Timeout,
        grace: Duration,
    ) -> io::Result<Option<Cut>> {
        if !is_blocking(socket)? {
            return Ok((self.waited >= grace).then_some(Cut::Time));
        } else if socket_timeout(socket, timeout)?.is_some_and(|limit| self.waited >= limit) {
            return Ok(Some(Cut::Time));
        }
        Ok(self.thread.interruption().map(Cut::Signal))
    }

    /// Connects the program's `socket` to `address`, with the result that the program's own
    /// `connect` would have.
    pub fn connect(self, socket: &OwnedFd, address: &[u8]) -> Answered {
        let mut connected = start_connecting(socket, address);
        // On loopback a TCP connection is made or refused by now, and a second try says which.
        if connected == Err(Errno::INPROGRESS) && is_blocking(socket)? {
            connected = start_connecting(socket, address);
        }
        let errno = match connected {
            Ok(()) => return Ok(Some(Reply::DONE)),
            Err(errno @ (Errno::INPROGRESS | Errno::ALREADY | Errno::AGAIN)) => errno,
            Err(errno) => return Err(errno.into()),
        };
        let cut = self.cut(socket, Timeout::Send, Duration::ZERO)?;
        Ok(cut.map(|cut| cut.reply(errno)))
    }
}

impl Cut {
    /// The reply of a system call that fails with `errno` when its time is over.
    pub fn reply(self, errno: Errno) -> Reply {
        match self {
            Self::Time => Reply::Fail(errno.raw_os_error()),
            Self::Signal(errno) => Reply::Fail(errno),
        }
    }
}

/// Connects a socket of the program's without waiting, even if that socket blocks.
pub fn start_connecting(socket: &OwnedFd, address: &[u8]) -> Result<(), Errno> {
    let blocks = is_blocking(socket)?;
    ioctl_fionbio(socket, true)?;
    let connected = sys::connect(socket.as_fd(), address);
    ioctl_fionbio(socket, !blocks)?;
    connected.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
}

fn is_blocking(socket: &OwnedFd) -> Result<bool, Errno> {
    Ok(!fcntl_getfl(socket)?.contains(OFlags::NONBLOCK))
}
