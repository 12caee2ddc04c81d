//! What a skill says of itself to its callers.

use std::collections::BTreeMap;

use sandbox_runner::{Access, Level};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Source;
use super::granted::Granted;
use super::manifest::{Format, Manifest};
use super::schema::Schema;
use crate::text::shorten;

/// All of it is the skill's own word, but for `read_only` and `open_world`.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Card {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// What it cannot do.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boundary: Option<String>,
    pub tags: Vec<String>,
    pub examples: Vec<String>,
    pub side_effects: Vec<String>,
    pub idempotent: bool,
    pub confirm: bool,
    /// Whether its grants let it change nothing, and it claims no side effect.
    pub read_only: bool,
    /// Whether they let it reach a network, a device or another skill.
    pub open_world: bool,
    /// The errors of its own that it declares, by their codes.
    pub errors: BTreeMap<String, OwnError>,
    /// The fields of its input that are files.
    pub files: Vec<String>,
    /// Whether its payload is a program's text.
    pub text_output: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input_schema: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_schema: Option<Value>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct OwnError {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub level: Option<crate::Level>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub suggestion: Option<String>,
}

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

impl Source {
    /// For a skill that has loaded before, and so has schemas that need no check.
    pub fn card(&self, granted: Option<&Granted>) -> Card {
        let manifest = &self.manifest;
        let [input_schema, output_schema] =
            [&manifest.input.schema, &manifest.output.schema].map(|written| {
                Some(
                    Schema::read(written.as_ref()?.get_ref(), &self.folder)
                        .ok()?
                        .1,
                )
            });
        Card {
            input_schema,
            output_schema,
            ..self.bare_card(granted)
        }
    }

    /// Without its grants, it is taken to have any.
    fn bare_card(&self, granted: Option<&Granted>) -> Card {
        let open_world = granted.is_none_or(|granted| {
            granted.has_proxy()
                || !(granted.clients.is_empty()
                    && granted.devices.is_empty()
                    && granted.skills.is_empty())
                || granted.least == Level::Weak
        });
        let writes = granted.is_none_or(|granted| {
            granted.state
                || granted
                    .paths
                    .iter()
                    .any(|path| path.access == Access::Write)
        });
        let manifest = &self.manifest;
        let exits = manifest.exit_codes.failures().map(|code| {
            (
                code.clone(),
                OwnError {
                    level: None,
                    suggestion: None,
                },
            )
        });
        let declared = manifest.errors.iter().map(|(code, known)| {
            (
                code.clone(),
                OwnError {
                    level: known.level.map(Into::into),
                    suggestion: known.suggestion.clone(),
                },
            )
        });
        Card {
            errors: exits.chain(declared).collect(),
            name: manifest.name.clone(),
            boundary: manifest.boundary.clone(),
            tags: manifest.tags.clone(),
            examples: manifest.examples.clone(),
            side_effects: manifest.side_effects.clone(),
            idempotent: manifest.idempotent,
            confirm: manifest.confirm,
            read_only: !open_world
                && !writes
                && manifest.side_effects.is_empty()
                && !manifest.confirm,
            open_world,
            files: manifest
                .input
                .files
                .iter()
                .map(|field| field.0.clone())
                .collect(),
            text_output: manifest.output.format == Format::Text,
            input_schema: None,
            output_schema: None,
        }
    }
}

impl super::Skill {
    /// With the schemas that it was loaded with, whatever its files hold now.
    pub(crate) fn card(&self) -> Card {
        let [input_schema, output_schema] = [&self.input, &self.output]
            .map(|schema| schema.as_ref().map(|schema| schema.written.clone()));
        Card {
            input_schema,
            output_schema,
            ..self.source.bare_card(Some(&self.granted))
        }
    }
}
