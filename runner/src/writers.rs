//! Whether a file is open for writing. It is here because it takes a call of `sys`.

use std::io;
use std::os::fd::AsFd;

use crate::sys;

/// NFS, CIFS and SMB2. These also refuse a lease when their server has not delegated the file.
const NETWORK_FILE_SYSTEMS: [u32; 3] = [0x6969, 0xFF53_4D42, 0xFE53_4D42];

/// Whether any process has `file` open for writing, or mapped so. `file` itself must be open only for reading.
///
/// The answer is `false` where the kernel does not tell: for another user's file, unless we are root, and on a network
/// file system.
pub fn is_open_for_writing(file: impl AsFd) -> bool {
    let is_refused = sys::try_read_lease(file.as_fd())
        .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
    is_refused
        && rustix::fs::fstatfs(file)
            .is_ok_and(|status| !NETWORK_FILE_SYSTEMS.contains(&(status.f_type as u32)))
}
