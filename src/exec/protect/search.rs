//! Finds the protected paths in a program's granted folders.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::fs::FileType;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use sandbox_runner::SCRATCH_PREFIX;

use super::no_follow;
use crate::base::clock;
use crate::base::links::{self, Followed};
use crate::base::sync::lock;
use crate::exec::files::paths::resolve;
use crate::policy::git_settings::{self, is_dot_git};
use crate::policy::path::GrantedPath;
use crate::policy::protected::Protected;
use crate::workspace::git;

/// How many levels of folders below a granted folder are searched.
const LEVELS: i8 = 3;
/// How many levels further a pattern of several names is followed.
const PATTERN_LEVELS: i8 = 4;
/// Large folders that hold none of the user's own files. Only patterns that name them are looked for in them.
const UNSEARCHED: [&str; 2] = [".git", "node_modules"];
/// The folders of a git folder that have those of its submodules and worktrees.
const NESTED_GIT_FOLDERS: [&str; 2] = ["modules", "worktrees"];
/// How many levels below a git folder those are looked for. A submodule's name can have slashes.
const GIT_LEVELS: usize = 8;
/// How many levels of a protected folder are searched for symlinks that lead out of it.
const LINK_LEVELS: u8 = 2;
/// Some file systems keep times this coarsely, so a younger folder may change again and keep its time.
const TIME_GRAIN_SECONDS: i64 = 2;

pub struct Search {
    pub(super) protected: Protected,
    pub(super) grants: Vec<GrantedPath>,
    /// The supervisor's own folders, which the view covers anyway.
    pub(super) own_folders: Vec<PathBuf>,
    /// What earlier searches listed, so that an unchanged folder costs one `stat`.
    listings: Mutex<HashMap<PathBuf, Arc<Listing>>>,
}

/// A folder to search, or an entry of one.
#[derive(Clone)]
pub struct Place {
    /// The path that programs know it by, which may lead through a symlink.
    pub name: PathBuf,
    pub real: PathBuf,
    /// How many more levels below it are searched. Below zero, only patterns that have begun are followed.
    levels: i8,
    /// How many levels it is into the folders of submodules or worktrees. Zero outside them.
    git_levels: usize,
    is_in_git_folder: bool,
}

/// All paths are canonical but for their last component.
#[derive(Default)]
pub struct Found {
    pub hidden: BTreeSet<PathBuf>,
    pub frozen: BTreeSet<PathBuf>,
    /// Folders that are named as calls' scratch folders are.
    pub scratch: BTreeSet<PathBuf>,
    /// Folders that their owner cannot search now, and that a program could open again with `chmod`.
    pub closed: BTreeSet<PathBuf>,
    /// Second mounts of the supervisor's own folders.
    pub own: BTreeSet<PathBuf>,
    /// The folders that symlinks such as `.config` lead to.
    pub linked: Vec<Place>,
    pub git_folders: BTreeSet<PathBuf>,
    /// Symlinks that are protected, or lead on to something that is.
    links: Vec<Place>,
    own_inodes: Vec<(u64, u64)>,
}

/// The entries of a folder that a search has any use for.
struct Listing {
    inode: (u64, u64),
    changed: (i64, i64),
    entries: Vec<(OsString, FileType)>,
}

impl Place {
    /// A runtime has many folders and is searched for each call, so only its top is searched.
    pub fn of(grant: &GrantedPath) -> Self {
        Self {
            name: grant.named.clone(),
            real: grant.canonical.clone(),
            levels: if grant.is_runtime { 0 } else { LEVELS },
            git_levels: 0,
            is_in_git_folder: false,
        }
    }

    fn entry(&self, name: &OsString) -> Self {
        Self {
            name: self.name.join(name),
            real: self.real.join(name),
            levels: self.levels - 1,
            git_levels: 0,
            is_in_git_folder: false,
        }
    }

    fn paths(&self) -> impl Iterator<Item = &Path> {
        let has_two = self.name.as_os_str() != self.real.as_os_str();
        [&*self.real]
            .into_iter()
            .chain(has_two.then_some(&*self.name))
    }
}

impl Search {
    pub fn new(protected: &Protected, grants: &[GrantedPath], own_folders: &[PathBuf]) -> Self {
        Self {
            protected: protected.clone(),
            grants: grants.to_vec(),
            own_folders: own_folders.iter().map(|folder| resolve(folder)).collect(),
            listings: Mutex::default(),
        }
    }

