//! `--out`: the host folder that takes a call's files. The skill chose their names, so each step
//! goes by descriptor and follows no symlink.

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
    /// The sandbox's own folders.
    secrets: Vec<PathBuf>,
}

/// A call's files as its result has them, and a warning for each that was left out or not saved.
#[derive(Default)]
pub struct Delivered {
    pub files: Vec<OutputFile>,
    pub warnings: Vec<String>,
}

impl OutFolder {
    /// Makes the folder if need be, so that a mistake shows before anything runs.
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
                secrets: skill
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

    /// Writes the file at the relative path `name`, in place of a regular file and nothing else.
    pub fn save(&self, name: &str, content: &[u8], executable: bool) -> io::Result<PathBuf> {
        let path = self.path.join(name);
        if self.secrets.iter().any(|secret| path.starts_with(secret)) {
            return Err(io::Error::other("it would be in the sandbox's own folder"));
        }
        let mut parts = name.split('/');
        let name = parts.next_back().unwrap_or_default();
        let folder = parts.try_fold(self.handle.try_clone()?, enter)?;
        let old = fstatat(&folder, name, AtFlags::AT_SYMLINK_NOFOLLOW).map(|old| old.st_mode);
        if old.is_ok_and(|old| old & S_IFMT != S_IFREG) {
            return Err(io::Error::other(
                "something that is not a regular file has its name",
            ));
        }

        // By a rename, so that a full disk spoils no old file, and nothing goes through a hard link.
        let draft = format!(".{}.part", Uuid::new_v4().simple());
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        // Whoever could not read the old file cannot read the new one.
        let kept = old.map_or(0o666, |old| old & 0o666);
        let mode = Mode::from_bits_truncate(if executable {
            kept | (kept & 0o444) >> 2
        } else {
            kept
        });
        let written = File::from(openat(&folder, &*draft, flags, mode)?).write_all(content);
        let saved = written.and_then(|()| Ok(renameat(&folder, &*draft, &folder, name)?));
        saved.inspect_err(|_| _ = unlinkat(&folder, &*draft, UnlinkatFlags::NoRemoveDir))?;
        Ok(path)
    }
}

fn enter(parent: OwnedFd, name: &str) -> io::Result<OwnedFd> {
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
