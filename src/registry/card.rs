//! The description of a skill that its callers see.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use crate::exec::Definition;
use crate::manifest::Source;
use crate::manifest::skill_toml::Format;
use crate::policy::granted::Granted;
use crate::schema::Schema;

/// A skill's description. `read_only` and `open_world` depend on its grants; the rest is what its manifest claims.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Card {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// What the skill cannot do.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boundary: Option<String>,
    pub tags: Vec<String>,
    pub examples: Vec<String>,
    pub side_effects: Vec<String>,
    pub idempotent: bool,
    pub confirm: bool,
    /// Whether the skill's grants let it change nothing, and it declares no side effect and needs no confirmation.
    pub read_only: bool,
    /// Whether the skill's grants let it reach a network, a device or another skill.
    pub open_world: bool,
    /// The errors that the skill declares, by code.
    pub errors: BTreeMap<String, OwnError>,
    /// The input fields that take files.
    pub files: Vec<String>,
    /// Whether the payload wraps the program's plain text output.
    pub text_output: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input_schema: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_schema: Option<Value>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct OwnError {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub level: Option<crate::result::Level>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub suggestion: Option<String>,
}

impl Card {
    /// Uses the schemas that the skill was loaded with, even if its files have changed since.
    pub fn of_loaded(skill: &Definition) -> Self {
        let [input_schema, output_schema] = [&skill.input, &skill.output]
            .map(|schema| schema.as_ref().map(|schema| schema.written.clone()));
        Self {
            input_schema,
            output_schema,
            ..Self::without_schemas(&skill.source, Some(&skill.granted))
        }
    }

    /// Reads the schemas without checking them, so the skill must have loaded successfully before.
    pub fn of_source(source: &Source, granted: Option<&Granted>) -> Self {
        let manifest = &source.manifest;
        let [input_schema, output_schema] =
            [&manifest.input.schema, &manifest.output.schema].map(|written| {
                Some(
                    Schema::read(written.as_ref()?.get_ref(), |name| source.folder.read(name))
                        .ok()?
                        .1,
                )
            });
        Self {
            input_schema,
            output_schema,
            ..Self::without_schemas(source, granted)
        }
    }

    /// Without `granted`, the skill is taken to have every grant.
    fn without_schemas(source: &Source, granted: Option<&Granted>) -> Self {
        let reach = granted.map(Granted::reach);
        let open_world = reach.as_ref().is_none_or(|reach| reach.is_open_world);
        let writes = reach.is_none_or(|reach| reach.can_write);
        let manifest = &source.manifest;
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
        Self {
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
