//! What the state folder keeps for workspaces, and for how long.
//!
//! ```text
//! workspaces/journals/KEY          the transaction that is under way
//! workspaces/KEY/path              the workspace's path, of which KEY is a digest
//! workspaces/KEY/copies/N/         a private copy, with its index
//! workspaces/KEY/changes/ID        a call's change set
//! workspaces/KEY/changes/ID.done   the journal of its last apply or undo
//! ```

use std::cmp::Reverse;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::change_set::DRAFT_EXTENSION;
use crate::base::digest::sha256;
use crate::base::folders;
use crate::result::{Code, Failure};

const WORKSPACES: &str = "workspaces";
const JOURNALS: &str = "journals";
/// An empty file, whose time is that of the last sweep.
const SWEPT: &str = "swept";
const DONE_EXTENSION: &str = "done";

/// The bounds on one workspace's change sets. The newest is kept whatever its size.
pub const MAX_SETS: usize = 100;
const MAX_BYTES: u64 = 1 << 30;
pub const MAX_AGE: Duration = Duration::from_secs(7 * 86_400);
/// The copies after the first are only for calls in parallel.
const MAX_SPARE_COPY_AGE: Duration = Duration::from_secs(3600);
const SWEEP_INTERVAL: Duration = Duration::from_secs(3600);

/// One workspace's place in the state folder.
#[derive(Clone)]
pub struct Kept {
    pub workspace: PathBuf,
    folder: PathBuf,
    pub journal: PathBuf,
}

impl Kept {
    /// `workspace` is canonical.
    pub fn new(state_folder: &Path, workspace: &Path) -> Self {
        let all = state_folder
            .canonicalize()
            .unwrap_or(state_folder.into())
            .join(WORKSPACES);
        let key = &sha256(workspace.as_os_str().as_bytes())[..16];
        Self {
            workspace: workspace.into(),
            folder: all.join(key),
            journal: all.join(JOURNALS).join(key),
        }
    }

    pub fn create(state_folder: &Path, workspace: &Path) -> io::Result<Self> {
        folders::create_private(state_folder.join(WORKSPACES).join(JOURNALS))?;
        let kept = Self::new(state_folder, workspace);
        folders::create_private(kept.changes())?;
        let path = workspace.as_os_str().as_bytes();
        if !fs::read(kept.folder.join("path")).is_ok_and(|written| written == path) {
            // Recovery after a power cut needs this file and these folders.
            let mut file = tempfile::NamedTempFile::new_in(&kept.folder)?;
            io::Write::write_all(&mut file, path)?;
            file.persist(kept.folder.join("path"))?.sync_all()?;
            for folder in kept.folder.ancestors().take(3) {
                File::open(folder)?.sync_all()?;
            }
        }
        Ok(kept)
    }

    /// Every workspace that has been used.
    pub fn all(state_folder: &Path) -> Vec<Self> {
        Self::of_keys(state_folder, &state_folder.join(WORKSPACES))
    }

    /// The workspaces that have a transaction under way, or interrupted.
    pub fn with_journals(state_folder: &Path) -> Vec<Self> {
        Self::of_keys(state_folder, &state_folder.join(WORKSPACES).join(JOURNALS))
    }

    fn of_keys(state_folder: &Path, listed: &Path) -> Vec<Self> {
        let paths = entries(listed).filter_map(|entry| {
            fs::read(
                state_folder
                    .join(WORKSPACES)
                    .join(entry.file_name())
                    .join("path"),
            )
            .ok()
        });
        paths
            .map(|path| Self::new(state_folder, OsString::from_vec(path).as_ref()))
            .collect()
    }

    pub fn copies(&self) -> PathBuf {
        self.folder.join("copies")
    }

    pub fn changes(&self) -> PathBuf {
        self.folder.join("changes")
    }

    pub fn done(&self, execution_id: &str) -> PathBuf {
        self.changes()
            .join(execution_id)
            .with_extension(DONE_EXTENSION)
    }

    /// The change sets, newest first, each with its call's id.
    pub fn sets(&self) -> Vec<(String, fs::Metadata)> {
        let sets = entries(&self.changes()).filter_map(|entry| {
            Some((
                entry.file_name().into_string().ok()?,
                entry.metadata().ok()?,
            ))
        });
        let mut sets = Vec::from_iter(sets.filter(|(name, _)| !name.contains('.')));
        sets.sort_by_cached_key(|(id, status)| Reverse((status.modified().ok(), id.clone())));
        sets
    }

    pub fn failure(&self, action: &str, error: &io::Error) -> Failure {
        Code::WORKSPACE_UNAVAILABLE.because(format!(
            "cannot {action} the workspace {}: {error}",
            self.workspace.display()
        ))
    }

    /// Removes what is past its bounds: here, and now and then for all other workspaces too. What cannot be removed
    /// is tried again later.
    pub fn prune(&self, state_folder: &Path) {
        self.prune_sets();
        let swept = state_folder.join(WORKSPACES).join(SWEPT);
        if swept
            .metadata()
            .is_ok_and(|status| age(&status) < SWEEP_INTERVAL)
        {
            return;
        }
        let _ = File::create(swept).and_then(|file| file.set_modified(SystemTime::now()));
        for kept in Self::all(state_folder) {
            kept.prune_sets();
            kept.prune_copies();
        }
    }

    fn prune_sets(&self) {
        if self.journal.exists() {
            return;
        }
        let mut bytes = 0;
        for (position, (id, status)) in self.sets().into_iter().enumerate() {
            bytes += status.len();
            if position >= MAX_SETS || (position > 0 && bytes > MAX_BYTES) || age(&status) > MAX_AGE
            {
                let path = self.changes().join(&id);
                if let Some(_unused) = lock_if_unused(&path) {
                    let _ = fs::remove_file(self.done(&id));
                    let _ = fs::remove_file(path);
                }
            }
        }
    }

    fn prune_copies(&self) {
        let is_older =
            |entry: &fs::DirEntry, limit| entry.metadata().is_ok_and(|status| age(&status) > limit);
        for entry in entries(&self.copies()) {
            let is_first = entry.file_name() == "0" && self.workspace.exists();
            if is_older(
                &entry,
                if is_first {
                    MAX_AGE
                } else {
                    MAX_SPARE_COPY_AGE
                },
            ) && let Some(_unused) = lock_if_unused(&entry.path())
            {
                // The index goes first, so that a copy which is half removed is never used.
                let _ = fs::remove_file(entry.path().join("index"));
                let _ = sandbox_runner::remove_folder(&entry.path());
            }
        }
        for entry in entries(&self.changes()) {
            if entry.path().extension() == Some(DRAFT_EXTENSION.as_ref())
                && is_older(&entry, SWEEP_INTERVAL)
                && lock_if_unused(&entry.path()).is_some()
            {
                let _ = fs::remove_file(entry.path());
            }
        }
        // Each call makes these again, and a folder that holds anything is not removed.
        if !self.workspace.exists()
            && fs::remove_dir(self.changes()).is_ok()
            && fs::remove_dir(self.copies()).is_ok()
        {
            let _ = fs::remove_dir_all(&self.folder);
        }
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

fn lock_if_unused(path: &Path) -> Option<File> {
    File::open(path).ok().filter(|file| file.try_lock().is_ok())
}

/// A time in the future counts as now.
fn age(status: &fs::Metadata) -> Duration {
    status
        .modified()
        .ok()
        .and_then(|time| time.elapsed().ok())
        .unwrap_or_default()
}
