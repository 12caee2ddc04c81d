//! What the registry keeps of a skill that came from `sandbox add`. Such a skill is one release. Its scripts are parts of
//! that release, so they are granted, updated, rolled back and removed with it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Added {
    /// The skill's id. A script's id is this, a dot, and the script's name.
    #[serde(rename = "name")]
    pub name: String,
    #[serde(rename = "origin")]
    pub origin: Origin,
    /// The git commit, or the digest of the OCI artifact. A folder has none.
    #[serde(rename = "commit")]
    pub commit: Option<String>,
    /// The skill's folder within the source. It is empty for the top.
    #[serde(rename = "path")]
    pub path: String,
    /// The digest of the files that came from the source. The release's own digest covers [`Self::FOLDER`] too.
    #[serde(rename = "digest")]
    pub digest: String,
    /// The path of each script's manifest, by the script's name.
    #[serde(rename = "scripts")]
    pub scripts: BTreeMap<String, String>,
    /// The packages that the operator named.
    #[serde(rename = "with")]
    pub with: Vec<String>,
    /// The id of its environment of packages.
    #[serde(rename = "packages")]
    pub packages: Option<String>,
}

/// What the operator asked `add` for, and so where `update` looks.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Origin {
    /// A folder's canonical path, a git URL, or `oci://` and a repository.
    #[serde(rename = "source")]
    pub source: String,
    /// A branch, a tag, a commit or an OCI digest.
    #[serde(rename = "ref", default, skip_serializing_if = "Option::is_none")]
    pub reference: Option<String>,
    /// The only folder of the source that is searched.
    #[serde(rename = "under", default, skip_serializing_if = "String::is_empty")]
    pub under: String,
    /// What goes before each skill's own name, to make its id.
    #[serde(rename = "prefix", default, skip_serializing_if = "Option::is_none")]
    pub prefix: Option<String>,
}

impl Added {
    /// The folder, among the skill's stored files, for the manifests and the lock of packages that `add` writes.
    pub const FOLDER: &str = ".sandbox";

    /// The ids of its scripts.
    pub fn script_ids(&self) -> impl Iterator<Item = String> {
        let names = self.scripts.keys();
        names.map(|script| format!("{}.{script}", self.name))
    }
}
