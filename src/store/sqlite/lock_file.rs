//! Locks on single bytes of one file. The kernel releases a lock when its process dies, so no clock and no process id
//! has to be trusted.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{F_UNLCK, F_WRLCK, SEEK_SET, flock};
use sha2::{Digest, Sha256};

pub const FILE: &str = "running.lock";
/// Each [`offset`] is below this.
pub const RANGE: i64 = 1 << 56;

/// Each use opens the file anew, because a lock does not conflict with the descriptor that holds it.
pub fn open(folder: &Path) -> io::Result<File> {
    File::options()
        .read(true)
        .append(true)
        .create(true)
        .mode(0o600)
        .open(folder.join(FILE))
}

/// The byte that stands for `name`.
pub fn offset(name: &str) -> i64 {
    Sha256::digest(name)
        .iter()
        .take(7)
        .fold(0, |offset, byte| offset << 8 | i64::from(*byte))
}

/// `kind` is `F_RDLCK` or `F_WRLCK`.
pub fn lock(file: &File, kind: i32, offset: i64) -> io::Result<()> {
    fcntl(
        file,
        FcntlArg::F_OFD_SETLK(&request(kind, offset..offset + 1)),
    )?;
    Ok(())
}

/// Whether a descriptor other than `file` has a lock on any of `bytes`, which must not be empty.
pub fn is_locked(file: &File, bytes: Range<i64>) -> io::Result<bool> {
    let mut lock = request(F_WRLCK, bytes);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock))?;
    Ok(lock.l_type != F_UNLCK as i16)
}

fn request(kind: i32, bytes: Range<i64>) -> flock {
    flock {
        l_type: kind as i16,
        l_whence: SEEK_SET as i16,
        l_start: bytes.start,
        l_len: bytes.end - bytes.start,
        l_pid: 0,
    }
}
