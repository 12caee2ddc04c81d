//! Finds the host's files that a failed program wanted: those that it complains of, and that exist outside its view.
//!
//! The program chooses its complaints. So no flag is offered for what could be a key, an account or a whole home
//! folder.

use std::cell::LazyCell;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use sandbox_runner::{Access, Opened};

use super::complaints::{Wanted, complaints};
use crate::base::links::{end_within, is_too_long};
use crate::base::text;
use crate::exec::files::paths::resolve;
use crate::exec::process::hints::{NO_NAMESPACES, REFUSED};
use crate::exec::process::reserved::overlapped_by;
use crate::exec::process::view::Layout;
use crate::manifest::folder::Folder;
use crate::manifest::grant::GrantKind;
use crate::policy::granted::Granted;
use crate::policy::path::GrantedPath;
use crate::result::Denied;

/// The kind of a [`Denied`] that tells of the host's files, which only an admin may see.
pub const FILE: &str = "file";
const MAX_FILES: usize = 3;
/// The most paths that are looked for on the host.
const MAX_CANDIDATES: usize = 100;
/// The most parts on the way to a path that is looked for. The program chooses them, and its timeout is over.
const MAX_PARTS: usize = 128;
/// Runtimes try many files in these, and do without them.
const PROBED: [&str; 6] = ["/etc", "/proc", "/run", "/sys", "/usr", "/var/lib"];
/// The folders that a program has at these paths only with namespaces, and what it can use in their place.
const PRIVATE: [(&str, &str); 7] = [
    ("/out", "$SKILL_OUT"),
    ("/skill", "$SKILL_DIR"),
    ("/in", "the path in its input"),
    ("/tmp", "$TMPDIR"),
    ("/var/tmp", "$TMPDIR"),
    ("/dev/shm", "$TMPDIR"),
    ("/home/skill", "$HOME"),
];

/// The fields are those of `Evidence`.
pub struct Facts<'a> {
    pub opened: &'a [Opened],
    pub has_namespaces: bool,
    pub granted: &'a Granted,
    pub layout: &'a Layout,
    pub log: Option<&'a str>,
    pub argv: &'a [OsString],
    pub cwd: Option<&'a Path>,
}

