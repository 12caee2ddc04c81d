//! Releases' files. Each digest has one folder under `registry/`, whose content never changes.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::package::snapshot;
use super::{Database, Release, Tx};
use crate::base::folders;
use crate::result::Failure;

const REGISTRY: &str = "registry";
/// The folder with the stamp of each large release that was found whole.
pub(super) const CHECKED: &str = "checked";
const DRAFT: &str = "draft";
const UNPACKED: &str = "unpacked";

/// A lock on `registry/`, with which one process at a time adds and removes releases' folders.
pub struct ReleaseFolders<'a> {
    database: &'a Database,
    folder: PathBuf,
    lock: File,
}

impl Database {
    pub fn has_release_folders(&self) -> bool {
        let mut entries = fs::read_dir(self.folder().join(REGISTRY))
            .into_iter()
            .flatten()
            .flatten();
        entries.any(|entry| entry.path().is_dir())
    }

    /// Where a release's files are on this machine, once [`Self::check_files`] has succeeded.
    pub fn release_folder(&self, release: &Release) -> PathBuf {
        release_folder(self.folder(), &release.digest)
    }

    /// Waits until no other process holds the lock.
    pub fn lock_release_folders(&self) -> Result<ReleaseFolders<'_>, Failure> {
        self.check()?;
        let folder = self.folder().join(REGISTRY);
        let acquire = || -> io::Result<_> {
            folders::create_private(&folder)?;
            let lock = File::open(&folder)?;
            lock.lock()?;
            // A process that was killed may have left these.
            remove(&folder.join(DRAFT))?;
            remove(&folder.join(UNPACKED))?;
            Ok(lock)
        };
        let lock = acquire().map_err(|error| self.folder_error(error))?;
        Ok(ReleaseFolders {
            database: self,
            folder,
            lock,
        })
    }
}

impl Tx<'_> {
    /// Uploads a release's folder for other nodes, unless the database has it. It does nothing on SQLite.
    #[cfg_attr(
        not(feature = "postgres"),
        expect(unused_variables, reason = "there is no other machine")
    )]
    pub fn upload_folder(&self, digest: &str) -> Result<(), Failure> {
        #[cfg(feature = "postgres")]
        if self.is_shared() {
            self.upload(digest, &release_folder(self.folder, digest))?;
        }
        Ok(())
    }

    pub fn remove_uploaded_folder(&self, digest: &str) -> Result<(), Failure> {
        if self.is_shared() {
            self.run("DELETE FROM contents WHERE digest = ?", &[&digest])?;
        }
        Ok(())
    }
}

impl ReleaseFolders<'_> {
    /// Where to build a new folder. It is removed with this lock, unless [`Self::commit_draft`] has moved it.
    pub fn draft(&self) -> PathBuf {
        self.folder.join(DRAFT)
    }

    /// Where to unpack a bundle. It is removed with this lock.
    pub fn unpacked(&self) -> PathBuf {
        self.folder.join(UNPACKED)
    }

    /// Moves the draft to the folder of `digest`, and returns that path. An existing folder is replaced only if it is
    /// damaged.
    pub fn commit_draft(&self, digest: &str) -> Result<PathBuf, Failure> {
        let path = self.folder.join(digest);
        let moved = snapshot::install(&self.draft(), &path, digest);
        moved
            .and_then(|()| self.lock.sync_all())
            .map_err(|error| self.database.folder_error(error))?;
        Ok(path)
    }

    /// Renames the folder to the draft first, so that a half-removed folder is never named after a digest.
    pub fn remove(&self, digest: &str) -> Result<(), Failure> {
        let _ = fs::remove_file(self.database.folder().join(CHECKED).join(digest));
        let moved = ignore_not_found(fs::rename(self.folder.join(digest), self.draft()));
        moved
            .and_then(|()| remove(&self.draft()))
            .map_err(|error| self.database.folder_error(error))
    }
}

impl Drop for ReleaseFolders<'_> {
    fn drop(&mut self) {
        let _ = remove(&self.draft());
        let _ = remove(&self.unpacked());
    }
}

pub(super) fn release_folder(state_folder: &Path, digest: &str) -> PathBuf {
    state_folder.join(REGISTRY).join(digest)
}

fn remove(folder: &Path) -> io::Result<()> {
    ignore_not_found(fs::remove_dir_all(folder))
}

fn ignore_not_found(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
