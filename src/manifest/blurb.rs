//! The words of a manifest that a search reads.

use serde::{Deserialize, Serialize};

use super::skill_toml::Manifest;
use crate::base::text::shorten;

/// What a search reads beside its id and description. It is stored with a release, and so is short.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Blurb {
    pub tags: Vec<String>,
    pub examples: Vec<String>,
    pub boundary: Option<String>,
}

impl Blurb {
    pub fn description(manifest: &Manifest) -> Option<String> {
        manifest
            .description
            .as_ref()
            .map(|words| shorten(words, 4096).into())
    }

    pub fn of(manifest: &Manifest) -> Self {
        let first = |all: &[String], count, bytes| {
            all.iter()
                .filter(|one| !one.trim().is_empty())
                .take(count)
                .map(|one| shorten(one, bytes).into())
                .collect()
        };
        Self {
            tags: first(&manifest.tags, 16, 64),
            examples: first(&manifest.examples, 16, 512),
            boundary: manifest
                .boundary
                .as_ref()
                .map(|boundary| shorten(boundary, 4096).into()),
        }
    }
}