impl Facts<'_> {
    pub fn denied(&self) -> Vec<Denied> {
        let mut all = Vec::new();
        let wanted = self.wanted();
        if wanted.is_empty() {
            return all;
        }
        let shows = self.layout.shown();
        for denied in wanted
            .iter()
            .filter_map(|wanted| self.check(wanted, &shows))
        {
            if all.len() < MAX_FILES
                && !all
                    .iter()
                    .any(|earlier: &Denied| earlier.flag == denied.flag)
            {
                all.push(denied);
            }
        }
        all
    }

    /// The explanation, if the program wanted a folder that only namespaces could give it.
    pub fn lacking_folder(&self) -> Option<String> {
        if self.has_namespaces {
            return None;
        }
        let shows = LazyCell::new(|| self.layout.shown());
        let wanted = self.wanted();
        let is_above_view = |path: &Path| {
            let sources = self.layout.view.binds().map(|(_, source, ..)| source);
            let mut sources = sources.chain(self.layout.workspace.iter().map(|mount| &*mount.copy));
            path.is_absolute() && sources.any(|source| source.starts_with(path)) && !shows(path)
        };
        if let Some(Wanted { path, .. }) = wanted
            .iter()
            .find(|wanted| !wanted.may_be_for_writing && is_above_view(&wanted.path))
        {
            let path = path.display();
            return Some(format!(
                "{REFUSED} {path}, which may be why: a program cannot list the folders above its own {NO_NAMESPACES}"
            ));
        }
        // A program that could not write may not say where.
        let written = self.opened.iter().filter(|opened| opened.is_for_writing);
        // The host has temporary folders too, where a file may simply be missing.
        let is_meant = |wanted: &Wanted| {
            wanted.may_be_for_writing
                || !["/tmp", "/var/tmp"]
                    .iter()
                    .any(|top| wanted.path.starts_with(top))
        };
        let paths = wanted
            .into_iter()
            .filter(is_meant)
            .map(|wanted| wanted.path);
        paths.chain(written.map(|opened| opened.path.clone().into())).find_map(|path| {
            let (folder, instead) = PRIVATE.iter().find(|(folder, _)| path.starts_with(folder))?;
            let is_hosts = path != Path::new(folder) && path.exists();
            let is_scratch = path.to_string_lossy().contains(sandbox_runner::SCRATCH_PREFIX);
            (!is_hosts && !is_scratch && !shows(&path)).then(|| {
                let path = text::shorten(&path.to_string_lossy(), 200).into_owned();
                format!(
                    "{REFUSED} {path}, which may be why. Have it use {instead}, as it has no {folder} {NO_NAMESPACES}"
                )
            })
        })
    }

    /// The likeliest come first.
    fn wanted(&self) -> Vec<Wanted> {
        let mut wanted = Vec::new();
        match self.log {
            Some(log) => log
                .lines()
                .rev()
                .for_each(|line| wanted.extend(complaints(line))),
            None => {
                let is_named = |path: &OsString| {
                    self.argv
                        .iter()
                        .any(|word| word.to_string_lossy().contains(&*path.to_string_lossy()))
                };
                let is_probe = |path: &OsString| {
                    PROBED.iter().any(|top| Path::new(path).starts_with(top)) && !is_named(path)
                };
                wanted.extend(
                    self.opened
                        .iter()
                        .filter(|opened| !is_probe(&opened.path))
                        .map(|opened| Wanted {
                            path: opened.path.clone().into(),
                            may_be_for_writing: opened.is_for_writing,
                        }),
                );
                let words = self.argv.iter().skip(1).map(PathBuf::from);
                // git looks for its repository without opening anything there.
                let is_git = self
                    .argv
                    .first()
                    .is_some_and(|program| Path::new(program).ends_with("git"));
                let repository = if is_git {
                    self.cwd.and_then(linked_repository)
                } else {
                    None
                };
                wanted.extend(words.chain(repository).map(|path| Wanted {
                    path,
                    may_be_for_writing: false,
                }));
            }
        }
        wanted.retain(|wanted| !is_too_long(&wanted.path));
        wanted.truncate(MAX_CANDIDATES);
        wanted
    }

    fn check(&self, wanted: &Wanted, shows: &impl Fn(&Path) -> bool) -> Option<Denied> {
        let path = match wanted.path.is_absolute() {
            true => wanted.path.clone(),
            false => self.cwd?.join(&wanted.path),
        };
        let real = follow(&path).filter(|real| self.may_name(real))?;
        let (access, to_grant) = match shows(&real) {
            true => (Access::Write, self.to_write(wanted, real)?),
            false => self.to_show(wanted, &path, &real, shows)?,
        };
        let kind = if access == Access::Write {
            GrantKind::Write
        } else {
            GrantKind::Read
        };
        let granted = follow(&to_grant)?;
        let stays_frozen =
            access == Access::Write && self.granted.protected.freezes(Path::new("/"), &granted);
        (granted.exists() && self.may_name(&granted) && !stays_frozen).then_some(Denied {
            kind: FILE.into(),
            name: path.to_str()?.into(),
            flag: Some(kind.flag(to_grant.to_str()?)),
        })
    }

    /// What to grant for the canonical path `real`, which the program can only read.
    fn to_write(&self, wanted: &Wanted, real: PathBuf) -> Option<PathBuf> {
        let is_read_only =
            self.granted.covers(&real, Access::Read) && !self.granted.covers(&real, Access::Write);
        if !wanted.may_be_for_writing || !is_read_only {
            None
        } else if real.exists() {
            Some(real)
        } else {
            // A lone word that names no file may be no path at all.
            (wanted.path.components().count() > 1).then(|| real.parent().map(PathBuf::from))?
        }
    }

    /// What to grant for a `path` that the program cannot see, and that leads to `real`.
    fn to_show(
        &self,
        wanted: &Wanted,
        path: &Path,
        real: &Path,
        shows: &impl Fn(&Path) -> bool,
    ) -> Option<(Access, PathBuf)> {
        let status = path.metadata().ok()?;
        let is_typed_here =
            wanted.path.is_relative() && self.cwd.is_some_and(|cwd| real.starts_with(cwd));
        let is_private = status.mode() & 0o004 == 0 && !is_typed_here;
        if is_private || !(status.is_file() || status.is_dir()) {
            return None;
        }
        if let Some(repository) = real.ancestors().find(|folder| folder.ends_with(".git")) {
            // Any folder can claim a repository. Only git's own link back shows a worktree of it.
            let access = |grant: &GrantedPath| {
                let its = follow(&linked_repository(&grant.canonical)?)?;
                let back = read_link_file(&its, "gitdir").unwrap_or_default();
                let is_worktree =
                    follow(&its.join(back.trim())) == Some(grant.canonical.join(".git"));
                its.starts_with(repository).then_some(if is_worktree {
                    grant.access
                } else {
                    Access::Read
                })
            };
            return Some((
                self.granted.paths.iter().find_map(access)?,
                repository.into(),
            ));
        }
        let is_link_in_view = |link: &Path| {
            link.is_symlink()
                && link
                    .parent()
                    .and_then(follow)
                    .is_some_and(|folder| shows(&folder))
        };
        let to_grant = match self.cwd {
            // The program starts in the current folder only if that is granted.
            Some(cwd) if wanted.path.is_relative() && !shows(cwd) => {
                let parts = wanted.path.components();
                let parts = parts.filter(|part| *part != Component::CurDir);
                let climbs = parts.take_while(|part| *part == Component::ParentDir);
                cwd.ancestors().nth(climbs.count())?
            }
            _ if path.ancestors().any(is_link_in_view) => real,
            _ => path,
        };
        Some((Access::Read, to_grant.into()))
    }

    /// Whether the canonical `path` may be named, as what the program wanted or as what to grant.
    fn may_name(&self, path: &Path) -> bool {
        let own_home = std::env::home_dir().map(|home| resolve(&home));
        let is_home = |folder: &Path| {
            Some(folder) == own_home.as_deref()
                || folder == "/root"
                || folder.parent() == Some("/home".as_ref())
        };
        // Programs keep their settings, and their users' keys, under names with a dot.
        let is_settings = |entry: &Path| {
            let name = entry.file_name().unwrap_or_default().as_encoded_bytes();
            name == b".config" || (name.starts_with(b".") && entry.parent().is_some_and(is_home))
        };
        let is_wide = is_home(path)
            || own_home.as_ref().is_some_and(|home| home.starts_with(path))
            || (path.is_dir()
                && path
                    .parent()
                    .is_none_or(|parent| parent == "/" || parent == "/var"));
        !is_wide
            && !path.ancestors().any(is_settings)
            && overlapped_by(path).is_none()
            && !self.layout.is_supervisors(path)
            && !self.granted.protected.hides(Path::new("/"), path)
    }
}

/// The canonical form of a path that the program may have chosen, unless that is costly to find.
fn follow(path: &Path) -> Option<PathBuf> {
    end_within(path, MAX_PARTS)
}

/// Where git's files are, if `folder` is a worktree or a submodule.
fn linked_repository(folder: &Path) -> Option<PathBuf> {
    let link = read_link_file(folder, ".git")?;
    Some(folder.join(link.strip_prefix("gitdir:")?.trim()))
}

/// The text of a file in which git notes a path. A skill may have put anything in its place.
fn read_link_file(folder: &Path, name: &str) -> Option<String> {
    let path = follow(folder)?;
    let text = String::from_utf8(Folder { path }.read(name.as_ref()).ok()?).ok()?;
    (!is_too_long(text.as_ref())).then_some(text)
}