    /// Whether anything can be withheld from a call that has no `--file`.
    pub fn has_work(&self) -> bool {
        !self.grants.is_empty() || !self.protected.denied.is_empty()
    }

    pub fn forget_listings(&self) {
        *lock(&self.listings) = HashMap::new();
    }

    pub fn find_in_grants(&self) -> io::Result<Found> {
        self.find_through_links(&Vec::from_iter(self.grants.iter().map(Place::of)))
    }

    /// Searches `roots`. A protected symlink counts as frozen, and what it leads to is not looked at.
    pub(super) fn find(&self, roots: &[Place]) -> io::Result<Found> {
        let own = self.own_folders.iter().flat_map(|folder| folder.metadata());
        let mut found = Found {
            own_inodes: own.map(|status| (status.dev(), status.ino())).collect(),
            ..Found::default()
        };
        roots
            .iter()
            .try_for_each(|root| self.walk(root, &mut found))?;
        Ok(found)
    }

    /// Like [`Self::find`], but a symlink that is protected, or is in a protected folder, protects what it leads to.
    pub(super) fn find_through_links(&self, roots: &[Place]) -> io::Result<Found> {
        let mut found = self.find(roots)?;
        let mut followed = BTreeSet::new();
        while let Some(link) = found.links.pop() {
            let Followed { end: real, links } = links::follow(&link.real);
            found.frozen.extend(links);
            if self.is_hidden(&link) {
                found.hidden.insert(real.clone());
            }
            if self.is_frozen(&link) {
                found.frozen.insert(real.clone());
            }
            let is_granted = roots.iter().any(|root| real.starts_with(&root.real));
            if is_granted && self.leads_on(&link) && followed.insert(link.real) {
                let folder = Place {
                    real,
                    levels: -1,
                    ..link
                };
                self.walk(&folder, &mut found)?;
                found.linked.push(folder);
            }
        }
        for folder in &found.git_folders {
            found
                .frozen
                .extend(git_settings::named_paths(folder, &self.protected));
        }
        let mut on_the_way = Vec::new();
        for paths in [&mut found.hidden, &mut found.frozen] {
            let mut targets = Vec::new();
            for path in paths
                .iter()
                .filter(|path| !roots.iter().any(|root| root.real == **path))
            {
                self.add_targets(path, LINK_LEVELS, &mut targets);
            }
            for Followed { end, links } in targets {
                paths.insert(end);
                // The first is in the protected folder itself.
                on_the_way.extend(links.into_iter().skip(1));
            }
        }
        found.frozen.extend(on_the_way);
        Ok(found)
    }

    fn add_targets(&self, folder: &Path, levels: u8, targets: &mut Vec<Followed>) {
        let place = Place {
            name: folder.into(),
            real: folder.into(),
            levels: 0,
            git_levels: 0,
            is_in_git_folder: false,
        };
        let Ok(Some(listing)) = self.list(&place) else {
            return;
        };
        for (name, kind) in &listing.entries {
            if kind.is_symlink() {
                targets.push(links::follow(&folder.join(name)));
            } else if kind.is_dir() && levels > 1 {
                self.add_targets(&folder.join(name), levels - 1, targets);
            }
        }
    }

    fn walk(&self, folder: &Place, found: &mut Found) -> io::Result<()> {
        let listing = match self.list(folder) {
            Ok(Some(listing)) => listing,
            Ok(None) => {
                found.closed.insert(folder.real.clone());
                return Ok(());
            }
            // A folder of another user that is closed to us is closed to the program too.
            Err(error)
                if no_follow::is_gone(&error)
                    || error.kind() == io::ErrorKind::PermissionDenied =>
            {
                return Ok(());
            }
            Err(error) => {
                return Err(io::Error::other(format!(
                    "{}: {error}",
                    folder.real.display()
                )));
            }
        };
        if found.own_inodes.contains(&listing.inode) {
            found.own.insert(folder.real.clone());
            return Ok(());
        }
        let has = |wanted: &str| listing.entries.iter().any(|(name, _)| name == wanted);
        let is_git_folder = is_dot_git(&folder.real) || git::is_git_folder(has);
        if is_git_folder {
            found.git_folders.insert(folder.real.clone());
        }
        for (name, kind) in &listing.entries {
            let mut entry = folder.entry(name);
            entry.is_in_git_folder = is_git_folder;
            if UNSEARCHED.iter().any(|unsearched| name == unsearched) {
                entry.levels = entry.levels.min(-1);
            }
            let leads_to_git_folders = if is_git_folder {
                NESTED_GIT_FOLDERS.iter().any(|nested| name == nested)
            } else {
                folder.git_levels > 0
            };
            if leads_to_git_folders && folder.git_levels < GIT_LEVELS {
                entry.git_levels = folder.git_levels + 1;
            }
            if !self.own_folders.contains(&entry.real) {
                self.visit(entry, *kind, found)?;
            }
        }
        Ok(())
    }

