//! What a result says of the call's workspace.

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

impl Change {
    #[allow(dead_code)]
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
