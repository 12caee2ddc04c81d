//! Which paths of a workspace one program may read, and which of its changes may be applied.

use std::ffi::OsStr;
use std::fs;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use sandbox_runner::{Access, SCRATCH_PREFIX};

use super::git;
use super::tree::{Stamp, Tree};
use crate::base::links::{self, Followed};
use crate::policy::git_settings::{self, is_dot_git};
use crate::policy::path::GrantedPath;
use crate::policy::protected::Protected;

/// All paths here are the workspace's own, and absolute.
pub struct Rules {
    top: PathBuf,
    protected: Protected,
    /// The grants that lie inside the workspace.
    grants: Vec<GrantedPath>,
    hidden: Vec<PathBuf>,
    frozen: Vec<PathBuf>,
    /// Symlinks such as `.config`, each with the folder that it leads to.
    links: Vec<(PathBuf, PathBuf)>,
}

impl Rules {
    /// `hidden` and `frozen` have what no pattern says, such as the paths that protected symlinks lead to.
    pub fn new(
        top: &Path,
        protected: &Protected,
        grants: &[GrantedPath],
        mut hidden: Vec<PathBuf>,
        mut frozen: Vec<PathBuf>,
    ) -> Self {
        let is_inside = |path: &Path| path.starts_with(top) && path != top;
        let mut grants = grants.to_vec();
        grants.retain(|grant| {
            is_inside(&grant.canonical) && !protected.denied.contains(&grant.canonical)
        });
        hidden.retain(|path| !protected.hidden.matches(path));
        hidden.extend_from_slice(&protected.denied);
        hidden.retain(|path| is_inside(path));
        let read_only = grants.iter().filter(|grant| grant.access == Access::Read);
        frozen.extend(read_only.map(|grant| grant.canonical.clone()));
        frozen.retain(|path| is_inside(path));
        Self {
            top: top.into(),
            protected: protected.clone(),
            grants,
            hidden,
            frozen,
            links: Vec::new(),
        }
    }

    /// Also keeps a program from creating what would be a protected path by way of one of `links`.
    pub fn with_links(self, links: Vec<(PathBuf, PathBuf)>) -> Self {
        Self { links, ..self }
    }

    /// Protects what the symlink at `path` leads to, if that symlink is protected. Returns whether more is now hidden.
    pub(super) fn add_symlink(&mut self, path: &OsStr) -> bool {
        let link = self.top.join(path);
        let is_hidden = self.hides(&link);
        if !is_hidden && !self.protected.freezes(&self.top, &link) {
            return false;
        }
        let Followed { end, links } = links::follow(&link);
        let is_inside = |path: &PathBuf| path.starts_with(&self.top) && *path != self.top;
        self.frozen
            .extend(links.into_iter().skip(1).filter(is_inside));
        let is_new = is_inside(&end) && !self.hides(&end);
        if is_new && is_hidden {
            self.hidden.push(end);
        } else if is_new {
            self.frozen.push(end);
        }
        is_new && is_hidden
    }

    /// Freezes what the settings at `path` name, if those are a repository's.
    pub(super) fn add_git_settings(&mut self, path: &OsStr) {
        let config = self.top.join(path);
        if git::is_config(&config)
            && let Some(git_folder) = config.parent()
        {
            let named = git_settings::named_paths(git_folder, &self.protected);
            let is_inside = |path: &PathBuf| path.starts_with(&self.top) && *path != self.top;
            self.frozen.extend(named.into_iter().filter(is_inside));
        }
    }

    fn is_protected_through_link(&self, path: &Path) -> bool {
        self.links.iter().any(|(link, folder)| {
            path.strip_prefix(folder).is_ok_and(|within| {
                let alias = link.join(within);
                self.protected.hides(link, &alias) || self.protected.freezes(link, &alias)
            })
        })
    }

    /// Whether the copy gets only a placeholder for `path`, whose folder it has.
    pub(super) fn withholds(&self, path: &OsStr) -> bool {
        let path = self.top.join(path);
        let leads_to_grant = |path: &Path| {
            self.grants
                .iter()
                .any(|grant| grant.canonical.starts_with(path))
        };
        if leads_to_grant(&path) {
            return false;
        }
        // A hidden folder is opened on the way to a grant, and the rest of it stays hidden.
        self.is_hidden_itself(&path)
            || path
                .parent()
                .is_some_and(|folder| leads_to_grant(folder) && self.hides(folder))
    }

    fn is_hidden_itself(&self, path: &Path) -> bool {
        // `.env` is also a usual name for a Python venv.
        (self.protected.hidden.matches(path) && !path.join("pyvenv.cfg").exists())
            || self
                .hidden
                .iter()
                .any(|hidden| hidden.as_os_str() == path.as_os_str())
            || path
                .file_name()
                .is_some_and(|name| name.as_bytes().starts_with(SCRATCH_PREFIX.as_bytes()))
    }

    fn hides(&self, path: &Path) -> bool {
        let is_granted = |path: &Path| self.grants.iter().any(|grant| grant.canonical == path);
        let mut below = path
            .ancestors()
            .take_while(|path| *path != self.top && !is_granted(path));
        below.any(|path| self.is_hidden_itself(path))
    }

