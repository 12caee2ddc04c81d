//! Leases, which show whether a call is still running in any process. Each running call locks one byte of a file.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};

use nix::libc::F_WRLCK;

use super::files::Identity;
use super::lock_file::{self, FILE};
use crate::base::sync::lock;

/// The leases of this process, by execution id.
#[derive(Clone, Default)]
pub struct Leases(Arc<Mutex<HashMap<String, Held>>>);

pub struct Lease {
    leases: Leases,
    execution_id: String,
}

/// The lock on one name's byte.
pub struct Held {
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
        let current = LazyCell::new(|| identity_in(folder));
        for (execution_id, held) in leases.iter_mut() {
            if *current != Some(held.identity) {
                *held = hold(folder, execution_id)?;
            }
        }
        Ok(())
    }
}

impl Held {
    /// `None` if another descriptor has the lock.
    pub fn try_take(folder: &Path, name: &str) -> io::Result<Option<Self>> {
        match hold(folder, name) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            held => held.map(Some),
        }
    }

    /// Whether the locked file is still the one in `folder`.
    pub fn is_in(&self, folder: &Path) -> bool {
        identity_in(folder) == Some(self.identity)
    }
}

fn identity_in(folder: &Path) -> Option<Identity> {
    Some(Identity::of(&fs::metadata(folder.join(FILE)).ok()?))
}

impl Drop for Lease {
    fn drop(&mut self) {
        lock(&self.leases.0).remove(&self.execution_id);
    }
}

fn hold(folder: &Path, execution_id: &str) -> io::Result<Held> {
    let file = lock_file::open(folder)?;
    lock_file::lock(&file, F_WRLCK, lock_file::offset(execution_id))?;
    Ok(Held {
        identity: Identity::of(&file.metadata()?),
        _file: file,
    })
}

pub fn is_held(folder: &Path, execution_id: &str) -> io::Result<bool> {
    let offset = lock_file::offset(execution_id);
    lock_file::is_locked(&lock_file::open(folder)?, offset..offset + 1)
}
