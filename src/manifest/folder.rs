//! A skill's folder. Every file in it is hostile, and none may lead a read outside it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat, openat2};
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, unlinkat};
use walkdir::{DirEntry, WalkDir};

use crate::base::digest;
use crate::base::document::read_small;
use crate::base::links::{self, Followed};
use crate::base::text;
use crate::result::{Code, Failure};

pub const MANIFEST: &str = "skill.toml";
/// A manifest has one of these names, alone or after a dot.
pub const NAMES: [&str; 3] = [MANIFEST, "flow.yaml", "flow.yml"];
/// How much of a program the kernel reads to tell how to start it.
const HEAD_BYTES: u64 = 256;
/// The maximum number of a folder's entries that are looked at.
pub const MAX_ENTRIES: usize = 20_000;
/// How much content one digest reads. A file that does not fit counts by its size and modification time.
const MAX_DIGEST_BYTES: u64 = 16 << 20;

/// It holds no descriptor, as a server may have more skills loaded than it can open files.
#[derive(Clone)]
pub struct Folder {
    /// The canonical path.
    pub path: PathBuf,
}

/// Whether `skill` is a path and not an id. A plain word is always an id, even if the current folder has a subfolder of
/// that name.
pub fn is_path(skill: &Path) -> bool {
    let written = skill.as_os_str().as_bytes();
    // An id may end in `.YAML`, so in another case only a manifest's usual name is a path.
    let has_plain_extension = has_manifest_extension(skill) && with_plain_extension(skill) == skill;
    written.contains(&b'/')
        || written == b"."
        || has_plain_extension
        || is_manifest_name(skill.as_os_str())
}

/// `path` with its extension in lower case. The rest of a name keeps its case, as `SKILL.toml` is another tool's file.
pub fn with_plain_extension(path: &Path) -> PathBuf {
    match path.extension() {
        Some(extension) => path.with_extension(extension.to_ascii_lowercase()),
        None => path.into(),
    }
}

pub fn is_manifest_name(name: &OsStr) -> bool {
    let name = with_plain_extension(name.as_ref()).into_os_string();
    NAMES.iter().any(|ending| {
        matches!(
            name.as_bytes().strip_suffix(ending.as_bytes()),
            Some([] | [.., b'.'])
        )
    })
}

/// Whether `path` has the name of a manifest that its folder stands for.
pub fn is_main_manifest(path: &Path) -> bool {
    let path = with_plain_extension(path);
    NAMES.iter().any(|name| path.ends_with(name))
}

pub fn is_flow(manifest: &Path) -> bool {
    text::has_extension(manifest, &["yaml", "yml"])
}

fn has_manifest_extension(path: &Path) -> bool {
    is_flow(path) || text::has_extension(path, &["toml"])
}

/// The one manifest that `path` means.
pub fn find_manifest(path: &Path) -> Result<PathBuf, Failure> {
    match &find_manifests(path)?[..] {
        [one, other, ..] if !is_main_manifest(one) => {
            let [one, other] = [one, other].map(|path| path.file_name().unwrap_or_default());
            Err(Code::SKILL_NOT_FOUND.because(format!(
                "{} holds several manifests; name one, such as {one:?} or {other:?}",
                path.display()
            )))
        }
        found => Ok(found[0].clone()),
    }
}

