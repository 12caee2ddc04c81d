//! Whether a call is still running, in any process. Each holds a lock on one byte of a file, which
//! the kernel lets go when its process dies, so no clock and no process id has to be trusted.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{F_UNLCK, F_WRLCK, SEEK_SET, flock};
use sha2::{Digest, Sha256};

use super::Store;
use crate::failure::Failure;

const FILE: &str = "running.lock";

/// A call counts as running until this is dropped.
pub struct Lease {
    _lock: File,
}

impl Store {
    pub fn lease(&self, execution_id: &str) -> Result<Lease, Failure> {
        self.with_lock(execution_id, |file, byte| {
            fcntl(&file, FcntlArg::F_OFD_SETLK(&byte))?;
            Ok(Lease { _lock: file })
        })
    }

    pub fn is_running(&self, execution_id: &str) -> Result<bool, Failure> {
        self.with_lock(execution_id, |file, mut byte| {
            fcntl(&file, FcntlArg::F_OFD_GETLK(&mut byte))?;
            Ok(byte.l_type != F_UNLCK as i16)
        })
    }

    /// Each use opens the file anew, as a lock does not stand in the way of the descriptor that holds it.
    fn with_lock<T>(
        &self,
        execution_id: &str,
        work: impl FnOnce(File, flock) -> io::Result<T>,
    ) -> Result<T, Failure> {
        let place = Sha256::digest(execution_id)
            .iter()
            .take(7)
            .fold(0, |place, byte| place << 8 | i64::from(*byte));
        let byte = flock {
            l_type: F_WRLCK as i16,
            l_whence: SEEK_SET as i16,
            l_start: place,
            l_len: 1,
            l_pid: 0,
        };
        let file = File::options()
            .append(true)
            .create(true)
            .mode(0o600)
            .open(self.folder.join(FILE));
        file.and_then(|file| work(file, byte))
            .map_err(|error| self.failed(error))
    }
}
