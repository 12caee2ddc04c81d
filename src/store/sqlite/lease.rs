//! Leases, which show whether a call is still running in any process. Each running call locks one byte of a file. The
//! kernel releases the lock when the process dies, so no clock and no process id has to be trusted.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{F_UNLCK, F_WRLCK, SEEK_SET, flock};
use sha2::{Digest, Sha256};

use super::files::Identity;
use crate::base::sync::lock;

const FILE: &str = "running.lock";

/// The leases of this process, by execution id.
#[derive(Clone, Default)]
pub struct Leases(Arc<Mutex<HashMap<String, Held>>>);

pub struct Lease {
    leases: Leases,
    execution_id: String,
}

struct Held {
    _file: File,
    identity: Identity,
}

impl Leases {
    pub fn take(&self, folder: &Path, execution_id: &str) -> io::Result<Lease> {
        let held = hold(folder, execution_id)?;
        lock(&self.0).insert(execution_id.into(), held);
        Ok(Lease {
            leases: self.clone(),
            execution_id: execution_id.into(),
        })
    }

    /// Takes each lease again if its file has been replaced or deleted, so that its call is not taken for lost.
    pub fn renew(&self, folder: &Path) -> io::Result<()> {
        let mut leases = lock(&self.0);
        if leases.is_empty() {
            return Ok(());
        }
        let current = fs::metadata(folder.join(FILE)).ok();
        let current = current.as_ref().map(Identity::of);
        for (execution_id, held) in leases.iter_mut() {
            if Some(held.identity) != current {
                *held = hold(folder, execution_id)?;
            }
        }
        Ok(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        lock(&self.leases.0).remove(&self.execution_id);
    }
}

fn hold(folder: &Path, execution_id: &str) -> io::Result<Held> {
    let file = open(folder)?;
    fcntl(&file, FcntlArg::F_OFD_SETLK(&byte_lock(execution_id)))?;
    Ok(Held {
        identity: Identity::of(&file.metadata()?),
        _file: file,
    })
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
