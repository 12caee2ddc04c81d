//! The change to one path, and how a list of them is reported.
//!
//! The types here are stored, so their fields and variants, and the order of those, must not change.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::git_index::git_folder;
use super::tree::{Stamp, parent_of};
use crate::base::text;
use crate::result::{Change, ChangedFile, Changes};

const MAX_SHOWN_PATH: usize = 1024;

/// In a list, steps are sorted by path, so a folder comes before what is in it.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Step {
    pub path: OsString,
    pub before: State,
    pub after: State,
    /// The user and the group of what was there when the call began.
    pub owner: Option<(u32, u32)>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub enum State {
    Absent,
    Folder {
        mode: u32,
    },
    File(Content),
    Link(OsString),
    /// Somebody else changed it during the call, so what the program saw is gone.
    Lost,
}

/// A file, whose bytes are in the change set.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Content {
    pub offset: u64,
    pub length: u64,
    pub mode: u32,
    pub modified: i64,
    /// The workspace's file that this was read from. While that has this stamp, it need not be read again.
    pub source: Option<Stamp>,
}

impl State {
    pub fn is_folder(&self) -> bool {
        matches!(self, Self::Folder { .. })
    }

    pub fn is_absent(&self) -> bool {
        *self == Self::Absent
    }
}

impl Step {
    fn reversed(self) -> Self {
        Self {
            before: self.after,
            after: self.before,
            ..self
        }
    }

    /// Whether what was there must be removed, as a rename cannot replace it.
    pub fn removes(&self) -> bool {
        !self.before.is_absent()
            && (self.after.is_absent() || self.before.is_folder() != self.after.is_folder())
    }

    pub fn change(&self) -> Change {
        match (&self.before, &self.after) {
            (State::Absent, _) => Change::Added,
            (_, State::Absent) => Change::Deleted,
            _ => Change::Modified,
        }
    }
}

/// The steps that take `steps` back. The git objects that those stored stay, as the user's later commits may need them,
/// unless the whole repository is new.
pub fn inverse(steps: &[Step]) -> Vec<Step> {
    let new_repositories = Vec::from_iter(
        steps
            .iter()
            .filter(|step| step.before.is_absent())
            .map(|step| Path::new(&step.path))
            .filter(|path| git_folder(path.as_os_str()) == Some(path)),
    );
    let is_stored_object = |step: &&Step| {
        git_folder(&step.path).is_some_and(|folder| {
            let mut within = Path::new(&step.path).iter().skip(folder.iter().count());
            step.before.is_absent()
                && !new_repositories.contains(&folder)
                && within.any(|name| name == "objects")
                && has_objects(step)
        })
    };
    let others = steps.iter().filter(|step| !is_stored_object(step));
    others.cloned().map(Step::reversed).collect()
}

/// Whether the step's file is a loose object or part of a pack, and not a list that would name objects which are gone.
fn has_objects(step: &Step) -> bool {
    let path = Path::new(&step.path);
    let is_loose = path
        .parent()
        .and_then(Path::file_name)
        .is_some_and(|folder| folder.len() == 2);
    let is_pack = path
        .file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(b"pack-"));
    !step.after.is_folder() && (is_loose || is_pack)
}

/// A path as a result or a message has it.
pub fn shown(path: impl AsRef<Path>) -> String {
    text::shorten(&path.as_ref().to_string_lossy(), MAX_SHOWN_PATH).into()
}

/// The changes that a person wants to hear of, each with its step. One inside `.git` stands for all, and has none.
pub fn notable(steps: &[Step]) -> BTreeMap<&Path, (Change, Option<&Step>)> {
    let parents: HashSet<_> = steps.iter().map(|step| parent_of(&step.path)).collect();
    let mut notable = BTreeMap::new();
    for step in steps {
        let path = Path::new(&step.path);
        match git_folder(&step.path) {
            Some(folder) if folder == path => _ = notable.insert(path, (step.change(), None)),
            Some(folder) => _ = notable.entry(folder).or_insert((Change::Modified, None)),
            None if step.change() != Change::Modified && parents.contains(&*step.path) => {}
            None => _ = notable.insert(path, (step.change(), Some(step))),
        }
    }
    notable
}

pub fn report(steps: &[Step], applied: bool) -> Changes {
    let notable = notable(steps);
    let files = notable
        .iter()
        .take(Changes::MAX_FILES)
        .map(|(path, (change, _))| ChangedFile {
            path: shown(path),
            change: *change,
        });
    Changes {
        applied,
        files: files.collect(),
        more: notable.len().saturating_sub(Changes::MAX_FILES),
    }
}
