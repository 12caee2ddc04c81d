//! Finds the protected paths in a program's granted folders.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::fs::{self, FileType};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Mutex};

use sandbox_runner::SCRATCH_PREFIX;

use super::{git, no_follow};
use crate::base::clock;
use crate::base::sync::lock;
use crate::exec::files::paths::resolve;
use crate::policy::path::GrantedPath;
use crate::policy::protected::Protected;

/// How many levels of folders below a granted folder are searched.
const LEVELS: i8 = 3;
/// How many levels further a pattern of several names is followed.
const PATTERN_LEVELS: i8 = 4;
/// Large folders that hold none of the user's own files. Only patterns that name them are looked for in them.
const UNSEARCHED: [&str; 2] = [".git", "node_modules"];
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
    name: PathBuf,
    pub real: PathBuf,
    /// How many more levels below it are searched. Below zero, only patterns that have begun are followed.
    levels: i8,
}

/// All paths are canonical but for their last component.
#[derive(Default)]
pub struct Found {
    pub hidden: BTreeSet<PathBuf>,
    pub frozen: BTreeSet<PathBuf>,
    /// Other calls' scratch folders.
    pub scratch: BTreeSet<PathBuf>,
    /// Folders that their owner cannot search now, and that a program could open again with `chmod`.
    pub closed: BTreeSet<PathBuf>,
    /// Second mounts of the supervisor's own folders.
    pub own: BTreeSet<PathBuf>,
    /// The folders that symlinks such as `.config` lead to.
    pub linked: Vec<Place>,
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
        }
    }

    fn entry(&self, name: &OsString) -> Self {
        Self {
            name: self.name.join(name),
            real: self.real.join(name),
            levels: self.levels - 1,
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

    /// Whether no call without files of the host can have anything withheld.
    pub fn is_needless(&self) -> bool {
        self.grants.is_empty() && self.protected.denied.is_empty()
    }

    pub fn forget_listings(&self) {
        *lock(&self.listings) = HashMap::new();
    }

    /// Searches `roots`. A protected symlink counts as frozen, and what it leads to is not looked at.
    pub(super) fn find(&self, roots: &[Place]) -> io::Result<Found> {
        let mut found = self.nothing_found();
        roots
            .iter()
            .try_for_each(|root| self.walk(root, &mut found, &mut |_| {}))?;
        Ok(found)
    }

    /// Like [`Self::find`], but what a protected symlink leads to is protected too.
    pub(super) fn find_through_links(&self, roots: &[Place]) -> io::Result<Found> {
        let mut found = self.nothing_found();
        let mut pending = roots.to_vec();
        let mut followed = BTreeSet::new();
        while let Some(root) = pending.pop() {
            let mut links = Vec::new();
            self.walk(&root, &mut found, &mut |link| links.push(link))?;
            for link in links {
                let Some(real) = target(&link.real) else {
                    continue;
                };
                if self.is_hidden(&link) {
                    found.hidden.insert(real.clone());
                }
                if self.is_frozen(&link) {
                    found.frozen.insert(real.clone());
                }
                let is_granted = roots.iter().any(|root| real.starts_with(&root.real));
                if is_granted && self.leads_on(&link) && followed.insert(link.real) {
                    let root = Place {
                        name: link.name,
                        real,
                        levels: -1,
                    };
                    found.linked.push(root.clone());
                    pending.push(root);
                }
            }
        }
        Ok(found)
    }

    fn nothing_found(&self) -> Found {
        let own = self.own_folders.iter().flat_map(|folder| folder.metadata());
        Found {
            own_inodes: own.map(|status| (status.dev(), status.ino())).collect(),
            ..Found::default()
        }
    }

    fn walk(
        &self,
        folder: &Place,
        found: &mut Found,
        on_link: &mut dyn FnMut(Place),
    ) -> io::Result<()> {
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
        for (name, kind) in &listing.entries {
            let mut entry = folder.entry(name);
            if self.own_folders.contains(&entry.real) {
                continue;
            } else if name.as_bytes().starts_with(SCRATCH_PREFIX.as_bytes()) {
                found.scratch.insert(entry.real);
                continue;
            }
            let is_hidden = self.is_hidden(&entry);
            let leads_on = self.leads_on(&entry);
            let redirects =
                kind.is_symlink() || (!kind.is_dir() && git::is_repository(&entry.real));
            if self.is_frozen(&entry) || (redirects && (is_hidden || leads_on)) {
                found.frozen.insert(entry.real.clone());
            }
            if kind.is_symlink() {
                on_link(entry);
            } else if is_hidden {
                found.hidden.insert(entry.real);
            } else if kind.is_dir() {
                if UNSEARCHED.iter().any(|unsearched| name == unsearched) {
                    entry.levels = entry.levels.min(-1);
                }
                if entry.levels >= 0 || (leads_on && entry.levels >= -PATTERN_LEVELS) {
                    self.walk(&entry, found, on_link)?;
                }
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
            let entry = folder.entry(&name);
            if kind.is_dir()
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
    }

    fn leads_on(&self, entry: &Place) -> bool {
        let Protected { hidden, frozen, .. } = &self.protected;
        entry
            .paths()
            .any(|path| hidden.leads_on(path) || frozen.leads_on(path))
    }
}

/// Where a symlink leads, even if nothing is there yet.
fn target(link: &Path) -> Option<PathBuf> {
    let target = resolve(&link.parent()?.join(fs::read_link(link).ok()?));
    target
        .components()
        .all(|part| part != Component::ParentDir)
        .then_some(target)
}
