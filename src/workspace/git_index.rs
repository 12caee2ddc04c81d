//! Git's index, without the `stat` data that it caches. `git status` rewrites that data, in the copy and in the
//! workspace alike, which is neither a change nor a conflict.

use std::ffi::OsStr;
use std::io::Read;
use std::path::Path;

use crate::base::digest::Hasher;
use crate::policy::git_settings::is_dot_git;

const MAX_BYTES: u64 = 64 << 20;
/// The bytes of an entry before its object's name. The mode is the only part of them that is staged.
const STAT_BYTES: usize = 40;
const MODE: std::ops::Range<usize> = 24..28;
const HAS_MORE_FLAGS: u8 = 0x40;

/// The `.git` folder that `path` is, or is in.
pub fn git_folder(path: &OsStr) -> Option<&Path> {
    Path::new(path)
        .ancestors()
        .filter(|path| is_dot_git(path))
        .last()
}

pub fn is_index(path: &OsStr) -> bool {
    Path::new(path).ends_with("index") && git_folder(path).is_some()
}

/// Whether `path` is a lock of git's, which means something only to the git that made it.
pub fn is_lock(path: &OsStr) -> bool {
    path.as_encoded_bytes().ends_with(b".lock") && git_folder(path).is_some()
}

/// The digest of what an index has staged. `None` if it is not an index that is understood.
pub fn staged(index: impl Read) -> Option<String> {
    let mut bytes = Vec::new();
    index.take(MAX_BYTES).read_to_end(&mut bytes).ok()?;
    // The index does not say whether its repository uses SHA-1 or SHA-256.
    [20, 32]
        .into_iter()
        .find_map(|hash_bytes| digest(&bytes, hash_bytes))
}

fn digest(index: &[u8], hash_bytes: usize) -> Option<String> {
    let mut rest = index
        .get(..index.len().checked_sub(hash_bytes)?)?
        .strip_prefix(b"DIRC")?;
    let version = number(&mut rest).filter(|version| (2..=4).contains(version))?;
    let mut hasher = Hasher::default();
    for _ in 0..number(&mut rest)? {
        let entry = rest;
        let mut name = STAT_BYTES + hash_bytes + 2;
        if entry.get(name - 2)? & HAS_MORE_FLAGS != 0 {
            name += 2;
        }
        if version == 4 {
            // A number comes first, which says how much of the last name to drop.
            name += entry
                .get(name..)?
                .iter()
                .position(|byte| byte & 0x80 == 0)?
                + 1;
        }
        let end = name + memchr::memchr(0, entry.get(name..)?)? + 1;
        hasher.add(&entry[MODE]);
        hasher.add(&entry[STAT_BYTES..end]);
        rest = entry.get(
            if version == 4 {
                end
            } else {
                end.next_multiple_of(8)
            }..,
        )?;
    }
    while !rest.is_empty() {
        let name = rest.split_off(..4)?;
        let length = number(&mut rest)?;
        let extension = rest.split_off(..length as usize)?;
        // One whose name begins with a capital is optional, as caches are.
        if !name[0].is_ascii_uppercase() {
            hasher.add(name);
            hasher.add(extension);
        }
    }
    Some(hasher.finish())
}

fn number(bytes: &mut &[u8]) -> Option<u32> {
    Some(u32::from_be_bytes(bytes.split_off(..4)?.try_into().ok()?))
}
