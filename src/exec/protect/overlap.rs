//! Lets calls that overlap in time agree on what the frozen paths should be. Otherwise a call would take what another
//! has planted for the user's own, and put it back after the other had removed it.
//!
//! Each running call of this user has a file in memory, which it keeps locked. The file of a call whose supervisor was
//! killed stays, so that a later call can take that call's changes back.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::snapshot::Snapshot;
use crate::base::{clock, folders};

const KEEP_ABANDONED_SECONDS: i64 = 7 * 86_400;

/// What one running call will leave the frozen paths as.
#[derive(Deserialize, Serialize)]
pub struct Baseline {
    pub write_grants: Vec<OsString>,
    pub snapshot: Snapshot,
    /// Whether mounts protect the paths that exist. The snapshot is then shallow.
    pub is_mounted: bool,
    /// The time by which the call's program has ended, in seconds since 1970.
    pub until: i64,
}

/// Another call's baseline.
pub struct Other {
    pub baseline: Baseline,
    /// The baseline's file, if the call's supervisor has died.
    pub abandoned: Option<PathBuf>,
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

    pub fn others() -> io::Result<Vec<Other>> {
        let mut others = Vec::new();
        for entry in fs::read_dir(folder()?)? {
            let entry = entry?;
            if entry.file_name().as_encoded_bytes().starts_with(b".") {
                continue;
            }
            let mut file = match File::open(entry.path()) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                opened => opened?,
            };
            let abandoned = file.try_lock_shared().is_ok().then(|| entry.path());
            // A call that ends removes its file before it unlocks it.
            if abandoned.is_some() && file.metadata()?.nlink() == 0 {
                continue;
            }
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes)?;
            let baseline: Self = postcard::from_bytes(&bytes).map_err(io::Error::other)?;
            let is_of_use = clock::now() / 1000 < baseline.until + KEEP_ABANDONED_SECONDS
                && baseline
                    .write_grants
                    .iter()
                    .any(|grant| Path::new(grant).exists());
            match abandoned {
                Some(path) if !is_of_use => _ = fs::remove_file(path),
                abandoned => others.push(Other {
                    baseline,
                    abandoned,
                }),
            }
        }
        Ok(others)
    }
}

impl Drop for Published {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// The number in its name changes with the form of a [`Baseline`].
fn folder() -> io::Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let folder = Path::new(folders::SHARED).join(folders::shared_name("frozen-2"));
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
