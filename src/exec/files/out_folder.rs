//! `--out`: the host folder where a call's output files are saved. The skill chose their names, so each path component
//! is opened relative to a descriptor and no symlink is followed.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use nix::fcntl::{AtFlags, OFlag, openat, renameat};
use nix::libc::{S_IFMT, S_IFREG};
use nix::sys::stat::{Mode, fstatat, mkdirat};
use nix::unistd::{AccessFlags, UnlinkatFlags, access, unlinkat};
use uuid::Uuid;

use super::paths;
use crate::base::sync::offload;
use crate::exec::definition::Definition;
use crate::result::{Code, Failure, OutputFile};

pub struct OutFolder {
    /// Canonical.
    path: PathBuf,
    handle: OwnedFd,
    /// The supervisor's own folders. No file is saved in them.
    hidden_folders: Vec<PathBuf>,
}

/// A call's files as its result has them, and a warning for each that was left out or not saved.
#[derive(Default)]
pub struct Delivered {
    pub files: Vec<OutputFile>,
    pub warnings: Vec<String>,
}

impl OutFolder {
    /// Creates the folder if it is missing and checks that it is writable, so that a mistake is reported before
    /// anything runs.
    pub fn open(path: &Path, skill: &Definition) -> Result<Self, Failure> {
        let open = || -> io::Result<_> {
            skill
                .source
                .folder
                .check_not_redirected(path)
                .map_err(io::Error::other)?;
            fs::create_dir_all(path)?;
            access(path, AccessFlags::W_OK)?;
            Ok(Self {
                handle: File::open(path)?.into(),
                path: fs::canonicalize(path)?,
                hidden_folders: skill
                    .hidden_folders
                    .iter()
                    .map(|path| paths::resolve(path))
                    .collect(),
            })
        };
        open().map_err(|error| {
            Code::INVALID_CONFIG
                .because(format!("cannot write to --out {}: {error}", path.display()))
        })
    }

    /// Moves the files of another call's result into this folder. One that cannot be written keeps its content.
    pub async fn take(self: Arc<Self>, files: Vec<OutputFile>) -> Delivered {
        offload(move || self.take_all(files)).await
    }

    fn take_all(&self, mut files: Vec<OutputFile>) -> Delivered {
        let mut warnings = Vec::new();
        for file in &mut files {
            let Some(Ok(content)) = file
                .base64
                .as_ref()
                .map(|content| BASE64_STANDARD.decode(content))
            else {
                continue;
            };
            match self.save(&file.name, &content, file.executable) {
                Ok(path) => {
                    file.base64 = None;
                    file.path = Some(path.to_string_lossy().into());
                }
                Err(error) => warnings.push(format!(
                    "{:?} is in the result, as it could not be written: {error}",
                    file.name
                )),
            }
        }
        Delivered { files, warnings }
    }

    /// Writes the file at the relative path `name`. It may replace a regular file, but nothing else.
    pub fn save(&self, name: &str, content: &[u8], executable: bool) -> io::Result<PathBuf> {
        let path = self.path.join(name);
        if self
            .hidden_folders
            .iter()
            .any(|hidden| path.starts_with(hidden))
        {
            return Err(io::Error::other("it would be in the sandbox's own folder"));
        }
        let mut parts = name.split('/');
        let name = parts.next_back().unwrap_or_default();
        let folder = parts.try_fold(self.handle.try_clone()?, open_subfolder)?;
        let old = fstatat(&folder, name, AtFlags::AT_SYMLINK_NOFOLLOW).map(|old| old.st_mode);
        if old.is_ok_and(|old| old & S_IFMT != S_IFREG) {
            return Err(io::Error::other(
                "something that is not a regular file has its name",
            ));
        }

        // Write a temporary file and rename it, so that a full disk cannot damage the old file and nothing is written
        // through a hard link.
        let temporary = format!(".{}.part", Uuid::new_v4().simple());
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        // Whoever could not read the old file cannot read the new one.
        let permissions = old.map_or(0o666, |old| old & 0o666);
        let mode = Mode::from_bits_truncate(if executable {
            permissions | (permissions & 0o444) >> 2
        } else {
            permissions
        });
        let written = File::from(openat(&folder, &*temporary, flags, mode)?).write_all(content);
        let saved = written.and_then(|()| Ok(renameat(&folder, &*temporary, &folder, name)?));
        saved.inspect_err(|_| _ = unlinkat(&folder, &*temporary, UnlinkatFlags::NoRemoveDir))?;
        Ok(path)
    }
}

/// Opens the folder `name` in `parent`, and creates it first if it is missing. A symlink is refused.
fn open_subfolder(parent: OwnedFd, name: &str) -> io::Result<OwnedFd> {
    match mkdirat(&parent, name, Mode::from_bits_truncate(0o777)) {
        Ok(()) | Err(nix::Error::EEXIST) => {}
        Err(errno) => return Err(errno.into()),
    }
    let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    openat(&parent, name, flags, Mode::empty()).map_err(|errno| match errno {
        nix::Error::ENOTDIR => io::Error::other(format!("{name:?} there is a symlink or a file")),
        errno => errno.into(),
    })
}
