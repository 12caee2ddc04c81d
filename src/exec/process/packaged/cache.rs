//! Keeps a host's survey, and the copies of `/etc` that are made from it, for all of a user's calls.
//!
//! The folder is in `/dev/shm`: no grant can include that, and it is there with no state folder too. A copy is not
//! removed while a process holds a shared lock on the folder around it. Other users can pass through the folders that
//! are locked, but cannot open them, and so cannot lock them.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use nix::unistd::geteuid;

use super::etc::Etc;
use super::survey::{MAX_BYTES, Survey};
use crate::base::folders;
use crate::base::sync::{block, lock, wait_until};

/// The number is that of the survey's format and rule.
const PURPOSE: &str = "etc-2";
const SURVEY: &str = "survey";
const COPY_PREFIX: &str = "copy-";
/// Views that grant different paths in `/etc` need different copies. So many of the newest stay though unused.
const COPIES_KEPT: usize = 3;
/// How long a call waits for another that fills the cache.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

/// The lock on each copy that this process uses, so that a thousand skills need only one descriptor.
static LOCKS: Mutex<BTreeMap<PathBuf, Weak<File>>> = Mutex::new(BTreeMap::new());

pub struct Cache(pub PathBuf);

/// A copy of `/etc`, which stays until this is dropped.
#[derive(Clone)]
pub struct EtcCopy {
    pub path: PathBuf,
    _lock: Arc<File>,
}

impl Cache {
    /// Fails if the folder is another user's, or another could open it or write to it.
    pub fn open(parent: &Path) -> io::Result<Self> {
        let user = geteuid().as_raw();
        let folder = parent.canonicalize()?.join(folders::shared_name(PURPOSE));
        let status = folder.symlink_metadata().or_else(|_| {
            folders::create_private(&folder)?;
            folder.symlink_metadata()
        })?;
        if !status.is_dir() || status.uid() != user || status.mode() & 0o066 != 0 {
            return Err(io::Error::other(format!(
                "{} is not this user's alone",
                folder.display()
            )));
        }
        // Root's sandboxes are built by an unprivileged user, who must reach the copies.
        if status.mode() & 0o001 == 0 {
            fs::set_permissions(&folder, Permissions::from_mode(0o711))?;
        }
        Ok(Self(folder))
    }

    /// It may be out of date.
    pub fn last_survey(&self) -> Option<Survey> {
        Survey::parse(&fs::read(self.0.join(SURVEY)).ok()?)
    }

    /// It may be incomplete.
    pub fn last_copy(&self, etc: &Etc, survey_id: &str) -> Option<EtcCopy> {
        hold(&self.copy_folder(etc, survey_id).ok()?).ok()
    }

    fn copy_folder(&self, etc: &Etc, survey_id: &str) -> io::Result<PathBuf> {
        Ok(self.0.join(format!("{COPY_PREFIX}{}", etc.key(survey_id)?)))
    }

    /// The survey of `root` as that is now.
    pub fn survey(&self, root: &Path) -> io::Result<Survey> {
        let path = self.0.join(SURVEY);
        let find = || self.last_survey().filter(|survey| survey.is_current(root));
        self.find_or_make(find, || {
            let survey = Survey::take(root)?;
            let bytes = postcard::to_stdvec(&survey).map_err(io::Error::other)?;
            let new = tempfile::NamedTempFile::new_in(&self.0)?;
            fs::write(&new, bytes)?;
            new.persist(&path)?;
            Ok(survey)
        })
    }

    /// The copy of `etc`, which is made or completed if need be.
    pub fn copy(&self, etc: &Etc, survey_id: &str) -> io::Result<EtcCopy> {
        let path = self.copy_folder(etc, survey_id)?;
        let find = || {
            hold(&path)
                .ok()
                .filter(|copy| etc.contents.are_in(&copy.path))
        };
        self.find_or_make(find, || {
            folders::create_private(&path)?;
            fs::set_permissions(&path, Permissions::from_mode(0o711))?;
            let copy = hold(&path)?;
            etc.write(&copy.path)?;
            Ok(copy)
        })
    }

    /// Of calls that come at once, one makes the thing and the others wait for it.
    fn find_or_make<T>(
        &self,
        find: impl Fn() -> Option<T>,
        make: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<T> {
        if let Some(found) = find() {
            return Ok(found);
        }
        block(|| {
            let folder = File::open(&self.0)?;
            if !wait_until(LOCK_TIMEOUT, || folder.try_lock().is_ok()) {
                let reason = format!("another process keeps {} locked", self.0.display());
                return Err(io::Error::new(io::ErrorKind::TimedOut, reason));
            }
            if let Some(found) = find() {
                return Ok(found);
            }
            self.remove_old_copies()?;
            // Without room, each call would do the work and then lose it.
            let space = rustix::fs::fstatvfs(&folder)?;
            if space.f_blocks > 0 && space.f_bavail * space.f_frsize < MAX_BYTES {
                return Err(io::Error::other(format!(
                    "{} has less than {} MiB free",
                    self.0.display(),
                    MAX_BYTES >> 20
                )));
            }
            make()
        })
    }

    fn remove_old_copies(&self) -> io::Result<()> {
        let mut copies = Vec::new();
        for entry in fs::read_dir(&self.0)? {
            let entry = entry?;
            if entry.file_name().to_string_lossy().starts_with(COPY_PREFIX) {
                copies.push((entry.metadata()?.modified()?, entry.path()));
            }
        }
        copies.sort();
        for (_, path) in copies.iter().rev().skip(COPIES_KEPT) {
            let copy = File::open(path)?;
            if copy.try_lock().is_ok() {
                fs::remove_dir_all(path)?;
            }
        }
        Ok(())
    }
}

fn hold(path: &Path) -> io::Result<EtcCopy> {
    let mut locks = lock(&LOCKS);
    locks.retain(|_, held| held.strong_count() > 0);
    let held = match locks.get(path).and_then(Weak::upgrade) {
        Some(held) => held,
        None => Arc::new(File::open(path)?),
    };
    held.try_lock_shared()?;
    // It may have been removed before it was locked.
    if held.metadata()?.ino() != path.metadata()?.ino() {
        locks.remove(path);
        return Err(io::ErrorKind::NotFound.into());
    }
    locks.insert(path.into(), Arc::downgrade(&held));
    Ok(EtcCopy {
        path: path.join("etc"),
        _lock: held,
    })
}
