//! Adds to a view what the distribution's programs keep in `/etc` and `/var/lib`.

mod cache;
mod dpkg;
mod etc;
mod survey;
#[cfg(test)]
mod tests;

use std::io;
use std::path::{Path, PathBuf};

use sandbox_runner::{Access, Node, Owner, View};

use crate::base::folders;
use crate::exec::files::paths::resolve;
use crate::exec::host::Host;
use crate::policy::granted::Granted;
use cache::Cache;
pub use cache::EtcCopy;
use etc::{Contents, ETC, Etc};
use survey::Survey;

#[derive(Clone)]
pub struct Packaged {
    /// The host's root folder.
    root: PathBuf,
    /// Where the cache is.
    shared_folder: PathBuf,
    /// What the program must not see, whatever the rule says.
    withheld: Vec<PathBuf>,
}

/// What [`Packaged::add_unchecked`] has relied on.
pub struct Unchecked {
    root: PathBuf,
    survey: Survey,
    copy: PathBuf,
    contents: Contents,
}

impl Unchecked {
    pub fn holds(&self) -> bool {
        self.survey.is_current(&self.root) && self.contents.are_in(&self.copy)
    }
}

impl Packaged {
    /// `None` if the policy does not show these files.
    pub fn new(granted: &Granted, host: &Host) -> Option<Self> {
        if !granted.packaged {
            return None;
        }
        let mut own = host.private_folders();
        own.extend(host.config().ok()?.secret_files().map(PathBuf::from));
        let denied = granted.protected.denied.iter().cloned();
        Some(Self {
            root: "/".into(),
            shared_folder: folders::SHARED.into(),
            withheld: own.iter().map(|path| resolve(path)).chain(denied).collect(),
        })
    }

    /// Adds the files as the host has them now. The view is good for as long as the result is kept. On a host without
    /// dpkg, or without room for the cache, it keeps only what the policy lists.
    pub fn add_to(&self, view: &mut View) -> Option<EtcCopy> {
        if !self.root.join(dpkg::STATUS).exists() {
            return None;
        }
        let added = match self.try_adding(view) {
            // The first try fails if a file changes between the survey and its copying.
            Err(error) if error.kind() != io::ErrorKind::TimedOut => self.try_adding(view),
            added => added,
        };
        added.unwrap_or_else(|error| {
            tracing::warn!(
                event = "packaged_files_lost",
                "programs do not get their files in /etc: {error}"
            );
            None
        })
    }

    /// Like [`Self::add_to`], but takes the cache at its word, so that a sandbox can be built while it is checked.
    /// `None` if the cache has nothing for this view.
    pub fn add_unchecked(&self, view: &mut View) -> Option<(EtcCopy, Unchecked)> {
        let cache = Cache::open(&self.shared_folder).ok()?;
        let mut survey = cache.last_survey()?;
        let etc = self.etc_of(view, &mut survey)?;
        let copy = cache.last_copy(&etc, &survey.id)?;
        etc.put_in(view, &copy.path);
        let unchecked = Unchecked {
            root: self.root.clone(),
            survey,
            copy: copy.path.clone(),
            contents: etc.contents,
        };
        Some((copy, unchecked))
    }

    /// Applies the rule to this host as a call would. Returns where the cache is, or why calls go without these files.
    pub fn check() -> io::Result<PathBuf> {
        let packaged = Self {
            root: "/".into(),
            shared_folder: folders::SHARED.into(),
            withheld: Vec::new(),
        };
        packaged.probe()
    }

    fn probe(&self) -> io::Result<PathBuf> {
        if !self.root.join(dpkg::STATUS).exists() {
            return Err(io::Error::other("this host has no dpkg"));
        }
        let mut view = View::default();
        view.insert(ETC, Node::ReadOnlyFolder);
        self.try_adding(&mut view)?;
        Ok(Cache::open(&self.shared_folder)?.0)
    }

    fn try_adding(&self, view: &mut View) -> io::Result<Option<EtcCopy>> {
        let cache = Cache::open(&self.shared_folder)?;
        let mut survey = cache.survey(&self.root)?;
        let Some(etc) = self.etc_of(view, &mut survey) else {
            return Ok(None);
        };
        let copy = cache.copy(&etc, &survey.id)?;
        etc.put_in(view, &copy.path);
        Ok(Some(copy))
    }

    /// Adds the survey's data folders to `view`, and takes its entries for the view's `/etc`.
    fn etc_of(&self, view: &mut View, survey: &mut Survey) -> Option<Etc<'_>> {
        for folder in &survey.data_folders {
            self.add_data_folder(view, &Path::new("/").join(folder));
        }
        let entries = std::mem::take(&mut survey.etc);
        Etc::new(view, &self.root, entries, &self.withheld)
    }

    fn add_data_folder(&self, view: &mut View, folder: &Path) {
        let overlaps = |path: &PathBuf| path.starts_with(folder) || folder.starts_with(path);
        let is_in_view = folder.ancestors().any(|path| view.get(path).is_some());
        if !is_in_view && !self.withheld.iter().any(overlaps) {
            let bind = Node::Bind {
                source: folder.into(),
                access: Access::Read,
                owner: Owner::System,
            };
            view.insert(folder, bind);
        }
    }
}
