//! A schema as MCP clients and models' APIs are shown it.
//!
//! Each of those takes a different part of JSON Schema, and refuses every tool if one has anything else. So a skill's
//! schema is never passed on. It is rebuilt from the keywords that all of them take, into one that accepts at least what
//! the original does. The original still checks each call.

mod keywords;
mod rebuild;
#[cfg(test)]
mod tests;
mod top;

use serde_json::{Map, Value, json};

pub use rebuild::Side;
use rebuild::{Rebuilt, rebuild};
pub use top::is_portable_name;

/// The most bytes of one skill's schema, or of any other fact, that a model is shown in a list of many.
pub const MAX_BRIEF: usize = 16 << 10;
/// A schema that is too large is tried again with fewer levels.
const DEPTHS: [usize; 3] = [16, 3, 1];
const DIALECT: &str = "https://json-schema.org/draft/2020-12/schema";

pub struct Listed {
    /// Its type is `object`, and it has `properties`.
    pub schema: Value,
    /// The rules at the top of the original that `schema` lacks, for a model to read.
    pub other_rules: Map<String, Value>,
    /// The properties that `schema` lacks, as clients refuse their names. They are among `other_rules`.
    pub refused_names: Vec<String>,
    /// Whether some levels were left out for their size.
    pub is_cut: bool,
}

impl Listed {
    /// For the objects that `written` accepts.
    pub fn of_object(written: &Value, side: Side) -> Self {
        Self::fit(written, side, |mut rebuilt| {
            let top = top::as_object(&mut rebuilt, written, side);
            let mut listed = Self {
                other_rules: top.other_rules,
                refused_names: top.refused_names,
                ..Self::new(top.schema)
            };
            if written["$schema"] == DIALECT {
                listed.schema["$schema"] = DIALECT.into();
            }
            listed.with_definitions(rebuilt.definitions)
        })
    }

    /// For an object whose one property, `name`, is what `written` accepts.
    pub fn of_argument(written: &Value, name: &str) -> Self {
        Self::fit(written, Side::Input, |rebuilt| {
            let argument = rebuilt.root.described();
            Self::new(json!({"type": "object", "required": [name], "properties": {name: argument}}))
                .with_definitions(rebuilt.definitions)
        })
    }

    fn new(schema: Value) -> Self {
        Self {
            schema,
            other_rules: Map::new(),
            refused_names: Vec::new(),
            is_cut: false,
        }
    }

    fn with_definitions(mut self, definitions: Map<String, Value>) -> Self {
        if !definitions.is_empty() {
            self.schema["$defs"] = definitions.into();
        }
        self
    }

    /// The deepest form that is small enough. The last resort takes any object.
    fn fit(written: &Value, side: Side, finish: impl Fn(Rebuilt) -> Self) -> Self {
        for depth in DEPTHS {
            let Some(rebuilt) = rebuild(written, side, depth) else {
                continue;
            };
            let is_cut = rebuilt.is_cut || depth < DEPTHS[0];
            let listed = finish(rebuilt);
            if listed.schema.to_string().len() <= MAX_BRIEF {
                return Self { is_cut, ..listed };
            }
        }
        Self {
            is_cut: true,
            ..Self::new(json!({"type": "object", "properties": {}}))
        }
    }
}
