//! Presents a skill as a tool that a model can call, for MCP and for the catalog.

use serde_json::{Value, json};

use super::card::Card;
use crate::base::digest::sha256;
use crate::base::text;

/// The name of a tool's only argument, if the skill's input is not an object.
pub const WRAPPED: &str = "input";

/// The most bytes of one skill's schema, or of any other fact, that a model is shown in a list of many.
pub const MAX_BRIEF: usize = 16 << 10;
const MAX_NAME_LENGTH: usize = 64;
/// Comes before the hash in a shortened name. An id has no capital letter, so no other name contains this.
const HASH_MARKER: &str = "-X";
const HASH_DIGITS: usize = 24;

/// The tool name for a skill's id. Clients accept at most 64 characters of `A-Za-z0-9_-`, so each dot becomes `__`. If
/// the result is too long or cannot be turned back into the id, it is truncated and a hash is appended. The name
/// depends only on the id, so it never changes, and no two ids share one.
pub fn name(id: &str) -> String {
    let name = id.replace('.', "__");
    if name.len() <= MAX_NAME_LENGTH && name.replace("__", ".") == id {
        return name;
    }
    let start = &name[..name
        .len()
        .min(MAX_NAME_LENGTH - HASH_MARKER.len() - HASH_DIGITS)];
    format!("{start}{HASH_MARKER}{}", &sha256(id)[..HASH_DIGITS])
}

/// The id for a tool name, or `None` if the name ends in a hash.
pub fn plain_id(name: &str) -> Option<String> {
    (!name.contains(HASH_MARKER)).then(|| name.replace("__", "."))
}

/// Replaces each property schema that is `true` or `false` with the equivalent object. Some clients reject a boolean
/// there, and one tool that a client cannot parse makes it drop the whole list.
pub fn portable(mut schema: Value) -> Value {
    for property in schema
        .get_mut("properties")
        .and_then(Value::as_object_mut)
        .into_iter()
        .flat_map(|all| all.values_mut())
    {
        if let Value::Bool(allowed) = *property {
            *property = if allowed {
                json!({})
            } else {
                json!({"not": {}})
            };
        }
    }
    schema
}

/// `schema`, unless it is so large that it would crowd other skills out of a model's context.
pub fn brief(schema: Value) -> Value {
    if schema.to_string().len() <= MAX_BRIEF {
        return schema;
    }
    json!({"type": "object", "description": "Its schema is too large to show. A call with the wrong input says what is wrong."})
}

impl Card {
    pub fn tool_description(&self, id: &str, description: Option<&str>) -> String {
        let mut paragraphs = vec![description.unwrap_or(id).to_owned()];
        if let Some(boundary) = &self.boundary {
            paragraphs.push(format!("Boundary: {}", text::shorten(boundary, MAX_BRIEF)));
        }
        if !self.files.is_empty() {
            paragraphs.push(format!(
                r#"A file in {} is {{"name", "text"}} or {{"name", "base64"}}."#,
                self.files.join(" or ")
            ));
        }
        paragraphs.join("\n\n")
    }

    /// The tool's input schema. A tool's arguments are always an object, so any other input is wrapped in one.
    pub fn tool_schema(&self) -> Value {
        let mut schema = self
            .input_schema
            .clone()
            .filter(Value::is_object)
            .unwrap_or_else(|| json!({}));
        if !self.is_wrapped() {
            schema["type"] = "object".into();
            return portable(schema);
        }
        // With its own `$id`, the schema's references still resolve within it after it is nested.
        schema["$id"] = schema
            .get("$id")
            .cloned()
            .unwrap_or_else(|| "urn:sandbox:input".into());
        json!({"type": "object", "required": [WRAPPED], "properties": {WRAPPED: schema}})
    }

    /// Whether the tool takes the skill's input under [`WRAPPED`].
    pub fn is_wrapped(&self) -> bool {
        self.input_schema
            .as_ref()
            .and_then(|schema| schema.get("type"))
            .is_some_and(|kind| kind != "object")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn names_fit_and_never_collide(ids in prop::collection::btree_set(r"(a{60})?[a_]{1,2}(\.[a_]{1,2}){0,2}", 1..60)) {
            let names = std::collections::BTreeSet::from_iter(ids.iter().map(|id| name(id)));
            prop_assert_eq!(names.len(), ids.len());
            for id in ids {
                let name = name(&id);
                prop_assert!(name.len() <= MAX_NAME_LENGTH && !name.contains('.') && plain_id(&name).is_none_or(|back| back == id));
            }
        }
    }
}
