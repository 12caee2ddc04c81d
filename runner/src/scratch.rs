//! Reads what a finished program left in its scratch space.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{Dir, FileType, Mode, OFlags, ResolveFlags, openat2};

const WITHIN: ResolveFlags = ResolveFlags::IN_ROOT
    .union(ResolveFlags::NO_SYMLINKS)
    .union(ResolveFlags::NO_XDEV);

/// A call's scratch space, which exists until this is dropped. Everything in it is untrusted.
///
/// Paths are as the program named them. No symlink is followed and no mount is entered. If init had
/// to be killed, no path is found.
#[derive(Debug)]
pub struct Scratch(pub(crate) Option<OwnedFd>);

/// The type of an entry in a folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Entry {
    File,
    Folder,
    Link,
    Special,
}

impl Scratch {
    /// The content of the regular file at `path`, if it has at most `limit` bytes.
    pub fn read(&self, path: &Path, limit: u64) -> io::Result<Vec<u8>> {
        let file = self.open(path)?;
        if file.metadata()?.len() > limit {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let mut content = Vec::new();
        file.take(limit).read_to_end(&mut content)?;
        Ok(content)
    }

    /// Opens the regular file at `path`.
    pub fn open(&self, path: &Path) -> io::Result<File> {
        let file = File::from(self.handle(path, OFlags::NONBLOCK)?);
        if !file.metadata()?.is_file() {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "not a regular file",
            ));
        }
        Ok(file)
    }

    /// Whether anything is at `path`.
    pub fn has(&self, path: &Path) -> bool {
        self.0.as_ref().is_some_and(|root| has(root, path))
    }

    /// The entries of the folder at `path`, sorted by name. The disk limit bounds their number.
    pub fn list(&self, path: &Path) -> io::Result<Vec<(OsString, Entry)>> {
        let mut entries = Vec::new();
        for entry in Dir::new(self.handle(path, OFlags::DIRECTORY)?)? {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            let kind = match entry.file_type() {
                _ if name == "." || name == ".." => continue,
                FileType::RegularFile => Entry::File,
                FileType::Directory => Entry::Folder,
                FileType::Symlink => Entry::Link,
                _ => Entry::Special,
            };
            entries.push((name.to_owned(), kind));
        }
        entries.sort_by(|(one, _), (other, _)| one.cmp(other));
        Ok(entries)
    }

    fn handle(&self, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
        let flags = flags | OFlags::RDONLY | OFlags::CLOEXEC;
        let root = self.0.as_ref().ok_or(io::ErrorKind::NotFound)?;
        Ok(openat2(root, path, flags, Mode::empty(), WITHIN)?)
    }
}

/// Makes a read-only file in the scratch space of a program that is running.
pub(crate) fn create(scratch: &OwnedFd, path: &Path) -> io::Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(openat2(scratch, path, flags, 0o444.into(), WITHIN)?.into())
}

pub(crate) fn has(scratch: &OwnedFd, path: &Path) -> bool {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    openat2(scratch, path, flags, Mode::empty(), WITHIN).is_ok()
}
