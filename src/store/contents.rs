//! Published skills' files: a folder for each digest, which is never changed.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::package::snapshot;
use super::{Database, Release, Tx};
use crate::base::folders;
use crate::result::Failure;

const ALL: &str = "registry";
const DRAFT: &str = "draft";

/// The right to add and remove folders, which one process has at a time.
pub struct Shelf<'a> {
    store: &'a Database,
    folder: PathBuf,
    turn: File,
}

impl Database {
    /// Its path on this machine. Not within a transaction, as the files may have to be fetched.
    pub fn manifest(&self, release: &Release) -> Result<PathBuf, Failure> {
        let place = self.place(&release.digest);
        #[cfg(feature = "postgres")]
        if self.is_shared() && !place.exists() {
            self.download(&release.digest, &place)?;
        }
        Ok(place.join(&release.manifest))
    }

    pub(super) fn place(&self, digest: &str) -> PathBuf {
        self.folder.join(ALL).join(digest)
    }

    /// Waits for its turn.
    pub fn shelf(&self) -> Result<Shelf<'_>, Failure> {
        self.check()?;
        let folder = self.folder.join(ALL);
        let take = || -> io::Result<_> {
            folders::create_private(&folder)?;
            let turn = File::open(&folder)?;
            turn.lock()?;
            // What a process that was killed has left.
            remove(&folder.join(DRAFT))?;
            Ok(turn)
        };
        let turn = take().map_err(|error| self.failed(error))?;
        Ok(Shelf {
            store: self,
            folder,
            turn,
        })
    }
}

impl Tx<'_> {
    /// Lets other machines have a folder that this one has kept.
    #[cfg_attr(
        not(feature = "postgres"),
        expect(unused_variables, reason = "there is no other machine")
    )]
    pub fn share(&self, digest: &str) -> Result<(), Failure> {
        #[cfg(feature = "postgres")]
        if self.store.is_shared() {
            self.upload(digest, &self.store.place(digest))?;
        }
        Ok(())
    }

    pub fn unshare(&self, digest: &str) -> Result<(), Failure> {
        if self.store.is_shared() {
            self.run("DELETE FROM contents WHERE digest = ?", &[&digest])?;
        }
        Ok(())
    }
}

impl Shelf<'_> {
    /// Where to make a folder. It goes with this, unless it is kept.
    pub fn draft(&self) -> PathBuf {
        self.folder.join(DRAFT)
    }

    /// Returns its place. It takes that of a folder which has been damaged.
    pub fn keep_draft(&self, digest: &str) -> Result<PathBuf, Failure> {
        let place = self.folder.join(digest);
        let kept = match snapshot::digest(&place) {
            Ok(there) if there == digest => Ok(()),
            _ if place.exists() => {
                renameat_with(CWD, self.draft(), CWD, &place, RenameFlags::EXCHANGE)
                    .map_err(io::Error::from)
            }
            _ => fs::rename(self.draft(), &place),
        };
        kept.and_then(|()| self.turn.sync_all())
            .map_err(|error| self.store.failed(error))?;
        Ok(place)
    }

    /// By way of the draft, so that no half of a folder ever has a digest for its name.
    pub fn remove(&self, digest: &str) -> Result<(), Failure> {
        let moved = unless_absent(fs::rename(self.folder.join(digest), self.draft()));
        moved
            .and_then(|()| remove(&self.draft()))
            .map_err(|error| self.store.failed(error))
    }
}

impl Drop for Shelf<'_> {
    fn drop(&mut self) {
        let _ = remove(&self.draft());
    }
}

fn remove(folder: &Path) -> io::Result<()> {
    unless_absent(fs::remove_dir_all(folder))
}

fn unless_absent(done: io::Result<()>) -> io::Result<()> {
    done.or_else(|error| {
        (error.kind() == io::ErrorKind::NotFound)
            .then_some(())
            .ok_or(error)
    })
}
