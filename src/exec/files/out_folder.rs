//! `--out`: the host folder where a successful call's files are saved. The skill chose their names, so each path
//! component is opened relative to a descriptor and no symlink is followed.

use std::cell::OnceCell;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{
    self as at, AtFlags, FileType, Gid, Mode, OFlags, Stat, Uid, mkdirat, openat, renameat, statat,
    unlinkat,
};
use rustix::io::Errno;
use sandbox_runner::Access;
use uuid::Uuid;

use super::paths;
use crate::base::folders;
use crate::base::sync::offload;
use crate::exec::definition::Definition;
use crate::exec::protect::{Marks, Search};
use crate::policy::git_settings::is_dot_git;
use crate::policy::path::GrantedPath;
use crate::result::{Code, Failure, OutputFile};
use crate::workspace::git;

/// How many replaced files the warning names.
const MAX_NAMED: usize = 10;

pub struct OutFolder {
    grant: GrantedPath,
    handle: OwnedFd,
    skill: Arc<Definition>,
}

/// A call's files as its result has them, and a warning for each that was left out or not saved.
#[derive(Default)]
pub struct Delivered {
    pub files: Vec<OutputFile>,
    pub warnings: Vec<String>,
}

/// A file that is written whole, under a temporary name beside its own.
struct Draft<'a> {
    file: &'a mut OutputFile,
    temporary: String,
    replaces: bool,
}

impl OutFolder {
    /// Creates the folder if it is missing and checks that it is writable, so that a mistake is reported before
    /// anything runs.
    pub fn open(path: &Path, skill: &Arc<Definition>) -> Result<Self, Failure> {
        let open = || -> io::Result<_> {
            let folder = &skill.source.folder;
            folder
                .check_not_redirected(path)
                .map_err(io::Error::other)?;
            fs::create_dir_all(path)?;
            at::access(path, at::Access::WRITE_OK)?;
            Ok(Self {
                handle: File::open(path)?.into(),
                grant: GrantedPath::new(path, Access::Write)?,
                skill: Arc::clone(skill),
            })
        };
        open().map_err(|error| {
            Code::INVALID_CONFIG
                .because(format!("cannot write to --out {}: {error}", path.display()))
        })
    }

    /// Moves the files' content into this folder. The skill has already run, so a file that cannot be saved keeps its
    /// content instead.
    pub async fn save(self, mut files: Vec<OutputFile>) -> Delivered {
        offload(move || {
            let warnings = self.save_all(&mut files);
            Delivered { files, warnings }
        })
        .await
    }

    /// No file gets its name until all are written, so that a full disk changes nothing.
    fn save_all(&self, files: &mut [OutputFile]) -> Vec<String> {
        let unsaved = |file: &OutputFile, error| {
            format!(
                "{:?} is in the result, and not under --out: {error}",
                file.name
            )
        };
        let mut warnings = Vec::new();
        let mut drafts = Vec::new();
        let marks = OnceCell::new();
        for file in files {
            let Some(content) = file.content() else {
                continue;
            };
            let (folder, old) = match self.check(file, &content, &marks) {
                Ok(place) => place,
                Err(error) => {
                    warnings.push(unsaved(file, error));
                    continue;
                }
            };
            let temporary = format!(".{}.part", Uuid::new_v4().simple());
            let written = write(&folder, &temporary, &content, file.executable, old.as_ref());
            drafts.push(Draft {
                file,
                temporary,
                replaces: old.is_some(),
            });
            if let Err(error) = written {
                drafts.iter().for_each(|draft| self.discard(draft));
                return vec![format!(
                    "the files are in the result, and none is under --out: {error}"
                )];
            }
        }

        let mut replaced = Vec::new();
        for draft in drafts {
            let renamed = self
                .parent(&draft.file.name)
                .and_then(|(folder, name)| Ok(renameat(&folder, &draft.temporary, &folder, name)?));
            if let Err(error) = renamed {
                self.discard(&draft);
                warnings.push(unsaved(draft.file, error));
                continue;
            }
            let file = draft.file;
            file.base64 = None;
            file.path = Some(
                self.grant
                    .canonical
                    .join(&file.name)
                    .to_string_lossy()
                    .into(),
            );
            file.replaced = draft.replaces;
            if file.replaced {
                replaced.push(format!("{:?}", file.name));
            }
        }
        if replaced.len() > MAX_NAMED {
            let more = replaced.drain(MAX_NAMED..).count();
            replaced.push(format!("and {more} more"));
        }
        if !replaced.is_empty() {
            warnings.push(format!("--out replaced {}", replaced.join(", ")));
        }
        warnings
    }