/// `path` itself, or each manifest in that folder with `skill.toml` and `flow.yaml` first. There is at least one.
/// A last component may be a symlink, which only [`Folder::read`] follows.
pub fn find_manifests(path: &Path) -> Result<Vec<PathBuf>, Failure> {
    let not_found = |error: io::Error| {
        Code::SKILL_NOT_FOUND.because(format!("cannot open {}: {error}", path.display()))
    };
    fs::symlink_metadata(path).map_err(not_found)?;
    // A skill could ship a "manifest" that is a link to some other folder.
    if !path.is_dir() || (path.is_symlink() && has_manifest_extension(path)) {
        return Ok(vec![path.into()]);
    }
    let names = fs::read_dir(path)
        .map_err(not_found)?
        .flatten()
        .map(|entry| entry.file_name());
    let mut names: Vec<_> = names.filter(|name| is_manifest_name(name)).collect();
    names.sort_by_key(|name| {
        (
            NAMES.map(|first| name != first),
            !is_main_manifest(name.as_ref()),
            name.clone(),
        )
    });
    if !names.is_empty() {
        return Ok(names.iter().map(|name| path.join(name)).collect());
    }
    let failure = Code::SKILL_NOT_FOUND.because(format!(
        "{} holds no {MANIFEST} or flow.yaml",
        path.display()
    ));
    if path.join("SKILL.md").exists() {
        let folder = path.to_string_lossy();
        return Err(failure.suggest(format!(
            "To add it with its packages: sandbox add {0}. Or to write manifests for its scripts: sandbox import {0}",
            text::shell_word(&folder)
        )));
    }
    Err(failure)
}

impl Folder {
    /// The folder that holds `manifest`.
    pub fn of(manifest: &Path) -> io::Result<Self> {
        let parent = manifest
            .parent()
            .filter(|parent| !parent.as_os_str().is_empty());
        Self::open(parent.unwrap_or(Path::new(".")))
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        let folder = Self {
            path: fs::canonicalize(path)?,
        };
        folder.handle()?;
        Ok(folder)
    }

    /// Opens the folder itself. Its path had no symlink, so one that has appeared since is refused.
    fn handle(&self) -> io::Result<OwnedFd> {
        let how = OpenHow::new()
            .flags(OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC)
            .resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
        Ok(openat2(AT_FDCWD, &self.path, how)?)
    }

    /// A small regular file in the folder.
    pub fn read(&self, relative: &Path) -> io::Result<Vec<u8>> {
        read_small(self.file(relative)?)
    }

    /// The start of a regular file in the folder, and whether it has the execute bit.
    pub fn head(&self, relative: &Path) -> io::Result<(Vec<u8>, bool)> {
        let file = self.file(relative)?;
        let mut head = Vec::new();
        let executable = file.metadata()?.mode() & 0o100 != 0;
        file.take(HEAD_BYTES).read_to_end(&mut head)?;
        Ok((head, executable))
    }

    /// Writes a file at the top of the folder, unless anything has that name.
    pub fn create(&self, name: &str, content: &str) -> io::Result<()> {
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        let folder = self.handle()?;
        let file = openat(&folder, name, flags, Mode::from_bits_truncate(0o666))?;
        let written = File::from(file).write_all(content.as_bytes());
        written.inspect_err(|_| _ = unlinkat(&folder, name, UnlinkatFlags::NoRemoveDir))
    }

    /// The relative path of each entry that is not a folder, sorted by name. It enters only the folders that are
    /// `wanted`.
    pub fn paths(&self, wanted: impl Fn(&Path) -> bool) -> io::Result<Vec<PathBuf>> {
        let walk = WalkDir::new(&self.path)
            .min_depth(1)
            .same_file_system(true)
            .sort_by_file_name();
        let walk = walk
            .into_iter()
            .filter_entry(|entry| !entry.file_type().is_dir() || wanted(entry.path()));
        let entries: Vec<_> = walk.take(MAX_ENTRIES + 1).collect::<Result<_, _>>()?;
        if entries.len() > MAX_ENTRIES {
            return Err(io::Error::other(format!(
                "it holds more than {MAX_ENTRIES} files"
            )));
        }
        let files = entries.iter().filter(|entry| !entry.file_type().is_dir());
        Ok(files
            .filter_map(|entry| Some(entry.path().strip_prefix(&self.path).ok()?.into()))
            .collect())
    }

    /// Opens a regular file in the folder.
    pub fn file(&self, relative: &Path) -> io::Result<File> {
        let open = |flags| self.open_beneath(relative, flags);
        // Merely opening a device can do something, so look first.
        if !open(OFlag::O_PATH)?.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        open(OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_NOCTTY)
    }

