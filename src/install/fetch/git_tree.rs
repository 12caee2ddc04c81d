//! Writes a commit's files from what `git ls-tree` and `git cat-file` print. A hostile repository can have any bytes for
//! a name, and one name twice.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, OpenOptions};
use std::io::{self, BufRead, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use super::limits;
use crate::base::text;

/// The most bytes in one entry of the listing, and in a symlink's target.
const MAX_LINE: u64 = 4096;
const MAX_NAME: usize = 255;
const LFS_POINTER: &[u8] = b"version https://git-lfs.";

#[derive(Debug)]
pub struct Entry {
    path: PathBuf,
    kind: Kind,
    object_id: String,
    size: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Folder,
    Submodule,
    /// A name on its path is longer than a file system allows.
    TooLong,
    Link,
    File {
        mode: u32,
    },
}

/// Reads the listing, and stops as soon as it passes a limit. A small repository can stand for billions of files.
pub fn list(mut listing: impl BufRead) -> io::Result<Vec<Entry>> {
    let mut entries = Vec::new();
    let mut bytes = 0u64;
    let mut line = Vec::new();
    while (&mut listing).take(MAX_LINE).read_until(0, &mut line)? > 0 {
        let entry = parse(&line).ok_or_else(|| {
            let line = String::from_utf8_lossy(&line);
            let path = line
                .split_once('\t')
                .map_or(&*line, |(_, path)| path.trim_end_matches('\0'));
            io::Error::other(format!(
                "it holds a path that is not safe to write: {:?}",
                text::shorten(path, 100)
            ))
        })?;
        bytes = bytes.saturating_add(entry.size);
        entries.push(entry);
        limits::check(entries.len(), bytes)?;
        line.clear();
    }
    Ok(entries)
}

/// One entry is `MODE TYPE ID SIZE`, a tab, the path and a NUL.
fn parse(line: &[u8]) -> Option<Entry> {
    let (facts, path) = line
        .strip_suffix(b"\0")?
        .split_at(memchr::memchr(b'\t', line)?);
    let path = &path[1..];
    let mut names = path.split(|byte| *byte == b'/');
    if names.any(|name| matches!(name, b"" | b"." | b".." | b".git")) {
        return None;
    }
    let facts = Vec::from_iter(str::from_utf8(facts).ok()?.split_whitespace());
    let is_too_long = path
        .split(|byte| *byte == b'/')
        .any(|name| name.len() > MAX_NAME);
    let (kind, size) = match facts[..] {
        _ if is_too_long => (Kind::TooLong, "0"),
        [_, "tree", ..] => (Kind::Folder, "0"),
        [_, "commit", ..] => (Kind::Submodule, "0"),
        ["120000", "blob", _, size] => (Kind::Link, size),
        ["100755", "blob", _, size] => (Kind::File { mode: 0o700 }, size),
        [_, "blob", _, size] => (Kind::File { mode: 0o600 }, size),
        _ => return None,
    };
    Some(Entry {
        path: OsStr::from_bytes(path).into(),
        kind,
        object_id: facts.get(2)?.to_string(),
        size: size.parse().ok()?,
    })
}

/// The input for `git cat-file --batch`.
pub fn object_ids(entries: &[Entry]) -> String {
    let blobs = entries
        .iter()
        .filter(|entry| matches!(entry.kind, Kind::Link | Kind::File { .. }));
    blobs
        .map(|entry| format!("{}\n", entry.object_id))
        .collect()
}

/// Makes the folder `top`. `objects` is the answer to [`object_ids`]. Returns notes on what has no content.
pub fn write(entries: &[Entry], mut objects: impl BufRead, top: &Path) -> io::Result<Vec<String>> {
    fs::create_dir_all(top)?;
    let mut links = Vec::new();
    let mut left_out = BTreeMap::<_, Vec<_>>::new();
    let mut leave_out = |note, entry: &Entry| {
        left_out
            .entry(note)
            .or_default()
            .push(entry.path.display().to_string())
    };
    for entry in entries {
        let path = top.join(&entry.path);
        let mut write = || match entry.kind {
            Kind::Folder => fs::create_dir(&path),
            Kind::Submodule => {
                leave_out("Submodules are not fetched", entry);
                Ok(())
            }
            Kind::TooLong => {
                leave_out("Left out, as the name is too long", entry);
                Ok(())
            }
            Kind::Link => {
                let mut target = Vec::new();
                read_object(&mut objects, entry, |content| {
                    content.take(MAX_LINE).read_to_end(&mut target).map(drop)
                })?;
                links.push((entry, target));
                Ok(())
            }
            Kind::File { mode } => read_object(&mut objects, entry, |content| {
                let mut file = OpenOptions::new()
                    .write(true)
                    .create_new(true)
                    .mode(mode)
                    .open(&path)?;
                let mut head = Vec::new();
                content
                    .take(LFS_POINTER.len() as u64)
                    .read_to_end(&mut head)?;
                if head == LFS_POINTER {
                    leave_out("Files in Git LFS are not fetched", entry);
                }
                file.write_all(&head)?;
                io::copy(content, &mut file).map(drop)
            }),
        };
        write().map_err(|error| cannot_write(entry, &error))?;
    }
    // No file is written once a link exists, and no link is made through another.
    for (entry, _) in &links {
        let parent = top.join(&entry.path).with_file_name("");
        fs::metadata(parent).map_err(|error| cannot_write(entry, &error))?;
    }
    for (entry, target) in &links {
        symlink(OsStr::from_bytes(target), top.join(&entry.path))
            .map_err(|error| cannot_write(entry, &error))?;
    }
    let notes = left_out
        .iter()
        .map(|(note, paths)| format!("{note}: {}", text::some_of(paths)));
    Ok(notes.collect())
}

/// An object is a line about it, its content, and a line break.
fn read_object(
    objects: &mut impl BufRead,
    entry: &Entry,
    read: impl FnOnce(&mut dyn Read) -> io::Result<()>,
) -> io::Result<()> {
    let mut header = String::new();
    objects.read_line(&mut header)?;
    if header != format!("{} blob {}\n", entry.object_id, entry.size) {
        return Err(io::Error::other("git did not give its content"));
    }
    let mut content = objects.take(entry.size);
    read(&mut content)?;
    if content.limit() > 0 {
        return Err(io::Error::other("it is too long, or was cut short"));
    }
    objects.read_exact(&mut [0])
}

fn cannot_write(entry: &Entry, error: &io::Error) -> io::Error {
    let path = entry.path.to_string_lossy();
    io::Error::other(format!(
        "cannot write {:?}: {error}",
        text::shorten(&path, 100)
    ))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_tree_writes_outside_its_folder(
            tree in prop::collection::vec((prop::sample::select(&["040000 tree", "120000 blob", "100644 blob"][..]), "(a|b|\\.\\.)(/(a|b))?"), 1..5),
        ) {
            let folder = tempfile::tempdir().unwrap();
            let [top, outside] = ["top", "outside"].map(|name| folder.path().join(name));
            fs::create_dir(&outside).unwrap();
            let target = outside.to_str().unwrap();
            let size = target.len();
            let listing = String::from_iter(tree.iter().map(|(kind, path)| format!("{kind} id {size}\t{path}\0")));
            let objects = format!("id blob {size}\n{target}\n").repeat(tree.len());

            let written = list(listing.as_bytes()).and_then(|entries| write(&entries, objects.as_bytes(), &top));
            prop_assert_eq!(fs::read_dir(&outside).unwrap().count(), 0);
            prop_assert!(fs::read_dir(&folder).unwrap().flatten().all(|entry| [&top, &outside].contains(&&entry.path())));
            if written.is_ok() {
                prop_assert!(tree.iter().all(|(_, path)| top.join(path).symlink_metadata().is_ok()));
            }
        }
    }
}
