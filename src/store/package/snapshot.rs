//! A copy of a skill's folder, and its digest. No symlink is followed.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher as _};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};
use walkdir::{DirEntry, WalkDir};

use crate::base::digest::Hasher;
use crate::base::units::Unit;
use crate::manifest::folder::{Folder, MAX_ENTRIES};

pub const MAX_BYTES: u64 = 256 << 20;
pub const MAX_PATH: usize = 1024;
const FOLDER_TAG: &str = "folder";

/// The entries of a folder, sorted by path.
pub struct Snapshot {
    pub(super) folder: Folder,
    pub(super) entries: Vec<(PathBuf, Kind)>,
    /// The size of all files.
    pub bytes: u64,
    /// A hash of the entries' metadata, which any change through the file system changes.
    pub stamp: u64,
}

pub(super) enum Kind {
    Folder,
    Link(PathBuf),
    File { size: u64, executable: bool },
}

/// What each entry of a folder is and holds, by its path. Of a file's mode, only the owner's execute bit counts.
#[derive(PartialEq)]
pub struct Contents(BTreeMap<PathBuf, (&'static str, Vec<u8>)>);

impl Contents {
    pub fn digest(&self) -> String {
        let mut hasher = Hasher::default();
        for (path, (tag, content)) in &self.0 {
            hasher.add_entry(&[tag.as_bytes(), path.as_os_str().as_bytes(), content]);
        }
        hasher.finish()
    }

    /// The paths of all but the folders.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        let files = self.0.iter().filter(|(_, (tag, _))| *tag != FOLDER_TAG);
        files.map(|(path, _)| path.as_path())
    }

    pub fn get(&self, path: &Path) -> Option<&impl PartialEq> {
        self.0.get(path)
    }
}

impl Snapshot {
    /// Lists the folder, without `.git` and the canonical paths in `skip`. It reads no file's content, so a folder that
    /// is too large is refused at once.
    pub fn scan(folder: &Folder, skip: &[PathBuf]) -> io::Result<Self> {
        Self::scan_except(folder, |path| skip.iter().any(|skipped| skipped == path))
    }

    /// Like [`Self::scan`], without each entry whose absolute path `is_skipped`.
    pub fn scan_except(
        folder: &Folder,
        mut is_skipped: impl FnMut(&Path) -> bool,
    ) -> io::Result<Self> {
        let wanted = |entry: &DirEntry| entry.file_name() != ".git" && !is_skipped(entry.path());
        let mut entries = Vec::new();
        let mut bytes = 0u64;
        let mut stamp = DefaultHasher::new();
        for entry in WalkDir::new(&folder.path)
            .min_depth(1)
            .into_iter()
            .filter_entry(wanted)
        {
            let entry = entry?;
            let metadata = entry.metadata()?;
            let path = entry
                .path()
                .strip_prefix(&folder.path)
                .map_err(io::Error::other)?;
            (
                path,
                metadata.ino(),
                metadata.len(),
                metadata.ctime(),
                metadata.ctime_nsec(),
            )
                .hash(&mut stamp);
            let kind = if metadata.is_dir() {
                Kind::Folder
            } else if metadata.is_symlink() {
                Kind::Link(fs::read_link(entry.path())?)
            } else if metadata.is_file() {
                bytes = bytes.saturating_add(metadata.len());
                Kind::File {
                    size: metadata.len(),
                    executable: metadata.permissions().mode() & 0o100 != 0,
                }
            } else {
                return Err(io::Error::other(format!(
                    "{path:?} is not a file, a folder or a symlink"
                )));
            };
            entries.push((path.to_owned(), kind));
            let excess = if bytes > MAX_BYTES {
                format!("more than {}", Unit::Size.show(MAX_BYTES))
            } else if entries.len() > MAX_ENTRIES {
                format!("more than {MAX_ENTRIES} files")
            } else if path.as_os_str().len() > MAX_PATH {
                format!("a path of more than {MAX_PATH} bytes")
            } else {
                continue;
            };
            return Err(io::Error::other(format!("it holds {excess}")));
        }
        entries.sort_by(|one, other| one.0.cmp(&other.0));
        Ok(Self {
            folder: folder.clone(),
            entries,
            bytes,
            stamp: stamp.finish(),
        })
    }

    pub fn entry_count(&self) -> usize {
        self.entries.len()
    }

    /// The entries' paths within the folder.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.entries.iter().map(|(path, _)| &**path)
    }

    pub fn digest(&self) -> io::Result<String> {
        Ok(self.contents()?.digest())
    }

    /// This reads every file.
    pub fn contents(&self) -> io::Result<Contents> {
        let mut contents = BTreeMap::new();
        for (path, kind) in &self.entries {
            let (tag, content) = match kind {
                Kind::Folder => (FOLDER_TAG, Vec::new()),
                Kind::Link(target) => ("link", target.as_os_str().as_bytes().into()),
                Kind::File { size, executable } => {
                    let mut file_hasher = Hasher::default();
                    file_hasher.add_file(self.folder.file(path)?.take(*size))?;
                    (
                        if *executable { "program" } else { "file" },
                        file_hasher.finish().into(),
                    )
                }
            };
            contents.insert(path.clone(), (tag, content));
        }
        Ok(Contents(contents))
    }

    /// Makes the folder `to`, with read-only files, and waits for the disk.
    pub fn copy(&self, to: &Path) -> io::Result<()> {
        fs::create_dir(to)?;
        for (path, kind) in &self.entries {
            let copied = self.copy_one(path, kind, &to.join(path));
            copied.map_err(|error| io::Error::new(error.kind(), format!("{path:?}: {error}")))?;
        }
        let files_and_folders = self
            .entries
            .iter()
            .filter(|(_, kind)| !matches!(kind, Kind::Link(_)));
        files_and_folders
            .map(|(path, _)| to.join(path))
            .chain([to.into()])
            .try_for_each(|path| File::open(path)?.sync_all())
    }

    fn copy_one(&self, path: &Path, kind: &Kind, to: &Path) -> io::Result<()> {
        match kind {
            Kind::Folder => fs::create_dir(to),
            Kind::Link(target) => symlink(target, to),
            Kind::File { size, executable } => {
                let mut copy = File::create_new(to)?;
                io::copy(&mut self.folder.file(path)?.take(*size), &mut copy)?;
                copy.set_permissions(Permissions::from_mode(if *executable {
                    0o555
                } else {
                    0o444
                }))
            }
        }
    }
}

/// The digest of the folder at `path`.
pub fn digest(path: &Path) -> io::Result<String> {
    Snapshot::scan(&Folder::open(path)?, &[])?.digest()
}

/// Moves the folder `draft`, which has the digest `wanted`, to `path`. A folder that is there already stays if it has
/// that digest too, and otherwise changes places with the draft.
pub fn install(draft: &Path, path: &Path, wanted: &str) -> io::Result<()> {
    match fs::rename(draft, path) {
        Err(_) if digest(path).is_ok_and(|found| found == wanted) => Ok(()),
        Err(_) if path.exists() => Ok(renameat_with(CWD, draft, CWD, path, RenameFlags::EXCHANGE)?),
        moved => moved,
    }
}
