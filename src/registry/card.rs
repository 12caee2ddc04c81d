//! What a skill says of itself to its callers.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use crate::exec::Definition;
use crate::manifest::Source;
use crate::manifest::skill_toml::Format;
use crate::policy::granted::Granted;
use crate::schema::Schema;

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
    pub level: Option<crate::result::Level>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub suggestion: Option<String>,
}

impl Card {
    /// With the schemas that the skill was loaded with, whatever its files hold now.
    pub fn of_loaded(skill: &Definition) -> Self {
        let [input_schema, output_schema] = [&skill.input, &skill.output]
            .map(|schema| schema.as_ref().map(|schema| schema.written.clone()));
        Self {
            input_schema,
            output_schema,
            ..Self::without_schemas(&skill.source, Some(&skill.granted))
        }
    }

    /// For a skill that has loaded before, and so has schemas that need no check.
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
