//! Brings a source's files to this machine.

mod git;
mod git_tree;
mod limits;

use std::cell::Cell;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::address::{self, Kind};
use crate::base::folders;
use crate::bundle;
use crate::result::{Code, Failure};
use crate::store::Origin;
pub use limits::MAX_ENTRIES;

/// The place for fetched files in the state folder. One process has it at a time, and leaves it empty.
pub struct Downloads {
    folder: PathBuf,
    count: Cell<usize>,
    _lock: File,
}

pub struct Fetched {
    /// The canonical path of the source's top folder.
    pub top: PathBuf,
    pub commit: Option<String>,
    /// What was not fetched.
    pub notes: Vec<String>,
}

impl Downloads {
    /// `on_wait` is called if another process has the folder.
    pub fn open(state_folder: &Path, on_wait: impl FnOnce()) -> Result<Self, Failure> {
        let folder = state_folder.join("downloads");
        let open = || -> io::Result<_> {
            folders::create_private(&folder)?;
            let lock = File::open(&folder)?;
            if lock.try_lock().is_err() {
                on_wait();
                lock.lock()?;
            }
            let downloads = Self {
                folder: folder.canonicalize()?,
                count: Cell::new(0),
                _lock: lock,
            };
            // A process that was killed has left its files.
            downloads.clear()?;
            Ok(downloads)
        };
        open().map_err(|error| {
            Code::STORE_UNAVAILABLE.because(format!("cannot use {}: {error}", folder.display()))
        })
    }

    /// Fetches `commit`, or else what `origin` refers to now. A folder is read where it is.
    pub fn fetch(&self, origin: &Origin, commit: Option<&str>) -> Result<Fetched, Failure> {
        let origin = Origin {
            reference: commit.map(String::from).or(origin.reference.clone()),
            ..origin.clone()
        };
        let kind =
            address::check(&origin).map_err(|reason| Code::INVALID_CONFIG.because(reason))?;
        let work = self
            .folder
            .join(self.count.replace(self.count.get() + 1).to_string());
        // A skill that has no name of its own takes its folder's.
        let name = Path::new(&origin.source)
            .file_stem()
            .unwrap_or("skill".as_ref());
        let top = work.join("files").join(name);
        let fetched = match kind {
            Kind::Folder if bundle::is_bundle(origin.source.as_ref()) => unpack(&origin, top),
            Kind::Folder => local(&origin),
            Kind::Git => {
                git::fetch(&origin, &work.join("git"), &top).map(|(commit, notes)| Fetched {
                    top,
                    commit: Some(commit),
                    notes,
                })
            }
            Kind::Oci => return oci(&origin, top),
        };
        fetched.map_err(|error| {
            let failure =
                Code::SKILL_NOT_FOUND.because(format!("cannot fetch {}: {error}", origin.source));
            match error.kind() {
                io::ErrorKind::FileTooLarge => {
                    failure.suggest("To add one part of it, name that with --path.")
                }
                _ => failure,
            }
        })
    }

    fn clear(&self) -> io::Result<()> {
        fs::read_dir(&self.folder)?.try_for_each(|entry| fs::remove_dir_all(entry?.path()))
    }
}

impl Drop for Downloads {
    fn drop(&mut self) {
        let _ = self.clear();
    }
}

fn local(origin: &Origin) -> io::Result<Fetched> {
    Ok(Fetched {
        top: fs::canonicalize(&origin.source)?,
        commit: None,
        notes: Vec::new(),
    })
}

fn unpack(origin: &Origin, top: PathBuf) -> io::Result<Fetched> {
    fs::create_dir_all(top.with_file_name(""))?;
    bundle::unpack(File::open(&origin.source)?, &top)?;
    Ok(Fetched {
        top,
        commit: None,
        notes: Vec::new(),
    })
}

#[cfg(feature = "oci")]
fn oci(origin: &Origin, top: PathBuf) -> Result<Fetched, Failure> {
    let version = match &origin.reference {
        Some(digest) if digest.contains(':') => format!("@{digest}"),
        Some(tag) => format!(":{tag}"),
        None => String::new(),
    };
    let registry = crate::oci::Registry::new(&format!("{}{version}", origin.source))?;
    let runtime = crate::base::sync::background();
    let runtime = runtime.map_err(|error| Code::INTERNAL.because(error.to_string()))?;
    // Each skill's signature is checked later, whatever its source.
    let pinned = runtime.block_on(registry.pull(&top, |_| Ok(())))?;
    Ok(Fetched {
        top,
        commit: pinned.rsplit('@').next().map(String::from),
        notes: Vec::new(),
    })
}

#[cfg(not(feature = "oci"))]
fn oci(origin: &Origin, _: PathBuf) -> Result<Fetched, Failure> {
    Err(Code::INVALID_CONFIG.because(format!(
        "{} is an OCI reference, and this build has no oci feature",
        origin.source
    )))
}
