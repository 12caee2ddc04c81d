//! The descriptors that came with a message.

use std::io;
use std::os::fd::OwnedFd;

/// The next of them. The kernel drops those that the receiver has no room for.
pub fn next_fd(fds: &mut impl Iterator<Item = OwnedFd>) -> io::Result<OwnedFd> {
    fds.next()
        .ok_or_else(|| io::Error::from_raw_os_error(libc::EMFILE))
}