    /// Refuses a file that must not be saved. Returns the folder that it goes in, and the file that it would replace.
    fn check(
        &self,
        file: &OutputFile,
        content: &[u8],
        marks: &OnceCell<Result<Marks, Failure>>,
    ) -> io::Result<(OwnedFd, Option<Stat>)> {
        let refuse = |reason: &str| Err(io::Error::other(reason));
        let path = self.grant.canonical.join(&file.name);
        let own_folders = &self.skill.hidden_folders;
        if folders::is_shared(&path)
            || own_folders
                .iter()
                .any(|folder| path.starts_with(paths::resolve(folder)))
        {
            return refuse("it would be in the sandbox's own folder");
        }

        if self.is_protected(&path, content, marks) {
            return refuse("its path is protected; to allow it, name that path with --allow-write");
        }

        let (folder, name) = self.parent(&file.name)?;
        let old = match statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => return Ok((folder, None)),
            found => found?,
        };
        if FileType::from_raw_mode(old.st_mode) != FileType::RegularFile {
            return refuse("something that is not a regular file has its name");
        }
        // The old file may be the only one with the secret in it.
        if file.masked {
            return refuse("a secret was masked in it, so it replaces no file");
        }
        // Root passes the second check whatever the mode.
        if old.st_mode & 0o222 == 0
            || at::accessat(&folder, name, at::Access::WRITE_OK, AtFlags::empty()).is_err()
        {
            return refuse("a read-only file has its name");
        }
        Ok((folder, Some(old)))
    }

    /// Whether a write grant of this folder would withhold `path`. `marks` is searched for once, when it is first
    /// needed.
    fn is_protected(
        &self,
        path: &Path,
        content: &[u8],
        marks: &OnceCell<Result<Marks, Failure>>,
    ) -> bool {
        let granted = &self.skill.granted;
        let protected = &granted.protected;
        let top = &self.grant.canonical;
        let is_withheld = |path: &Path| protected.hides(top, path) || protected.freezes(top, path);
        if is_withheld(path) {
            let repository = path.ancestors().find(|folder| is_dot_git(folder));
            let is_harmless = git::is_harmless(path, content)
                && !repository.is_some_and(is_withheld)
                && path.symlink_metadata().is_err();
            return !is_harmless && !granted.covers(path, Access::Write);
        }
        // Only a search finds what a protected symlink leads to.
        let marks = marks.get_or_init(|| {
            let grants = std::slice::from_ref(&self.grant);
            Marks::find(
                &Search::new(protected, grants, &self.skill.hidden_folders),
                &[],
            )
        });
        // A `.git` file sends git to another folder, and a `HEAD` can make git take any folder for its own.
        let is_for_git =
            is_dot_git(path) || (path.ends_with("HEAD") && !path.ancestors().any(is_dot_git));
        is_for_git || !marks.as_ref().is_ok_and(|marks| marks.lets_write(path))
    }

    /// The folder that the relative path `name` is in, which is made if it is missing, and the last component of
    /// `name`.
    fn parent<'a>(&self, name: &'a str) -> io::Result<(OwnedFd, &'a str)> {
        let mut parts = name.split('/');
        let name = parts.next_back().unwrap_or_default();
        Ok((
            parts.try_fold(self.handle.try_clone()?, open_subfolder)?,
            name,
        ))
    }

    fn discard(&self, draft: &Draft) {
        if let Ok((folder, _)) = self.parent(&draft.file.name) {
            let _ = unlinkat(folder, &draft.temporary, AtFlags::empty());
        }
    }
}

/// Writes a new file. If it is to replace `old`, it gets that file's mode and owner, and is on the disk when this
/// returns, so that a power cut leaves one of the two whole.
fn write(
    folder: &OwnedFd,
    name: &str,
    content: &[u8],
    executable: bool,
    old: Option<&Stat>,
) -> io::Result<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mode = match old {
        Some(_) => 0o600,
        None if executable => 0o777,
        None => 0o666,
    };
    let mut file = File::from(openat(folder, name, flags, Mode::from(mode))?);
    file.write_all(content)?;
    let Some(old) = old else { return Ok(()) };
    // Only root can give a file away. Without the old group, the group's permissions would be another group's.
    let _ = at::fchown(&file, Some(Uid::from_raw(old.st_uid)), None);
    let has_group = at::fchown(&file, None, Some(Gid::from_raw(old.st_gid))).is_ok();
    let kept = if has_group {
        0o777
    } else {
        0o707 | (old.st_mode & 0o7) << 3
    };
    // A file system such as FAT has no modes.
    let _ = at::fchmod(&file, Mode::from(old.st_mode & kept));
    file.sync_all()
}

/// Opens the folder `name` in `parent`, and creates it first if it is missing. A symlink is refused.
fn open_subfolder(parent: OwnedFd, name: &str) -> io::Result<OwnedFd> {
    match mkdirat(&parent, name, Mode::from(0o777)) {
        Ok(()) | Err(Errno::EXIST) => {}
        Err(errno) => return Err(errno.into()),
    }
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    openat(&parent, name, flags, Mode::empty()).map_err(|errno| match errno {
        Errno::NOTDIR => io::Error::other(format!("{name:?} there is a symlink or a file")),
        errno => errno.into(),
    })
}
