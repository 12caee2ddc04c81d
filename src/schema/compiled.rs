//! Loads and compiles a schema, and checks documents against it.

use std::io;
use std::path::Path;

use jsonschema::{Draft, PatternOptions, Validator};
use serde_json::Value;

use super::graph::Graph;
use super::problems::{self, Problem};
use super::{cost, defaults, pattern};
use crate::base::document::to_json;
use crate::base::json::{self, Json};
use crate::base::text;

/// The maximum number of JSON values in one schema.
const MAX_VALUES: usize = 50_000;

pub struct Schema {
    validator: Validator,
    pub(super) graph: Graph,
    pub written: Value,
}

/// How a manifest gives a schema: as the name of a file in its folder, or as a table.
#[derive(Debug, serde::Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Written(pub Value);

impl TryFrom<toml::Value> for Written {
    type Error = String;

    fn try_from(written: toml::Value) -> Result<Self, String> {
        to_json(&written)
            .map(Self)
            .map_err(|reason| format!("the schema {reason}"))
    }
}

impl Schema {
    /// `read_file` reads a file in the skill's folder.
    pub fn load(
        written: &Written,
        read_file: impl FnOnce(&Path) -> io::Result<Vec<u8>>,
    ) -> Result<Self, String> {
        let (name, schema) = Self::read(written, read_file)?;
        Self::new(schema).map_err(|reason| format!("{name} {reason}"))
    }

    /// The schema's name for error messages, and its JSON, which is not yet known to be a valid schema.
    pub fn read(
        Written(written): &Written,
        read_file: impl FnOnce(&Path) -> io::Result<Vec<u8>>,
    ) -> Result<(String, Value), String> {
        let (name, bytes) = match written {
            Value::String(name) => {
                let bytes = read_file(Path::new(name));
                let name = format!("the schema {:?}", text::shorten(name, 200));
                let bytes = bytes.map_err(|error| format!("cannot read {name}: {error}"))?;
                (name, bytes)
            }
            Value::Object(_) => ("the schema".into(), json::to_string(written).into()),
            _ => return Err("schema must be a file's name or a table".into()),
        };
        let schema =
            Json::parse(&bytes, MAX_VALUES).map_err(|reason| format!("{name} {reason}"))?;
        Ok((name, schema.into_value()))
    }

    /// An error completes a sentence that begins with the schema's name.
    pub fn new(written: Value) -> Result<Self, String> {
        let schema = &written;
        let draft = Draft::Draft202012.detect(schema);
        if draft == Draft::Unknown {
            return Err(
                "has an unknown $schema; use \"https://json-schema.org/draft/2020-12/schema\" \
                or \"http://json-schema.org/draft-07/schema#\""
                    .into(),
            );
        }
        let graph = Graph::new(schema, draft)?;
        let patterns = PatternOptions::fancy_regex().backtrack_limit(pattern::BACKTRACK_LIMIT);
        let options = jsonschema::options()
            .with_draft(draft)
            .offline()
            .should_validate_formats(true);
        let validator = options
            .with_pattern_options(patterns)
            .build(schema)
            .map_err(|error| {
                let place = error.instance_path();
                let reason = error.to_string();
                format!(
                    "is not valid at \"#{place}\": {}",
                    text::shorten(&reason, 300)
                )
            })?;
        Ok(Self {
            validator,
            graph,
            written,
        })
    }

    /// Adds the default of each field that is missing.
    pub fn fill_defaults(&self, document: &mut Json) -> Result<(), Problem> {
        defaults::fill(&self.graph, document.value_mut()).map_err(Problem::whole)
    }

    /// Validates `document`. An error lists at least one problem, and not always all of them.
    pub fn check(&self, document: &Value) -> Result<(), Vec<Problem>> {
        cost::admit(&self.graph, document).map_err(|reason| vec![Problem::whole(reason)])?;
        if self.validator.is_valid(document) {
            return Ok(());
        }
        let mut problems = if cost::errors_fit(&self.graph, document) {
            problems::explain(self.validator.iter_errors(document), &self.graph, document)
        } else if self
            .graph
            .nodes
            .iter()
            .any(|node| !node.alternatives.is_empty())
        {
            // One error under `anyOf` holds every error of every branch.
            Vec::new()
        } else {
            problems::explain(
                self.validator.validate(document).err(),
                &self.graph,
                document,
            )
        };
        if problems.is_empty() {
            problems.push(Problem::whole(
                "does not match the schema, and is too large to say where",
            ));
        }
        Err(problems)
    }
}
