//! The outputs that answers link to: calls' files, and the streams that were too long to show.
//!
//! They are in one file that has no name, so they take none of the server's memory, no skill can open them, and nothing
//! is left when the server ends. A link is only ever a key into the list of what was kept for the same caller.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rustix::fs::{FallocateFlags, OFlags, fallocate, fstatvfs};

use crate::base::digest::sha256;
use crate::base::json;
use crate::base::sync::lock;
use crate::policy::access::Caller;

const CAPACITY: u64 = 256 << 20;
pub const MAX_OUTPUT_BYTES: u64 = 32 << 20;
/// What the smallest output counts as. It bounds their number, and each one's place is a multiple of it.
const UNIT: u64 = 128 << 10;

pub struct Kept {
    /// Where the file is made.
    folder: PathBuf,
    capacity: u64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    file: Option<File>,
    /// Where the next output goes. The space of one that is dropped is given back to the disk, and never used again.
    end: u64,
    /// The oldest first.
    entries: VecDeque<Entry>,
}

/// Whose an output is. A new token with an old one's name is another owner.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Owner(String);

struct Entry {
    owner: Owner,
    uri: String,
    size: u64,
    place: Place,
}

enum Place {
    /// With its offset in our file.
    Here(u64),
    /// Under `--out`, where others can change it.
    Saved { path: PathBuf, sha256: String },
}

impl Owner {
    pub fn of(caller: &Caller) -> Self {
        Self(sha256(json::to_string(caller)))
    }
}

/// Every method blocks.
impl Kept {
    pub fn new(folder: PathBuf) -> Self {
        Self {
            folder,
            capacity: CAPACITY,
            state: Mutex::default(),
        }
    }

    /// Returns whether `content` could be kept.
    pub fn keep(&self, owner: &Owner, uri: &str, content: &[u8]) -> bool {
        let size = content.len() as u64;
        let mut state = lock(&self.state);
        let written = (size <= MAX_OUTPUT_BYTES).then(|| self.write(&mut state, content));
        let Some(Ok(offset)) = written else {
            return false;
        };
        self.add(&mut state, owner, uri, size, Place::Here(offset));
        true
    }

    /// Notes a file that a call of `owner` has saved under `--out`.
    pub fn note_saved(&self, owner: &Owner, uri: &str, path: PathBuf, size: u64, sha256: String) {
        let place = Place::Saved { path, sha256 };
        self.add(&mut lock(&self.state), owner, uri, size, place);
    }

    /// The error completes a sentence that begins with the link.
    pub fn size(&self, owner: &Owner, uri: &str) -> Result<u64, String> {
        Ok(lock(&self.state).find(owner, uri)?.size)
    }

    /// The error completes a sentence that begins with the link.
    pub fn read(&self, owner: &Owner, uri: &str) -> Result<Vec<u8>, String> {
        let state = lock(&self.state);
        let entry = state.find(owner, uri)?;
        let mut content = vec![0; entry.size as usize];
        let read = match (&entry.place, &state.file) {
            (Place::Here(offset), Some(file)) => file.read_exact_at(&mut content, *offset),
            (Place::Here(_), None) => Err(io::ErrorKind::NotFound.into()),
            (Place::Saved { path, sha256 }, _) => read_unchanged(path, sha256, &mut content),
        };
        read.map_err(|error| format!("cannot be read: {error}"))?;
        Ok(content)
    }

    fn write(&self, state: &mut State, content: &[u8]) -> io::Result<u64> {
        let file = match &mut state.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile_in(&self.folder)?),
        };
        // The store is on the same disk, and must not find it full because of this.
        let disk = fstatvfs(&*file)?;
        if disk.f_bavail.saturating_mul(disk.f_frsize) < 2 * MAX_OUTPUT_BYTES {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let offset = state.end;
        file.write_all_at(content, offset)?;
        state.end += room_for(content.len() as u64);
        Ok(offset)
    }

    /// Makes room by dropping the oldest outputs of whoever holds the most.
    fn add(&self, state: &mut State, owner: &Owner, uri: &str, size: u64, place: Place) {
        state.entries.push_back(Entry {
            owner: owner.clone(),
            uri: uri.into(),
            size,
            place,
        });
        while state.entries.iter().map(Entry::room).sum::<u64>() > self.capacity {
            let mut held = HashMap::<_, u64>::new();
            for entry in &state.entries {
                *held.entry(&entry.owner).or_default() += entry.room();
            }
            let most = held.values().max();
            let mut entries = state.entries.iter();
            let oldest = entries.position(|entry| held.get(&entry.owner) == most);
            state.drop_entry(oldest.unwrap_or_default());
        }
    }
}

impl State {
    fn find(&self, owner: &Owner, uri: &str) -> Result<&Entry, String> {
        let mut entries = self.entries.iter().rev();
        match entries.find(|entry| entry.uri == uri && entry.owner == *owner) {
            Some(entry) if entry.size <= MAX_OUTPUT_BYTES => Ok(entry),
            Some(_) => Err(format!("is larger than {} MiB", MAX_OUTPUT_BYTES >> 20)),
            None => {
                Err("is no link that this server has given you, or it is no longer kept".into())
            }
        }
    }

    fn drop_entry(&mut self, index: usize) {
        let Some(entry) = self.entries.remove(index) else {
            return;
        };
        let free = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        if let (Place::Here(offset), Some(file)) = (&entry.place, &self.file)
            && fallocate(file, free, *offset, entry.room()).is_err()
        {
            // This disk cannot free a part of a file.
            *self = Self::default();
        }
    }
}

impl Entry {
    fn room(&self) -> u64 {
        match self.place {
            Place::Here(_) => room_for(self.size),
            Place::Saved { .. } => UNIT,
        }
    }
}

fn room_for(size: u64) -> u64 {
    size.max(1).next_multiple_of(UNIT)
}

/// Whatever has taken the file's place since, such as a link to another file, does not have its digest.
fn read_unchanged(path: &Path, digest: &str, content: &mut [u8]) -> io::Result<()> {
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY;
    let mut options = File::options();
    let mut file = options
        .read(true)
        .custom_flags(flags.bits() as i32)
        .open(path)?;
    if file.read_exact(content).is_err() || sha256(&*content) != digest {
        return Err(io::Error::other("it has changed since the call"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn whoever_holds_the_most_loses_their_oldest_and_the_disk_gets_it_back() {
        let folder = tempfile::tempdir().unwrap();
        let kept = Kept {
            capacity: 4 * UNIT,
            ..Kept::new(folder.path().into())
        };
        let [modest, greedy] = ["a", "b"].map(|name| Owner::of(&Caller::admin(name)));
        assert!(kept.keep(&modest, "note", b"mine"));
        for number in 0..40 {
            assert!(kept.keep(&greedy, &number.to_string(), &vec![number; UNIT as usize]));
        }
        assert_eq!(kept.read(&modest, "note").unwrap(), b"mine");
        assert!(kept.read(&greedy, "note").is_err() && kept.read(&greedy, "36").is_err());
        assert_eq!(kept.read(&greedy, "37").unwrap(), vec![37; UNIT as usize]);
        let file = lock(&kept.state).file.take().unwrap();
        assert!(file.metadata().unwrap().blocks() * 512 <= 5 * UNIT);
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }
}