    fn freezes(&self, path: &Path) -> bool {
        let is_writable = |path: &&Path| {
            self.grants
                .iter()
                .any(|grant| grant.access == Access::Write && grant.canonical == *path)
        };
        let top = path.ancestors().find(is_writable).unwrap_or(&self.top);
        let is_between = |frozen: &PathBuf| path.starts_with(frozen) && !top.starts_with(frozen);
        self.protected.freezes(top, path) || self.frozen.iter().any(is_between)
    }

    /// Whether a change at `path` may not be applied. `now` is what the copy has there.
    pub(super) fn protects(
        &self,
        copy: &Tree,
        path: &OsStr,
        is_new: bool,
        now: Option<&Stamp>,
    ) -> bool {
        let real = self.top.join(path);
        let copied = copy.path.join(path);
        if self.hides(&real) || (is_new && self.is_protected_through_link(&real)) {
            return true;
        }
        if is_new && now.is_some_and(|now| is_harmless_to_git(copy, path, now)) {
            // `git init` makes these, so they are as protected as their repository's folder.
            let mut above = real.ancestors().zip(copied.ancestors()).skip(1);
            return above
                .find(|(_, copied)| !git::is_hooks_folder(copied))
                .is_none_or(|(real, _)| self.freezes(real));
        }
        let Protected { hidden, frozen, .. } = &self.protected;
        let leads_on = || {
            let mut named = self.hidden.iter().chain(&self.frozen);
            hidden.leads_on(&real)
                || frozen.leads_on(&real)
                || named.any(|path| path.starts_with(&real))
        };
        let redirects = now.is_some_and(|now| {
            (!now.is_folder() && is_dot_git(&real)) || (now.kind().is_symlink() && leads_on())
        });
        redirects || self.freezes(&real) || self.is_in_other_git_folder(copy, path)
    }

    /// Git takes a folder of any name for a repository, if it has the right entries. Its settings and hooks are then
    /// frozen, and it may not become one if it has any already.
    fn is_in_other_git_folder(&self, copy: &Tree, path: &OsStr) -> bool {
        let is_git_folder =
            |folder: &Path| git::is_git_folder(|name| folder.join(name).symlink_metadata().is_ok());
        let is_frozen = |name: &OsStr| self.protected.is_frozen_in_git_folder(name);
        let is_unlocked = self.grants.iter().any(|grant| {
            grant.access == Access::Write
                && self.top.join(path).starts_with(&grant.canonical)
                && grant.canonical.file_name().is_some_and(is_frozen)
        });
        !is_unlocked
            && Path::new(path).ancestors().any(|entry| {
                let (Some(folder), Some(name)) = (entry.parent(), entry.file_name()) else {
                    return false;
                };
                let real = self.top.join(folder);
                let copied = copy.path.join(folder);
                if is_frozen(name) {
                    return is_git_folder(&copied) || is_git_folder(&real);
                }
                ["HEAD", "objects", "refs"]
                    .iter()
                    .any(|needed| name.eq_ignore_ascii_case(needed))
                    && is_git_folder(&copied)
                    && !is_git_folder(&real)
                    && fs::read_dir(real)
                        .into_iter()
                        .flatten()
                        .flatten()
                        .any(|entry| is_frozen(&entry.file_name()))
            })
    }

    /// The target that a new symlink at `path` gets in the workspace. `None` if it leads outside, or to a hidden path.
    pub(super) fn link_target(&self, copy: &Tree, path: &OsStr, target: &Path) -> Option<PathBuf> {
        let is_name = |part: Component| matches!(part, Component::Normal(_));
        let within = |absolute: &Path| {
            let rest = absolute
                .strip_prefix(&copy.path)
                .or_else(|_| absolute.strip_prefix(&self.top));
            rest.ok().map(Path::to_path_buf)
        };
        // A `..` after a name is refused, as a later change could make that name a symlink.
        let mut reached = Path::new(path).parent()?.to_path_buf();
        if target.is_absolute() {
            reached = within(target)?;
        } else {
            let mut parts = target
                .components()
                .filter(|part| *part != Component::CurDir)
                .peekable();
            while parts.next_if_eq(&Component::ParentDir).is_some() {
                reached = reached.parent()?.into();
            }
            reached.extend(parts);
        }
        if !reached.components().all(is_name) || self.hides(&self.top.join(&reached)) {
            return None;
        }
        // It may lead on through one of the user's own symlinks.
        for top in [&copy.path, &self.top] {
            let real = top
                .join(&reached)
                .ancestors()
                .find_map(|path| path.canonicalize().ok())?;
            if self.hides(&self.top.join(within(&real)?)) {
                return None;
            }
        }
        Some(if target.is_absolute() {
            self.top.join(reached)
        } else {
            target.into()
        })
    }
}

/// Whether the copy's entry is one of a repository's frozen ones, and git would run nothing from it.
fn is_harmless_to_git(copy: &Tree, path: &OsStr, stamp: &Stamp) -> bool {
    let copied = copy.path.join(path);
    if stamp.is_folder() {
        return git::is_hooks_folder(&copied);
    }
    let mut content = Vec::new();
    (git::is_sample_hook(&copied) || git::is_config(&copied))
        && stamp.size <= git::MAX_CONFIG
        && copy
            .file(path)
            .and_then(|mut file| file.read_to_end(&mut content))
            .is_ok()
        && git::is_harmless(&copied, &content)
}