    /// The absolute path of an entry, which must exist and lie inside the folder.
    pub fn locate(&self, relative: &Path) -> io::Result<PathBuf> {
        self.open_beneath(relative, OFlag::O_PATH)?;
        Ok(self.path.join(relative).components().collect())
    }

    fn open_beneath(&self, relative: &Path, flags: OFlag) -> io::Result<File> {
        let beneath = ResolveFlag::RESOLVE_BENEATH | ResolveFlag::RESOLVE_NO_MAGICLINKS;
        let how = OpenHow::new()
            .flags(flags | OFlag::O_CLOEXEC)
            .resolve(beneath);
        openat2(self.handle()?, relative, how)
            .map(File::from)
            .map_err(|errno| match errno {
                nix::Error::EXDEV => io::Error::other("it leads outside the skill's folder"),
                errno => errno.into(),
            })
    }

    /// Refuses a path from the operator if one of the skill's symlinks redirects it out of the skill's folder. The
    /// skill would otherwise be choosing what is granted.
    pub fn check_not_redirected(&self, path: &Path) -> Result<(), String> {
        let Followed {
            end: reached,
            links,
        } = links::follow(path);
        let redirected = links
            .iter()
            .filter_map(|link| link.parent())
            .any(|folder| folder.starts_with(&self.path));
        if redirected && !reached.starts_with(&self.path) {
            return Err(format!(
                "a symlink in the skill's folder leads it to {reached:?}; if you mean that, name it directly"
            ));
        }
        Ok(())
    }

    /// Like [`Self::digest`], but from the files' metadata alone. It is quick enough to poll, and can change when the
    /// content has not.
    pub fn stamp(path: &Path, skip: &Path) -> u64 {
        let wanted = |entry: &DirEntry| entry.file_name() != ".git" && entry.path() != skip;
        let mut hasher = DefaultHasher::new();
        for entry in WalkDir::new(path)
            .same_file_system(true)
            .into_iter()
            .filter_entry(wanted)
            .take(MAX_ENTRIES)
            .flatten()
        {
            let metadata = entry.metadata().ok().map(|metadata| {
                (
                    metadata.ino(),
                    metadata.len(),
                    metadata.ctime(),
                    metadata.ctime_nsec(),
                )
            });
            (entry.path(), metadata).hash(&mut hasher);
        }
        hasher.finish()
    }

    /// A digest that changes when the skill is edited. It leaves out `.git`, and `skip`, where the sandbox keeps its
    /// own state. It is stored, so what goes into it must not change.
    pub fn digest(&self, skip: &Path) -> String {
        let skip = fs::canonicalize(skip).unwrap_or_default();
        let wanted = |entry: &DirEntry| entry.file_name() != ".git" && entry.path() != skip;
        let walk = WalkDir::new(&self.path)
            .min_depth(1)
            .same_file_system(true)
            .sort_by_file_name();
        let mut hasher = digest::Hasher::default();
        let mut budget = MAX_DIGEST_BYTES;
        for entry in walk
            .into_iter()
            .filter_entry(wanted)
            .take(MAX_ENTRIES)
            .flatten()
        {
            let (Ok(metadata), Ok(relative)) =
                (entry.metadata(), entry.path().strip_prefix(&self.path))
            else {
                continue;
            };
            let mut content = Vec::new();
            let mut read = || {
                self.file(relative)?
                    .take(metadata.len())
                    .read_to_end(&mut content)
            };
            if metadata.is_file() && metadata.len() <= budget && read().is_ok() {
                budget -= metadata.len();
            } else if !metadata.is_dir() {
                content = format!(
                    "{} {}.{}",
                    metadata.len(),
                    metadata.mtime(),
                    metadata.mtime_nsec()
                )
                .into();
            }
            hasher.add(format!(
                "{relative:?} {:o} {}\n",
                metadata.mode(),
                content.len()
            ));
            hasher.add(content);
        }
        hasher.finish()
    }
}
