//! Presents a skill as a tool that a model can call, for MCP and for the catalog.

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::card::Card;
use crate::base::digest::sha256;
use crate::base::text;
pub use crate::schema::listed::MAX_BRIEF;
use crate::schema::listed::{Listed, Side, is_portable_name};

/// The name of a tool's only argument, if the skill's input is not an object.
pub const WRAPPED: &str = "input";

/// Clients put `mcp__sandbox__` or the like before a name, and models' APIs take 64 characters in all.
const MAX_NAME_LENGTH: usize = 64 - "mcp__sandbox__".len();
/// Comes before the hash in a shortened name. An id has no capital letter, so no other name contains this.
const HASH_MARKER: &str = "-X";
const HASH_DIGITS: usize = 24;

/// The tool name for a skill's id. Clients accept only the characters `A-Za-z0-9_-`, so each dot becomes `__`. If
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

/// Whether `name` ends in the hash of `id`. What comes before the hash does not count, so a name that was listed with
/// more of it still holds.
pub fn has_hash_of(name: &str, id: &str) -> bool {
    let hash = name.rsplit_once(HASH_MARKER).map(|(_, hash)| hash);
    hash == Some(&sha256(id)[..HASH_DIGITS])
}

/// Whether `name`, if it is a tool's, is not also the id of that tool's skill.
pub fn differs_from_id(name: &str) -> bool {
    name.contains("__") || name.contains(HASH_MARKER)
}

/// The value in `arguments`, if [`WRAPPED`] is their only key.
pub fn only_argument(arguments: &[u8]) -> Option<&[u8]> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Wrapped<'a> {
        #[serde(borrow)]
        input: &'a RawValue,
    }
    // Serde would also take an array for the struct.
    if !arguments.trim_ascii_start().starts_with(b"{") {
        return None;
    }
    let wrapped = serde_json::from_slice::<Wrapped>(arguments).ok()?;
    Some(wrapped.input.get().as_bytes())
}

/// `schema`, unless it is so large that it would crowd other skills out of a model's context.
pub fn brief(schema: Value) -> Value {
    if schema.to_string().len() <= MAX_BRIEF {
        return schema;
    }
    json!({"type": "object", "description": "Its schema is too large to show. A call with the wrong input says what is wrong."})
}

/// The schema of a field that takes files. The skill's `own` may describe them in another form, such as their paths.
fn file_field(own: &Value) -> Value {
    let one = json!({"type": "object"});
    let several = json!({"type": "array", "items": one});
    let mut field = match own["type"].as_str() {
        Some("array") => several,
        Some(_) => one,
        None => json!({"anyOf": [one, several]}),
    };
    if let Some(description) = own.get("description") {
        field["description"] = description.clone();
    }
    field
}

/// A skill as a tool, in a form that every client takes.
pub struct Tool {
    pub name: String,
    pub description: String,
    pub input_schema: Value,
    /// Only an object can be a tool's structured result.
    pub output_schema: Option<Value>,
}

impl Card {
    pub fn tool(&self, id: &str, description: Option<&str>) -> Tool {
        let input = self.listed_input();
        let mut paragraphs = vec![description.unwrap_or(id).to_owned()];
        if let Some(boundary) = &self.boundary {
            paragraphs.push(format!("Boundary: {}", text::shorten(boundary, MAX_BRIEF)));
        }
        if !input.other_rules.is_empty() {
            let rules = Value::from(input.other_rules).to_string();
            let rules = text::shorten(&rules, MAX_BRIEF / 4);
            paragraphs.push(format!("The arguments must also meet: {rules}"));
        }
        if input.is_cut {
            paragraphs.push("Its schema is too large to show whole. A call with the wrong input says what is wrong.".into());
        }
        if !self.files.is_empty() {
            paragraphs.push(format!(
                r#"A file in {} is {{"name", "text"}} or {{"name", "base64"}}."#,
                self.files.join(" or ")
            ));
        }
        let output = self.output_schema.as_ref();
        Tool {
            name: name(id),
            description: paragraphs.join("\n\n"),
            input_schema: input.schema,
            output_schema: output
                .filter(|schema| schema["type"] == "object")
                .map(|schema| Listed::of_object(schema, Side::Output).schema),
        }
    }

    /// A tool's arguments are always an object, so any other input is wrapped in one.
    pub fn listed_input(&self) -> Listed {
        let mut listed = match &self.input_schema {
            Some(schema) if self.is_wrapped() => return Listed::of_argument(schema, WRAPPED),
            Some(schema) => Listed::of_object(schema, Side::Input),
            None => Listed::of_object(&json!({}), Side::Input),
        };
        for name in self.files.iter().filter(|name| is_portable_name(name)) {
            let field = &mut listed.schema["properties"][name];
            *field = file_field(field);
        }
        listed
    }

    /// Whether the input's schema has `object` among its types.
    pub fn takes_object(&self) -> bool {
        let types = self.input_schema.as_ref().map(|schema| &schema["type"]);
        match types {
            Some(Value::Array(types)) => types.contains(&"object".into()),
            Some(Value::String(only)) => only == "object",
            _ => true,
        }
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
        fn names_fit_and_never_collide(ids in prop::collection::btree_set(r"(a{46})?[a_]{1,2}(\.[a_]{1,2}){0,2}", 1..60)) {
            let names = std::collections::BTreeSet::from_iter(ids.iter().map(|id| name(id)));
            prop_assert_eq!(names.len(), ids.len());
            for id in ids {
                let name = name(&id);
                prop_assert!(name.len() <= 50 && !name.contains('.') && plain_id(&name).map_or(has_hash_of(&name, &id), |back| back == id));
            }
        }
    }
}
