//! Remembers which releases' folders were found whole.
//!
//! Hashing a folder for each call would be slow, so a folder that was found whole is trusted while its metadata stays the
//! same. Damage on the disk itself changes no metadata, so that trust ends with a reboot, and after a day.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, io};

use super::package::snapshot::Snapshot;
use crate::base::sync::lock;
use crate::base::{clock, folders};
use crate::manifest::folder::Folder;

const TRUST_PERIOD: Duration = Duration::from_secs(24 * 3600);
/// Each process hashes a folder up to this size for itself. The result for a larger one is shared through a file.
const MAX_BYTES_ALWAYS_HASHED: u64 = 256 << 10;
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
    stamp: String,
    next_look: Instant,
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
    let id = FolderId(metadata.dev(), metadata.ino());
    if known
        .as_ref()
        .is_some_and(|known| known.id == id && Instant::now() < known.next_look)
    {
        return Ok(Some(id));
    }
    let folder = Folder::open(path)?;
    let snapshot = Snapshot::scan(&folder, &[])?;
    let stamp = format!(
        "{} {} {}.{} {}",
        clock::boot(),
        clock::uptime().as_secs() / TRUST_PERIOD.as_secs(),
        metadata.ctime(),
        metadata.ctime_nsec(),
        snapshot.stamp
    );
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
        stamp,
        next_look,
    });
    Ok(Some(id))
}
