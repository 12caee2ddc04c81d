//! Loads and compiles a schema, and checks documents against it.

use std::io;
use std::path::Path;

use jsonschema::{Draft, PatternOptions, Validator};
use serde_json::Value;

use super::cost::Errors;
use super::graph::Graph;
use super::instance::{Indexed, Instance};
use super::problems::{self, Problem};
use super::{cost, defaults, pattern};
use crate::base::document::to_json;
use crate::base::json::{self, Json};
use crate::base::sync::block;
use crate::base::text;

/// The maximum number of JSON values in one schema.
const MAX_VALUES: usize = 50_000;
/// A check of more steps than this would hold up the other calls on its thread.
const QUICK_STEPS: u64 = 50_000;

pub struct Schema {
    validator: Validator<Indexed>,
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
        let options = jsonschema::options_for::<Indexed>()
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
        let filled = defaults::fill(&self.graph, document, QUICK_STEPS)
            .or_else(|_| block(|| defaults::fill(&self.graph, document, defaults::BUDGET)));
        filled.map_err(Problem::whole)
    }

    /// Validates `document`. An error lists at least one problem, and not always all of them.
    pub fn check(&self, document: &Json) -> Result<(), Vec<Problem>> {
        if let Ok(instance) = cost::admit(&self.graph, document, QUICK_STEPS) {
            return self.validate(document, instance);
        }
        block(|| match cost::admit(&self.graph, document, cost::BUDGET) {
            Ok(instance) => self.validate(document, instance),
            Err(reason) => Err(vec![Problem::whole(reason)]),
        })
    }

    fn validate(&self, document: &Json, instance: Instance) -> Result<(), Vec<Problem>> {
        if self.validator.is_valid(instance) {
            return Ok(());
        }
        let root = document.root();
        let mut problems = match cost::errors_that_fit(&self.graph, document) {
            Errors::All => {
                problems::explain(self.validator.iter_errors(instance), &self.graph, root)
            }
            Errors::First => {
                problems::explain(self.validator.validate(instance).err(), &self.graph, root)
            }
            Errors::None => Vec::new(),
        };
        if problems.is_empty() {
            problems.push(Problem::whole(
                "does not match the schema, and is too large to say where",
            ));
        }
        Err(problems)
    }
}
