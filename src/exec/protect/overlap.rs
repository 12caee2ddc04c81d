//! Lets calls that overlap in time agree on what the frozen paths should be. Otherwise a call would take what another has
//! planted for the user's own, and put it back after the other had removed it.
//!
//! Each running call of this user has a file in memory, which it keeps locked.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::snapshot::Snapshot;
use crate::base::folders;

/// What one running call will leave the frozen paths as.
#[derive(Deserialize, Serialize)]
pub struct Baseline {
    pub write_grants: Vec<OsString>,
    pub snapshot: Snapshot,
    /// Whether mounts protect the paths that exist. The snapshot is then shallow.
    pub is_mounted: bool,
}

/// Keeps a baseline published until it is dropped.
pub struct Published {
    path: PathBuf,
    _lock: File,
}

impl Baseline {
    /// Whether the call could have made or changed `path`, and would take that back.
    pub fn guards(&self, path: &Path) -> bool {
        let mut grants = self.write_grants.iter();
        grants.clone().any(|grant| path.starts_with(grant)) && !grants.any(|grant| path == grant)
    }

    pub fn publish(&self) -> io::Result<Published> {
        let folder = folder()?;
        // It gets its name only once it is whole and locked.
        let mut draft = tempfile::Builder::new().prefix(".").tempfile_in(&folder)?;
        draft.as_file().lock()?;
        draft.write_all(&postcard::to_stdvec(self).map_err(io::Error::other)?)?;
        let path = folder.join(Uuid::new_v4().simple().to_string());
        Ok(Published {
            _lock: draft.persist(&path)?,
            path,
        })
    }

    /// The baselines of the calls that are running.
    pub fn running() -> io::Result<Vec<Self>> {
        let mut running = Vec::new();
        for entry in fs::read_dir(folder()?)? {
            let entry = entry?;
            if entry.file_name().as_encoded_bytes().starts_with(b".") {
                continue;
            }
            let mut file = match File::open(entry.path()) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                opened => opened?,
            };
            if file.try_lock_shared().is_ok() {
                let _ = fs::remove_file(entry.path());
                continue;
            }
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes)?;
            running.push(postcard::from_bytes(&bytes).map_err(io::Error::other)?);
        }
        Ok(running)
    }
}

impl Drop for Published {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// No grant can show a folder in `/dev`. The number in its name changes with the form of a [`Baseline`].
fn folder() -> io::Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    // In a user namespace, several of the host's users can have one number. `/proc/self/uid_map` tells them apart.
    let map = crate::base::digest::sha256(fs::read("/proc/self/uid_map").unwrap_or_default());
    let folder = PathBuf::from(format!("/dev/shm/sandbox-frozen-1-{user}-{}", &map[..8]));
    folders::create_private(&folder)?;
    let status = folder.symlink_metadata()?;
    if !status.is_dir() || status.uid() != user || status.mode() & 0o077 != 0 {
        return Err(io::Error::other(format!(
            "{} is not private",
            folder.display()
        )));
    }
    Ok(folder)
}
