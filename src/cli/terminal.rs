//! Puts a terminal back as it was. A command that is killed cannot do that, and a hostile one won't.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::termios::{self, SetArg, Termios};

/// A terminal's state, restored when this is dropped.
pub struct Terminal {
    fd: OwnedFd,
    settings: Termios,
    flags: OFlag,
}

impl Terminal {
    /// Saves the state of each of stdin, stdout and stderr that is a terminal.
    pub fn save() -> [Option<Self>; 3] {
        let save = |fd: BorrowedFd| {
            let settings = termios::tcgetattr(fd).ok()?;
            let flags = OFlag::from_bits_retain(fcntl(fd, FcntlArg::F_GETFL).ok()?);
            Some(Self {
                fd: fd.try_clone_to_owned().ok()?,
                settings,
                flags,
            })
        };
        [
            io::stdin().as_fd(),
            io::stdout().as_fd(),
            io::stderr().as_fd(),
        ]
        .map(save)
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = fcntl(&self.fd, FcntlArg::F_SETFL(self.flags));
        // Setting these from the background would stop this process, so they are set only if they changed.
        if termios::tcgetattr(&self.fd).is_ok_and(|now| now != self.settings) {
            let _ = termios::tcsetattr(&self.fd, SetArg::TCSANOW, &self.settings);
        }
    }
}
