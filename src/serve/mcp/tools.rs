//! Converting a skill to an MCP tool.

use std::sync::Arc;

use axum::body::Bytes;
use rmcp::model::{JsonObject, Tool, ToolAnnotations};
use serde_json::Value;

use super::message::Arguments;
use crate::admin::catalog::Listing;
use crate::registry::card::Card;
use crate::registry::tool::WRAPPED;

pub fn tool(listing: &Listing, card: &Card) -> Tool {
    // A client may run a read-only tool without asking its user, so the skill cannot just declare itself read-only.
    let hints = ToolAnnotations::new()
        .read_only(card.read_only)
        .destructive(!card.read_only)
        .open_world(card.open_world)
        .idempotent(card.idempotent);
    let listed = card.tool(&listing.skill_id, listing.description.as_deref());
    let mut description = listed.description;
    if !card.files.is_empty() {
        description += r#" One that an earlier call made is {"uri"}."#;
    }
    let mut tool =
        Tool::new(listed.name, description, object(listed.input_schema)).with_annotations(hints);
    tool.title = card.name.clone();
    tool.output_schema = listed.output_schema.map(|schema| Arc::new(object(schema)));
    tool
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
