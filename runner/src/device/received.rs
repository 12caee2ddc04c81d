//! Init's side of a call's devices.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rustix::fs::{FlockOperation, flock};
use rustix::io::{Errno, ioctl_fionbio};
use rustix::net::{Shutdown, shutdown};
use rustix::termios::{Action, ioctl_tiocnxcl, tcflow};

use super::can::Interface;
use super::id::Described;
use super::opener::Opened;
use crate::descriptors::next_fd;
use crate::wire;

/// How long init waits for the supervisor to open a device. It watches nothing meanwhile.
const OPEN_TIMEOUT: Duration = Duration::from_secs(2);

/// A device that init received with a call. Init closes it last, because closing can wait for a
/// slow line to drain.
pub struct ReceivedDevice {
    described: Described,
    fd: OwnedFd,
}

impl ReceivedDevice {
    pub fn new((described, fd): (Described, OwnedFd)) -> Self {
        Self { described, fd }
    }

    pub fn is_at(&self, path: &Path) -> bool {
        matches!(&self.described, Described::File { names, .. } if names.iter().any(|name| path == name))
    }

    pub fn interface(&self) -> Option<&Interface> {
        match &self.described {
            Described::Can(interface) => Some(interface),
            Described::File { .. } => None,
        }
    }

    /// The descriptor to give a program that opens the device file with `flags`.
    pub fn open(&self, flags: i32) -> io::Result<OwnedFd> {
        let file = match self.is_open() {
            true => self.fd.try_clone()?,
            false => next_fd(&mut self.ask_opener()?)?,
        };
        ioctl_fionbio(&file, flags & libc::O_NONBLOCK != 0)?;
        Ok(file)
    }

    /// The descriptors of a new [`Opened`].
    pub fn ask_opener(&self) -> io::Result<impl Iterator<Item = OwnedFd> + use<>> {
        wire::send(&self.fd, &(), &[])?;
        let deadline = Instant::now() + OPEN_TIMEOUT;
        let channel = &mut [PollFd::new(self.fd.as_fd(), PollFlags::POLLIN)];
        while poll(channel, PollTimeout::from(100u8)) != Ok(1) {
            if Instant::now() > deadline {
                // A late answer must not be taken for the next.
                self.release();
                return Err(Errno::TIMEDOUT.into());
            }
        }
        let (opened, fds) = wire::receive::<Opened>(&self.fd)?;
        opened.map_err(io::Error::from_raw_os_error)?;
        Ok(fds.into_iter())
    }

    /// Tells the opener that the call has ended. For a serial port, undoes exclusive mode, stopped
    /// output and `flock`: if the program left any of them set, it would last for as long as any
    /// process has the port open.
    pub fn release(&self) {
        if self.is_open() {
            let _ = ioctl_tiocnxcl(&self.fd);
            let _ = tcflow(&self.fd, Action::OOn);
            let _ = flock(&self.fd, FlockOperation::Unlock);
        } else {
            let _ = shutdown(&self.fd, Shutdown::Both);
        }
    }

    fn is_open(&self) -> bool {
        matches!(self.described, Described::File { is_open: true, .. })
    }
}
