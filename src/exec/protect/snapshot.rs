//! A copy of some files and folders in memory, from which they can be put back.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use rustix::fs::{
    AtFlags, Gid, Mode, OFlags, Uid, chownat, mkdirat, openat, readlinkat, symlinkat,
};
use serde::{Deserialize, Serialize};

use super::no_follow;

pub const MAX_BYTES: u64 = 16 << 20;
pub const MAX_ENTRIES: usize = 10_000;

/// Entries by their paths. A folder comes before what is in it.
#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
pub struct Snapshot(pub BTreeMap<OsString, Entry>);

#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub struct Entry {
    pub content: Content,
    pub mode: u32,
    owner: (u32, u32),
    pub inode: u64,
    /// A file's number of names. A later call could change the file through another name.
    pub links: u64,
    /// The change time, which no program can set.
    pub changed: (i64, i64),
}

#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub enum Content {
    Folder,
    File(Vec<u8>),
    Link(OsString),
    /// A special file, or one that is too large or closed to us.
    Unread,
}

impl Snapshot {
    /// Notes only that `paths` exist.
    pub fn shallow<'a>(paths: impl Iterator<Item = &'a Path>) -> io::Result<Self> {
        let mut snapshot = Self::default();
        for path in paths {
            snapshot
                .0
                .extend(Entry::read(path, 0)?.map(|entry| (path.into(), entry)));
        }
        Ok(snapshot)
    }

    /// Copies `paths` and all that is in them, but for what is `skipped`. Past a limit, the error is `FileTooLarge`
    /// with one of `paths` as its message.
    pub fn deep<'a>(
        paths: impl Iterator<Item = &'a Path>,
        skipped: impl Fn(&Path) -> bool,
    ) -> io::Result<Self> {
        let mut snapshot = Self::default();
        let mut bytes_left = MAX_BYTES;
        for top in paths {
            let too_large = || io::Error::new(io::ErrorKind::FileTooLarge, top.to_string_lossy());
            let mut pending = vec![top.to_owned()];
            while let Some(path) = pending.pop() {
                let Ok(status) = path.symlink_metadata() else {
                    continue;
                };
                let size = if status.is_file() { status.len() } else { 0 };
                bytes_left = bytes_left.checked_sub(size).ok_or_else(too_large)?;
                let Some(entry) = Entry::read(&path, size)? else {
                    continue;
                };
                if entry.content == Content::Folder {
                    for listed in no_follow::list(&path)? {
                        pending.extend(Some(path.join(listed?.0)).filter(|path| !skipped(path)));
                        if snapshot.0.len() + pending.len() > MAX_ENTRIES {
                            return Err(too_large());
                        }
                    }
                }
                snapshot.0.insert(path.into(), entry);
            }
        }
        Ok(snapshot)
    }

    pub fn get(&self, path: &Path) -> Option<&Entry> {
        self.0.get(path.as_os_str())
    }

    /// Replaces `top` and all that is in it with what `other` has there.
    pub fn replace(&mut self, top: &Path, other: &Self) {
        let is_inside = |path: &OsString| Path::new(path).starts_with(top);
        self.0.retain(|path, _| !is_inside(path));
        let inside = other.0.iter().filter(|(path, _)| is_inside(path));
        self.0
            .extend(inside.map(|(path, entry)| (path.clone(), entry.clone())));
    }
}

impl Entry {
    /// What is at `path` now, if anything. A file of more than `max_bytes` is left unread.
    pub fn read(path: &Path, max_bytes: u64) -> io::Result<Option<Self>> {
        let handle = match no_follow::open(path, OFlags::PATH) {
            Err(error) if no_follow::is_gone(&error) => return Ok(None),
            opened => opened?,
        };
        let status = handle.metadata()?;
        let content = if status.is_dir() {
            Content::Folder
        } else if status.is_symlink() {
            Content::Link(OsString::from_vec(
                readlinkat(&handle, "", Vec::new())?.into_bytes(),
            ))
        } else if status.is_file()
            && status.len() <= max_bytes
            && let Ok(file) = no_follow::open(path, OFlags::NONBLOCK)
        {
            let mut bytes = Vec::new();
            file.take(status.len()).read_to_end(&mut bytes)?;
            Content::File(bytes)
        } else {
            Content::Unread
        };
        Ok(Some(Self {
            content,
            mode: status.mode() & 0o7777,
            owner: (status.uid(), status.gid()),
            inode: status.ino(),
            links: status.nlink(),
            changed: (status.ctime(), status.ctime_nsec()),
        }))
    }

    pub fn size(&self) -> u64 {
        match &self.content {
            Content::File(bytes) => bytes.len() as u64,
            _ => 0,
        }
    }

    /// Whether `now` is as good as this entry.
    pub fn is_met_by(&self, now: &Self) -> bool {
        self.content != Content::Unread
            && (&self.content, self.mode) == (&now.content, now.mode)
            && now.links <= self.links
    }

    /// Makes this entry at `path`, where nothing must be. A folder is left open to its owner, so that it can be filled.
    pub fn write(&self, path: &Path) -> io::Result<()> {
        let (folder, name) = no_follow::parent(path)?;
        match &self.content {
            Content::Folder => {
                mkdirat(&folder, name, Mode::RWXU)?;
                no_follow::change_folder_mode(path, |_| self.mode | 0o700)?;
            }
            Content::File(bytes) => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let mut file = File::from(openat(&folder, name, flags, Mode::empty())?);
                file.write_all(bytes)?;
                file.set_permissions(Permissions::from_mode(self.mode & 0o777))?;
                file.sync_all()?;
            }
            Content::Link(target) => symlinkat(target, &folder, name)?,
            Content::Unread => return Err(io::Error::other("there is no copy of it")),
        }
        // Only root can give a file away, and only root needs to.
        let (user, group) = self.owner;
        let _ = chownat(
            &folder,
            name,
            Some(Uid::from_raw(user)),
            Some(Gid::from_raw(group)),
            AtFlags::SYMLINK_NOFOLLOW,
        );
        Ok(())
    }
}
