//! The running sum of what a call has added to files, and the files that may still change it.

use std::collections::{HashMap, HashSet};
use std::os::fd::OwnedFd;

use rustix::fs::{FileType, Stat, fstat};

use super::caller::{FileId, Found};
use crate::no_namespaces::disk::stored_bytes;

/// What any file counts for at least, so that empty ones are bounded too.
pub const ENTRY_BYTES: u64 = 4096;
/// This many of the latest files stay followed even if no process was seen to have them open.
const RECENT: u64 = 64;
/// The most files with holes that stay followed. A mapping can fill a hole after the file is closed.
const MAX_SPARSE: usize = 256;

#[derive(Default)]
pub struct Ledger {
    /// Negative if the call has freed more than it has added.
    sum: i64,
    followed: HashMap<FileId, Followed>,
    /// How many times a file was followed, and how many times at the last [`Self::measure`].
    count: u64,
    count_when_measured: u64,
}

struct Followed {
    handle: OwnedFd,
    /// Its size as far as the sum accounts for it.
    counted: u64,
    number: u64,
}

/// What a file counts for.
pub fn size(status: &Stat) -> u64 {
    let is_file = FileType::from_raw_mode(status.st_mode).is_file();
    let stored = if is_file { stored_bytes(status) } else { 0 };
    stored.max(ENTRY_BYTES)
}

impl Ledger {
    pub fn added(&self) -> u64 {
        self.sum.max(0) as u64
    }

    pub fn add(&mut self, bytes: u64) {
        self.sum = self.sum.saturating_add_unsigned(bytes);
    }

    pub fn subtract(&mut self, bytes: u64) {
        self.sum = self.sum.saturating_sub_unsigned(bytes);
    }

    pub fn follows(&self, id: FileId) -> bool {
        self.followed.contains_key(&id)
    }

    /// Whether so many files were followed that it is time to let some go.
    pub fn is_crowded(&self) -> bool {
        self.count - self.count_when_measured > RECENT
    }

    /// Adds to the sum whatever `file` has beyond `counted` bytes, now or later.
    pub fn follow(&mut self, file: Found, counted: u64) {
        self.count += 1;
        let followed = self.followed.entry(file.id()).or_insert(Followed {
            handle: file.handle,
            counted,
            number: 0,
        });
        followed.number = self.count;
    }

    /// Stops following `file`, with its present size accounted for.
    pub fn let_go(&mut self, file: &Found) {
        if let Some(followed) = self.followed.remove(&file.id()) {
            self.subtract(followed.counted);
            self.add(size(&file.status));
        }
    }

    /// Brings the sum up to date, and lets go of the files that can change no more. `open` are those
    /// that the call has open.
    pub fn measure(&mut self, open: &HashSet<FileId>) {
        self.count_when_measured = self.count;
        let mut sparse = 0;
        for (id, mut file) in std::mem::take(&mut self.followed) {
            // A file server may have lost the file. What was counted of it stays.
            let Ok(status) = fstat(&file.handle) else {
                continue;
            };
            let mut now = size(&status);
            let length = status.st_size as u64;
            let keep = if open.contains(&id) {
                true
            } else if status.st_nlink == 0 {
                now = 0;
                false
            } else if self.count - file.number < RECENT {
                true
            } else if length > now {
                sparse += 1;
                if sparse > MAX_SPARSE {
                    now = length;
                }
                sparse <= MAX_SPARSE
            } else {
                false
            };
            self.subtract(file.counted);
            self.add(now);
            file.counted = now;
            if keep {
                self.followed.insert(id, file);
            }
        }
    }
}
