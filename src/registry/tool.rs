//! A skill as a model's tool, for MCP and for the catalogue.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::card::Card;

/// The one argument of a tool whose skill takes something other than an object.
pub const WRAPPED: &str = "input";

/// The most bytes of one skill's schema, or of any other fact, that a model is shown in a list of many.
pub const MAX_BRIEF: usize = 16 << 10;
const MAX_LENGTH: usize = 64;
/// No id has a capital, so a name with one is never a plain id's.
const MARK: &str = "-X";
const HASH_DIGITS: usize = 24;

/// Clients take only 64 of `A-Za-z0-9_-`. It follows from the id alone, so it never changes, and no two ids have
/// the same. Each dot becomes `__`. An id that cannot be read back from that is cut short and gets a hash.
pub fn name(id: &str) -> String {
    let name = id.replace('.', "__");
    if name.len() <= MAX_LENGTH && name.replace("__", ".") == id {
        return name;
    }
    let start = &name[..name.len().min(MAX_LENGTH - MARK.len() - HASH_DIGITS)];
    format!(
        "{start}{MARK}{}",
        &hex::encode(Sha256::digest(id))[..HASH_DIGITS]
    )
}

/// The id, unless the name has a hash in it.
pub fn plain_id(name: &str) -> Option<String> {
    (!name.contains(MARK)).then(|| name.replace("__", "."))
}

/// One tool that a client cannot read costs it the whole list. Some take no `true` for a property's schema.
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
        let files = format!(
            r#"A file in {} is {{"name", "text"}} or {{"name", "base64"}}."#,
            self.files.join(" or ")
        );
        let parts = [
            Some(description.unwrap_or(id).to_owned()),
            self.boundary.as_ref().map(|boundary| {
                format!(
                    "Boundary: {}",
                    crate::base::text::shorten(boundary, MAX_BRIEF)
                )
            }),
            (!self.files.is_empty()).then_some(files),
        ];
        Vec::from_iter(parts.into_iter().flatten()).join("\n\n")
    }

    /// A tool's arguments are always an object.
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
        // With an id of its own, its references still lead into itself.
        schema["$id"] = schema
            .get("$id")
            .cloned()
            .unwrap_or_else(|| "urn:sandbox:input".into());
        json!({"type": "object", "required": [WRAPPED], "properties": {WRAPPED: schema}})
    }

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
                prop_assert!(name.len() <= MAX_LENGTH && !name.contains('.') && plain_id(&name).is_none_or(|back| back == id));
            }
        }
    }
}