    fn visit(&self, entry: Place, kind: FileType, found: &mut Found) -> io::Result<()> {
        // `.env` is also a usual name for a Python venv.
        let is_hidden =
            self.is_hidden(&entry) && !(kind.is_dir() && entry.real.join("pyvenv.cfg").exists());
        let is_frozen = self.is_frozen(&entry);
        let leads_on = self.leads_on(&entry);
        let redirects = kind.is_symlink() || (!kind.is_dir() && is_dot_git(&entry.real));
        if is_frozen || (redirects && (is_hidden || leads_on)) {
            found.frozen.insert(entry.real.clone());
        }
        if kind.is_symlink() {
            found
                .links
                .extend((is_hidden || is_frozen || leads_on).then_some(entry));
        } else if is_hidden {
            found.hidden.insert(entry.real);
        } else if kind.is_dir() {
            let name = entry.real.file_name().unwrap_or_default();
            if name.as_bytes().starts_with(SCRATCH_PREFIX.as_bytes()) {
                found.scratch.insert(entry.real.clone());
            }
            if entry.levels >= 0
                || entry.git_levels > 0
                || (leads_on && entry.levels >= -PATTERN_LEVELS)
            {
                self.walk(&entry, found)?;
            }
        }
        Ok(())
    }

    /// `None` if the folder is ours and closed to us.
    fn list(&self, folder: &Place) -> io::Result<Option<Arc<Listing>>> {
        let status = folder.real.symlink_metadata()?;
        let user = rustix::process::geteuid();
        if !status.is_dir() {
            return Err(rustix::io::Errno::NOTDIR.into());
        } else if status.mode() & 0o500 != 0o500 && status.uid() == user.as_raw() && !user.is_root()
        {
            return Ok(None);
        }
        let inode = (status.dev(), status.ino());
        let changed = (status.ctime(), status.ctime_nsec());
        if let Some(listing) = lock(&self.listings).get(&folder.name)
            && (listing.inode, listing.changed) == (inode, changed)
        {
            return Ok(Some(Arc::clone(listing)));
        }
        let is_settled = status.ctime() + TIME_GRAIN_SECONDS < clock::now() / 1000;
        let mut entries = Vec::new();
        for listed in no_follow::list(&folder.real)? {
            let (name, kind) = listed?;
            // Whether this is a git folder is known only once it is listed.
            let entry = Place {
                is_in_git_folder: true,
                ..folder.entry(&name)
            };
            if !kind.is_file()
                || name == "HEAD"
                || name == "commondir"
                || self.is_hidden(&entry)
                || self.is_frozen(&entry)
                || self.leads_on(&entry)
            {
                entries.push((name, kind));
            }
        }
        let listing = Arc::new(Listing {
            inode,
            changed,
            entries,
        });
        if is_settled {
            lock(&self.listings).insert(folder.name.clone(), Arc::clone(&listing));
        }
        Ok(Some(listing))
    }

    fn is_hidden(&self, entry: &Place) -> bool {
        entry
            .paths()
            .any(|path| self.protected.hidden.matches(path))
    }

    fn is_frozen(&self, entry: &Place) -> bool {
        entry
            .paths()
            .any(|path| self.protected.frozen.matches(path))
            || (entry.is_in_git_folder
                && entry
                    .real
                    .file_name()
                    .is_some_and(|name| self.protected.is_frozen_in_git_folder(name)))
    }

    fn leads_on(&self, entry: &Place) -> bool {
        let Protected { hidden, frozen, .. } = &self.protected;
        entry
            .paths()
            .any(|path| hidden.leads_on(path) || frozen.leads_on(path))
    }
}
