//! A skill's folder. Every file in it is hostile, and none may lead a read outside it.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use sha2::{Digest, Sha256};
use walkdir::{DirEntry, WalkDir};

use super::document::read_small;
use crate::failure::{Code, Failure};

const MANIFEST: &str = "skill.toml";
/// How much of a folder its digest looks at. Past the bytes, a file counts by its size and time.
const DIGEST_ENTRIES: usize = 20_000;
const DIGEST_BYTES: u64 = 16 << 20;

pub struct Folder {
    /// Canonical.
    pub path: PathBuf,
    handle: OwnedFd,
}

/// The manifest that `path` means: itself, or the one in that folder. Its last component may be a
/// symlink, which only [`Folder::read`] follows.
pub fn find_manifest(path: &Path) -> Result<PathBuf, Failure> {
    let not_found = |error: io::Error| {
        Code::SKILL_NOT_FOUND.because(format!("cannot open {}: {error}", path.display()))
    };
    fs::symlink_metadata(path).map_err(not_found)?;
    // A skill could ship a "manifest" that is a link to some other folder.
    if !path.is_dir() || (path.is_symlink() && path.extension() == Some("toml".as_ref())) {
        return Ok(path.into());
    }
    if fs::symlink_metadata(path.join(MANIFEST)).is_ok() {
        return Ok(path.join(MANIFEST));
    }
    let names = fs::read_dir(path)
        .map_err(not_found)?
        .flatten()
        .map(|entry| entry.file_name());
    let mut named: Vec<_> = names
        .filter(|name| name.as_bytes().ends_with(b".skill.toml"))
        .collect();
    named.sort();
    let problem = match &named[..] {
        [only] => return Ok(path.join(only)),
        [] => format!("holds no {MANIFEST}"),
        [one, other, ..] => format!(
            "holds {} manifests; name one, such as {one:?} or {other:?}",
            named.len()
        ),
    };
    Err(Code::SKILL_NOT_FOUND.because(format!("{} {problem}", path.display())))
}

impl Folder {
    /// The folder that holds `manifest`.
    pub fn of(manifest: &Path) -> io::Result<Self> {
        let parent = manifest
            .parent()
            .filter(|parent| !parent.as_os_str().is_empty());
        let path = fs::canonicalize(parent.unwrap_or(Path::new(".")))?;
        let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
        Ok(Self {
            handle: nix::fcntl::open(&path, flags, nix::sys::stat::Mode::empty())?,
            path,
        })
    }

    /// A small regular file in the folder.
    pub fn read(&self, relative: &Path) -> io::Result<Vec<u8>> {
        read_small(self.open(relative)?)
    }

    fn open(&self, relative: &Path) -> io::Result<File> {
        let open = |flags| {
            let beneath = ResolveFlag::RESOLVE_BENEATH | ResolveFlag::RESOLVE_NO_MAGICLINKS;
            let how = OpenHow::new()
                .flags(flags | OFlag::O_CLOEXEC)
                .resolve(beneath);
            openat2(&self.handle, relative, how)
                .map(File::from)
                .map_err(|errno| match errno {
                    nix::Error::EXDEV => io::Error::other("it leads outside the skill's folder"),
                    errno => errno.into(),
                })
        };
        // Merely opening a device can do something, so look first.
        if !open(OFlag::O_PATH)?.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        open(OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_NOCTTY)
    }

    /// A digest that changes when the skill is edited. It leaves out `.git`, and `skip`, where the
    /// sandbox keeps its own state.
    pub fn digest(&self, skip: &Path) -> String {
        let skip = fs::canonicalize(skip).unwrap_or_default();
        let wanted = |entry: &DirEntry| entry.file_name() != ".git" && entry.path() != skip;
        let walk = WalkDir::new(&self.path)
            .min_depth(1)
            .same_file_system(true)
            .sort_by_file_name();
        let (mut hasher, mut budget) = (Sha256::new(), DIGEST_BYTES);
        for entry in walk
            .into_iter()
            .filter_entry(wanted)
            .take(DIGEST_ENTRIES)
            .flatten()
        {
            let (Ok(status), Ok(relative)) =
                (entry.metadata(), entry.path().strip_prefix(&self.path))
            else {
                continue;
            };
            let mut content = Vec::new();
            let mut read = || {
                self.open(relative)?
                    .take(status.len())
                    .read_to_end(&mut content)
            };
            if status.is_file() && status.len() <= budget && read().is_ok() {
                budget -= status.len();
            } else if !status.is_dir() {
                content = format!(
                    "{} {}.{}",
                    status.len(),
                    status.mtime(),
                    status.mtime_nsec()
                )
                .into();
            }
            hasher.update(format!(
                "{relative:?} {:o} {}\n",
                status.mode(),
                content.len()
            ));
            hasher.update(content);
        }
        hex::encode(hasher.finalize())
    }
}
