//! Converting a skill to an MCP tool.

use std::sync::{Arc, LazyLock};

use axum::body::Bytes;
use regex::Regex;
use rmcp::model::{JsonObject, Tool, ToolAnnotations};
use serde_json::Value;

use super::message::Arguments;
use crate::admin::catalog::Listing;
use crate::registry::card::Card;
use crate::registry::tool::{self, WRAPPED, portable};

pub fn tool(listing: &Listing, card: &Card) -> Tool {
    // A client may run a read-only tool without asking its user, so the skill cannot just declare itself read-only.
    let hints = ToolAnnotations::new()
        .read_only(card.read_only)
        .destructive(!card.read_only)
        .open_world(card.open_world)
        .idempotent(card.idempotent);
    let mut description = card.tool_description(&listing.skill_id, listing.description.as_deref());
    if !card.files.is_empty() {
        description += r#" One that an earlier call made is {"uri"}."#;
    }
    let mut tool = Tool::new(
        tool::name(&listing.skill_id),
        description,
        object(card.tool_schema()),
    )
    .with_annotations(hints);
    tool.title = card.name.clone();
    tool.output_schema = card
        .output_schema
        .clone()
        .filter(|schema| schema["type"] == "object" && has_portable_patterns(schema))
        .map(|schema| Arc::new(object(portable(schema))));
    tool
}

/// Whether JavaScript can compile every pattern in `schema`. Clients compile a tool's output schema, and our patterns
/// allow syntax that theirs lack.
fn has_portable_patterns(schema: &Value) -> bool {
    static PORTABLE: LazyLock<Regex> = LazyLock::new(|| {
        let class = r"\[([^\[\]\\]|\\[-dDwWsSnrt^$\\.*+?()\[\]{}|/])+\]";
        let other = r"\\[dDwWsSbBnrt^$\\.*+?()\[\]{}|/]|\(\?[:=!]|\{\d+(,\d*)?\}|[^\\\[\]{}]";
        Regex::new(&format!("^({class}|{other})*$")).expect("it is constant")
    });
    let is_portable = |pattern: &str| {
        PORTABLE.is_match(pattern)
            && pattern
                .split("(?")
                .skip(1)
                .all(|rest| rest.starts_with([':', '=', '!']))
    };
    match schema {
        Value::Array(items) => items.iter().all(has_portable_patterns),
        Value::Object(keys) => keys.iter().all(|(key, value)| match (key.as_str(), value) {
            ("pattern", Value::String(pattern)) => is_portable(pattern),
            ("patternProperties", Value::Object(all)) => {
                all.keys().all(|pattern| is_portable(pattern)) && has_portable_patterns(value)
            }
            _ => has_portable_patterns(value),
        }),
        _ => true,
    }
}

/// The input of a skill that takes no object. Without that argument the input is all of them, which the pipeline refuses
/// with the reason.
pub fn unwrap_input(arguments: Arguments) -> Bytes {
    match arguments.split(WRAPPED) {
        Ok((Some(input), _)) => input,
        _ => arguments.0,
    }
}

/// Whether a payload that meets the tool's output schema still does with one more key.
pub fn allows_more_keys(card: &Card) -> bool {
    const HARMLESS: [&str; 9] = [
        "$schema",
        "$id",
        "$defs",
        "definitions",
        "title",
        "description",
        "type",
        "properties",
        "required",
    ];
    let keys = card.output_schema.as_ref().and_then(Value::as_object);
    keys.is_none_or(|keys| keys.keys().all(|key| HARMLESS.contains(&key.as_str())))
}

pub fn object(value: Value) -> JsonObject {
    match value {
        Value::Object(object) => object,
        _ => JsonObject::new(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_schema_is_given_to_clients_only_as_they_can_read_it() {
        let plain =
            |pattern| has_portable_patterns(&json!({"properties": {"a": {"pattern": pattern}}}));
        assert_eq!(
            [
                r"^[A-Z\-]{2,3}(?:\.\d+)?$",
                "(?i)a",
                r"a\z",
                "[[:alpha:]]",
                r"\-"
            ]
            .map(plain),
            [true, false, false, false, false]
        );
        assert_eq!(
            portable(json!({"properties": {"a": true, "b": false}}))["properties"],
            json!({"a": {}, "b": {"not": {}}})
        );
    }
}
