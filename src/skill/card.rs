//! What a skill says of itself to its callers.

use sandbox_runner::{Access, Level};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::Source;
use super::granted::Granted;
use super::manifest::Format;
use super::schema::Schema;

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
    /// The fields of its input that are files.
    pub files: Vec<String>,
    /// Whether its payload is a program's text.
    pub text_output: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input_schema: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_schema: Option<Value>,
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
        Card {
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
