//! Remembers which releases' folders were found whole.
//!
//! Hashing a folder for each call would be slow, so a folder that was found whole is trusted while its metadata stays the
//! same. Damage on the disk itself changes no metadata, so that trust ends with a reboot, and after a day.

use std::collections::HashMap;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::package::snapshot::Snapshot;
use crate::base::sync::lock;
use crate::base::{clock, folders};
use crate::manifest::folder::Folder;

const TRUST_PERIOD: Duration = Duration::from_secs(24 * 3600);
/// Each process hashes a folder up to this size for itself. The result for a larger one is shared through a file.
const MAX_BYTES_ALWAYS_HASHED: u64 = 256 << 10;
/// Reading the metadata of this many entries takes less time than waking another thread for it.
const MAX_ENTRIES_READ_QUICKLY: usize = 20;
/// Each call reads the metadata of up to this many entries.
const MAX_ENTRIES_ALWAYS_READ: usize = 100;
/// That of a larger folder is read again after this time for each of its entries.
const INTERVAL_PER_ENTRY: Duration = Duration::from_micros(100);

/// The folders that this process has found whole, by digest. Each has a lock, so that it is hashed only once at a time.
#[derive(Clone, Default)]
pub struct CheckedFolders(Arc<Mutex<HashMap<String, Known>>>);

type Known = Arc<Mutex<Option<Whole>>>;

/// Tells a release's folder from one that has replaced it.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct FolderId(u64, u64);

pub struct Whole {
    id: FolderId,
    folder: Folder,
    entries: usize,
    stamp: String,
    next_look: Instant,
}

impl FolderId {
    fn of(folder: &Metadata) -> Self {
        Self(folder.dev(), folder.ino())
    }
}

impl Whole {
    /// The id of the folder at `path`, if that is quickly found to be this one still.
    pub fn confirm(&self, path: &Path) -> Option<FolderId> {
        let metadata = fs::metadata(path).ok()?;
        let id = FolderId::of(&metadata);
        let is_unchanged = || {
            let snapshot = Snapshot::scan(&self.folder, &[]);
            snapshot.is_ok_and(|snapshot| stamp(&metadata, &snapshot) == self.stamp)
        };
        let is_quick = self.id == id && self.entries <= MAX_ENTRIES_READ_QUICKLY;
        (self.is_recent(id) || (is_quick && is_unchanged())).then_some(id)
    }

    fn is_recent(&self, id: FolderId) -> bool {
        self.id == id && Instant::now() < self.next_look
    }
}

impl CheckedFolders {
    pub fn of(&self, digest: &str) -> Known {
        Arc::clone(lock(&self.0).entry(digest.into()).or_default())
    }
}

/// The folder's id, if it has `digest`. `marker` is the file in which processes share the stamp of a large folder.
pub fn look(
    path: &Path,
    digest: &str,
    marker: &Path,
    known: &mut Option<Whole>,
) -> io::Result<Option<FolderId>> {
    let metadata = fs::metadata(path)?;
    let id = FolderId::of(&metadata);
    if known.as_ref().is_some_and(|known| known.is_recent(id)) {
        return Ok(Some(id));
    }
    let folder = Folder::open(path)?;
    let snapshot = Snapshot::scan(&folder, &[])?;
    let stamp = stamp(&metadata, &snapshot);
    let is_large = snapshot.bytes > MAX_BYTES_ALWAYS_HASHED;
    let is_trusted = known.take().is_some_and(|known| known.stamp == stamp)
        || (is_large && fs::read_to_string(marker).is_ok_and(|shared| shared == stamp));
    if !is_trusted {
        if snapshot.digest()? != digest {
            return Ok(None);
        }
        if is_large {
            // If this fails, the next process hashes the folder again.
            let parent = marker.parent().unwrap_or(marker);
            let _ = folders::create_private(parent).and_then(|()| fs::write(marker, &stamp));
        }
    }
    let entries = snapshot.entry_count();
    let mut next_look = Instant::now();
    if entries > MAX_ENTRIES_ALWAYS_READ {
        next_look += INTERVAL_PER_ENTRY * entries as u32;
    }
    *known = Some(Whole {
        id,
        folder: folder.clone(),
        entries,
        stamp,
        next_look,
    });
    Ok(Some(id))
}

fn stamp(folder: &Metadata, snapshot: &Snapshot) -> String {
    format!(
        "{} {} {}.{} {}",
        clock::boot(),
        clock::uptime().as_secs() / TRUST_PERIOD.as_secs(),
        folder.ctime(),
        folder.ctime_nsec(),
        snapshot.stamp
    )
}
