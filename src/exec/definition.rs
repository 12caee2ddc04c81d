//! A loaded skill as plain data: its manifest, its compiled schemas, and what the operator has granted it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use semver::Version;

use super::names::Names;
use crate::base::json::{self, Json, Refusal};
use crate::base::limits::Limit;
use crate::manifest::Source;
use crate::manifest::skill_toml::Manifest;
use crate::policy::Terms;
use crate::policy::granted::Granted;
use crate::schema::Schema;

pub struct Definition {
    pub source: Source,
    pub input: Option<Schema>,
    pub output: Option<Schema>,
    /// The payload of its static fallback with every placeholder empty. This meets the output schema.
    pub blank_fallback: Option<Json>,
    pub granted: Granted,
    pub published: Option<Published>,
    pub names: Names,
    /// The supervisor's own folders, which the skill never sees, even inside a folder that it is given.
    pub hidden_folders: Vec<PathBuf>,
    /// The digest of the skill's folder, if the registry reloads the skill whenever the folder changes.
    pub digest: Option<String>,
}

/// What the registry adds to a published skill.
#[derive(Clone, PartialEq)]
pub struct Published {
    pub lineage: String,
    pub digest: String,
    /// The file name of its manifest, as a folder may have several.
    pub manifest: String,
    pub terms: Terms,
}

impl Definition {
    pub fn manifest(&self) -> &Manifest {
        &self.source.manifest
    }

    /// The id in results and records.
    pub fn id(&self) -> &str {
        &self.names.id
    }

    pub fn version(&self) -> &Version {
        &self.manifest().version.0
    }

    /// A name that no other skill can take. Its claims, cached results and `$SKILL_STATE` are stored under it.
    pub fn identity(&self) -> &str {
        &self.names.identity
    }

    /// The key that its health is stored under.
    pub fn health_key(&self) -> &Path {
        &self.names.health_key
    }

    pub fn is_flow(&self) -> bool {
        self.source.plan.is_some()
    }

    /// Whether it is a skill in a flow's folder, which only that flow calls.
    pub fn is_own_skill(&self) -> bool {
        self.id() != self.manifest().id.as_str()
    }

    /// The permissions that its callers must hold.
    pub fn permissions(&self) -> BTreeSet<&String> {
        let added = self
            .published
            .iter()
            .flat_map(|published| &published.terms.permissions);
        self.manifest().permissions.iter().chain(added).collect()
    }

    /// Parses what the skill printed. A higher `output` limit allows more values in it.
    pub fn parse_output(&self, bytes: &[u8]) -> Result<Json, Refusal> {
        let max_values = self.granted.limits.amount(Limit::Output) as usize / 16;
        Json::read(bytes, json::MAX_VALUES.max(max_values))
    }
}
