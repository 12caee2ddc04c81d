//! Checks that a release's files still have its digest.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::SystemTime;

use super::checked_folders::{FolderId, look};
use super::package::snapshot;
use super::release_folders::{CHECKED, release_folder};
use super::{Database, Release};
use crate::base::sync::lock;
use crate::result::Failure;

impl Database {
    /// Fails unless the release's files on this machine are those that were published. On PostgreSQL, files that are
    /// missing or damaged are downloaded, so do not call this within a transaction.
    pub fn check_files(&self, release: &Release) -> Result<FolderId, Failure> {
        let digest = &release.digest;
        let path = release_folder(self.folder(), digest);
        let marker = self.folder().join(CHECKED).join(digest);
        let known = self.checked.of(digest);
        let mut known = lock(&known);
        let mut check = || self.unless_damaged(look(&path, digest, &marker, &mut known));
        let found = check()?;
        #[cfg(feature = "postgres")]
        if found.is_none() && self.is_shared() {
            self.download(release, &path)?;
            return check()?.ok_or_else(|| damaged(release, &path));
        }
        found.ok_or_else(|| damaged(release, &path))
    }

    /// Like [`Self::check_files`], for an async thread. `None` unless a look at a few files shows that they are as this
    /// process last found them.
    pub fn check_few_files(&self, release: &Release) -> Option<FolderId> {
        let known = self.checked.of(&release.digest);
        let known = known.try_lock().ok()?;
        known
            .as_ref()?
            .confirm(&release_folder(self.folder(), &release.digest))
    }

    /// Like [`Self::check_files`], but reads every file. On PostgreSQL it checks the database's copy too.
    pub fn verify_files(&self, release: &Release) -> Result<(), Failure> {
        let path = release_folder(self.folder(), &release.digest);
        let is_whole = self.is_whole(&path, &release.digest)?;
        if !is_whole {
            // This changes the folder's metadata, so that no process goes on trusting it.
            let _ = File::open(&path).and_then(|folder| folder.set_modified(SystemTime::now()));
        }
        #[cfg(feature = "postgres")]
        if self.is_shared() {
            return self.download(release, &path);
        }
        if is_whole {
            Ok(())
        } else {
            Err(damaged(release, &path))
        }
    }

    fn is_whole(&self, path: &Path, digest: &str) -> Result<bool, Failure> {
        let found = snapshot::digest(path).map(Some);
        Ok(self
            .unless_damaged(found)?
            .is_some_and(|found| found == digest))
    }

    /// An error that shows other files than were published becomes `None`. Any other error says nothing about them.
    fn unless_damaged<T>(&self, found: io::Result<Option<T>>) -> Result<Option<T>, Failure> {
        found.or_else(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::Other => Ok(None),
            _ => Err(self.folder_error(format!("cannot read a published file: {error}"))),
        })
    }
}

fn damaged(release: &Release, path: &Path) -> Failure {
    release.damaged(&format!("the files in {}", path.display()))
}
