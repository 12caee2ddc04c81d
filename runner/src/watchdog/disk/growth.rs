//! Counts what a call adds to its write grants.
//!
//! The call has added no more than it has written, which the kernel counts. So below the limit
//! nothing else is measured. Above it, the grants' size is compared with their size at the start.
//! For grants that are too large to walk, the free space that their disks have lost stands in.
//!
//! Init is not notified of the system calls that change files. A signal can interrupt a system call
//! that waits for init, and programs do not expect that of `mkdir` or `rename`.

use std::collections::HashSet;
use std::fs::{File, Metadata};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Instant;

use walkdir::WalkDir;

use super::scratch::WALK_PAUSE_FACTOR;
use crate::no_namespaces::disk::stored_bytes;
use crate::procfs::Procfs;
use crate::slot_config::SlotConfig;

/// The most entries that are walked before each call, and while one runs.
const MAX_ENTRIES_BEFORE: usize = 1000;
const MAX_ENTRIES_DURING: usize = 20_000;

pub struct Growth<'a> {
    /// The write grants, by the paths that init finds them at.
    grants: Vec<&'a Path>,
    /// The device and inode at each of those paths before the program started.
    identities: Vec<Option<(u64, u64)>>,
    /// Without namespaces, the host folder that is scratch space. A grant may contain it.
    scratch: Option<&'a Path>,
    size_before: Option<u64>,
    /// What the grants had gained at the last walk, if it reached their end.
    gained: Option<u64>,
    /// Until then, the last walk's figure is used.
    pub due: Instant,
}

impl<'a> Growth<'a> {
    /// Call this before the program starts.
    pub fn new(config: &'a SlotConfig) -> Self {
        let scratch = config.slot_folder().map(|folder| Path::new(&folder.root));
        let writable = config.view.writable_binds();
        let grants = writable.map(|(at, source)| if scratch.is_some() { source } else { at });
        let grants = Vec::from_iter(grants);
        let mut growth = Self {
            identities: grants.iter().copied().map(identity).collect(),
            grants,
            scratch,
            size_before: None,
            gained: None,
            due: Instant::now(),
        };
        growth.restart();
        growth
    }

    /// Makes now the start.
    pub fn restart(&mut self) {
        self.size_before = self.size(MAX_ENTRIES_BEFORE, Vec::new());
        self.gained = None;
        self.due = Instant::now();
    }

    pub fn grants(&self) -> impl Iterator<Item = &'a Path> {
        self.grants.iter().copied()
    }

    pub fn is_watching(&self) -> bool {
        !self.grants.is_empty()
    }

    pub fn is_granted(&self, file: &File, procfs: &Procfs) -> bool {
        procfs.path_of(file.as_fd()).is_ok_and(|path| {
            let is_within = |folder: &Path| path.starts_with(folder);
            self.grants().any(is_within) && !self.scratch.is_some_and(is_within)
        })
    }

    /// What the grants have gained since the start, from anyone. `None` if they are too large.
    pub fn gained(&mut self, procfs: &Procfs, pids: &[i32]) -> Option<u64> {
        let before = self.size_before?;
        let began = Instant::now();
        if began >= self.due {
            let size = self.size(MAX_ENTRIES_DURING, self.deleted_files(procfs, pids));
            self.gained = size.map(|size| size.saturating_sub(before));
            self.due = Instant::now() + began.elapsed() * WALK_PAUSE_FACTOR;
        }
        self.gained
    }

    /// The granted files that have no name, and that `pids` have open for writing.
    fn deleted_files(&self, procfs: &Procfs, pids: &[i32]) -> Vec<Metadata> {
        let links = pids
            .iter()
            .flat_map(|pid| procfs.files_open_for_writing(*pid));
        let deleted = |link: String| {
            let file = File::from(procfs.follow(&link).ok()?);
            let status = file.metadata().ok()?;
            (status.nlink() == 0 && self.is_granted(&file, procfs)).then_some(status)
        };
        links.filter_map(deleted).collect()
    }

    /// The bytes in the grants' files and in `more`. `None` if there are over `max_entries`, or if a
    /// path no longer leads to its grant: the program can rename a private folder above that.
    fn size(&self, max_entries: usize, more: Vec<Metadata>) -> Option<u64> {
        if !self
            .grants()
            .map(identity)
            .eq(self.identities.iter().copied())
        {
            return None;
        }
        let walk = |grant| {
            let entries = WalkDir::new(grant).into_iter();
            entries.filter_entry(|entry| Some(entry.path()) != self.scratch)
        };
        // Listing is far cheaper than `stat`, so a large grant is given up before any `stat`.
        let entries = self.grants().flat_map(walk).take(max_entries + 1);
        let entries: Vec<_> = entries.collect();
        if entries.len() > max_entries {
            return None;
        }
        let mut seen = HashSet::new();
        let statuses = entries.into_iter().flat_map(|entry| entry?.metadata());
        let files = statuses.chain(more).filter(Metadata::is_file);
        let distinct = files.filter(|file| seen.insert((file.dev(), file.ino())));
        Some(
            distinct
                .map(|file| stored_bytes(file.len(), file.blocks()))
                .sum(),
        )
    }
}

fn identity(path: &Path) -> Option<(u64, u64)> {
    let status = path.metadata().ok()?;
    Some((status.dev(), status.ino()))
}
