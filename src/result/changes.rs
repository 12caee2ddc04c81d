//! What a result says of the call's workspace.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What a call changed in its workspace.
// Stored, so its JSON names must not change.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Changes {
    /// Whether the changes have reached the workspace. After a failure or a dry run they are only kept aside.
    pub applied: bool,
    /// The first thousand changes, by path. A folder is listed only if nothing in it is, and all of `.git` as one.
    pub files: Vec<ChangedFile>,
    /// How many more changes there are.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub more: usize,
}

/// One changed path.
// Stored, so its JSON names must not change.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct ChangedFile {
    /// The path within the workspace. The skill chose it, so escape it before showing it.
    pub path: String,
    /// What happened to it.
    pub change: Change,
}

/// What happened to a path.
// Stored, so its JSON names must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Change {
    /// It was not there before.
    Added,
    /// It has another content, mode or type.
    Modified,
    /// It is gone.
    Deleted,
}

impl Changes {
    /// The most paths that are listed.
    pub(crate) const MAX_FILES: usize = 1000;

    /// The changes of two steps of a flow together. Those that were applied count before those that were not.
    pub(crate) fn followed_by(self, later: Self) -> Self {
        if self.applied != later.applied {
            return if self.applied { self } else { later };
        }
        let mut files: BTreeMap<_, _> = self
            .files
            .into_iter()
            .map(|file| (file.path, file.change))
            .collect();
        for ChangedFile { path, change } in later.files {
            let change = match (files.remove(&path), change) {
                (Some(Change::Added), Change::Deleted) => continue,
                (Some(Change::Added), _) => Change::Added,
                (Some(Change::Deleted), Change::Added) => Change::Modified,
                _ => change,
            };
            files.insert(path, change);
        }
        let more = self.more + later.more + files.len().saturating_sub(Self::MAX_FILES);
        let files = files
            .into_iter()
            .take(Self::MAX_FILES)
            .map(|(path, change)| ChangedFile { path, change });
        Self {
            applied: self.applied,
            files: files.collect(),
            more,
        }
    }
}

impl Change {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Added => "added",
            Self::Modified => "modified",
            Self::Deleted => "deleted",
        }
    }
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}
