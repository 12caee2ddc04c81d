//! Leases, which show whether a call is still running in any process. Each running call locks one byte of a file. The
//! kernel releases the lock when the process dies, so no clock and no process id has to be trusted.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{F_UNLCK, F_WRLCK, SEEK_SET, flock};
use sha2::{Digest, Sha256};

const FILE: &str = "running.lock";

pub fn take(folder: &Path, execution_id: &str) -> io::Result<File> {
    let file = open(folder)?;
    fcntl(&file, FcntlArg::F_OFD_SETLK(&byte_lock(execution_id)))?;
    Ok(file)
}

pub fn is_held(folder: &Path, execution_id: &str) -> io::Result<bool> {
    let mut lock = byte_lock(execution_id);
    fcntl(open(folder)?, FcntlArg::F_OFD_GETLK(&mut lock))?;
    Ok(lock.l_type != F_UNLCK as i16)
}

/// Each use opens the file anew, because a lock does not conflict with the descriptor that holds it.
fn open(folder: &Path) -> io::Result<File> {
    File::options()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(folder.join(FILE))
}

fn byte_lock(execution_id: &str) -> flock {
    let offset = Sha256::digest(execution_id)
        .iter()
        .take(7)
        .fold(0, |offset, byte| offset << 8 | i64::from(*byte));
    flock {
        l_type: F_WRLCK as i16,
        l_whence: SEEK_SET as i16,
        l_start: offset,
        l_len: 1,
        l_pid: 0,
    }
}
