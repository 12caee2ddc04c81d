//! The parts of a manifest that search reads.

use serde::{Deserialize, Serialize};

use super::skill_toml::Manifest;
use crate::base::text::shorten;

/// What search reads besides a skill's id and description. It is stored with each release, so its size is bounded.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct SearchMetadata {
    #[serde(rename = "tags")]
    pub tags: Vec<String>,
    #[serde(rename = "examples")]
    pub examples: Vec<String>,
    #[serde(rename = "boundary")]
    pub boundary: Option<String>,
}

impl SearchMetadata {
    /// The manifest's description, shortened for storing.
    pub fn description(manifest: &Manifest) -> Option<String> {
        manifest
            .description
            .as_ref()
            .map(|text| shorten(text, 4096).into())
    }

    pub fn of(manifest: &Manifest) -> Self {
        let bounded = |all: &[String], max_items, max_bytes| {
            all.iter()
                .filter(|item| !item.trim().is_empty())
                .take(max_items)
                .map(|item| shorten(item, max_bytes).into())
                .collect()
        };
        Self {
            tags: bounded(&manifest.tags, 16, 64),
            examples: bounded(&manifest.examples, 16, 512),
            boundary: manifest
                .boundary
                .as_ref()
                .map(|boundary| shorten(boundary, 4096).into()),
        }
    }
}
