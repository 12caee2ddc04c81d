//! Converting a skill to an MCP tool, and a call's result to a tool's result.

use std::fs;
use std::sync::{Arc, LazyLock};

use axum::body::Bytes;
use base64::prelude::{BASE64_STANDARD, Engine};
use regex::Regex;
use rmcp::model::{
    CallToolResult, ContentBlock, JsonObject, MetaObject, Resource, ResourceContents, Tool,
    ToolAnnotations,
};
use serde_json::{Value, json};
use url::Url;

use super::message::Arguments;
use crate::admin::catalog::Listing;
use crate::base::json;
use crate::registry::card::Card;
use crate::registry::tool::{self, WRAPPED, portable};
use crate::result::{CallResult, OutputFile};

/// The key in a tool result's `_meta` that holds the rest of the call's result, for programs.
const META_KEY: &str = "sandbox/result";
/// An image or sound that was saved under `--out` is also sent inline, up to this size.
const MAX_MEDIA_BYTES: u64 = 8 << 20;

pub fn tool(listing: &Listing, card: &Card) -> Tool {
    // A client may run a read-only tool without asking its user, so the skill cannot just declare itself read-only.
    let hints = ToolAnnotations::new()
        .read_only(card.read_only)
        .destructive(!card.read_only)
        .open_world(card.open_world)
        .idempotent(card.idempotent);
    let mut tool = Tool::new(
        tool::name(&listing.skill_id),
        card.tool_description(&listing.skill_id, listing.description.as_deref()),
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

/// A client checks structured content against the tool's output schema, so an error has none.
pub fn result(result: CallResult, card: Option<&Card>) -> CallToolResult {
    let text = match &result.payload {
        Some(payload) if card.is_some_and(|card| card.text_output) => {
            let text = payload.root().get("text");
            text.map(|text| text.text()).unwrap_or_default()
        }
        Some(payload) => payload.root().text(),
        None => error_text(&result),
    };
    let content = [ContentBlock::text(text)]
        .into_iter()
        .chain(result.files.iter().flat_map(file_blocks))
        .chain(warnings_block(&result))
        .collect();
    let mut answer = if result.error.is_some() {
        CallToolResult::error(content)
    } else {
        CallToolResult::success(content)
    };
    let is_structured = card.is_none_or(|card| !card.text_output || card.output_schema.is_some());
    if is_structured {
        answer.structured_content = result
            .payload
            .as_ref()
            .filter(|payload| payload.is_object())
            .map(|payload| payload.root().to_value());
    }
    let meta = CallResult {
        payload: None,
        error: None,
        fallback: None,
        files: Vec::new(),
        stderr: String::new(),
        ..result
    };
    answer.meta = Some(MetaObject(object(json!({META_KEY: meta}))));
    answer
}

/// What a model is told of a call that has no payload. Empty fields are left out.
fn error_text(result: &CallResult) -> String {
    let mut fields = object(json!({
        "status": result.status,
        "error": result.error,
        "fallback": result.fallback,
        "denied": result.denied,
        "stderr": result.stderr,
    }));
    fields.retain(|_, value| !value.is_null() && *value != "" && *value != json!([]));
    json::to_string(&fields)
}

/// A client does not show its model `_meta`, and a warning can say that a file is missing or a step was not undone.
fn warnings_block(result: &CallResult) -> Option<ContentBlock> {
    let text = || json::to_string(&json!({"warnings": result.warnings}));
    (!result.warnings.is_empty()).then(|| ContentBlock::text(text()))
}

/// An image or a sound is sent as such. A saved file gets a link, and any other file is embedded.
fn file_blocks(file: &OutputFile) -> Vec<ContentBlock> {
    let content = match (&file.base64, &file.path) {
        (Some(encoded), _) => BASE64_STANDARD.decode(encoded).ok(),
        (None, Some(path)) if file.size <= MAX_MEDIA_BYTES => fs::read(path).ok(),
        (None, _) => None,
    };
    let mut blocks = Vec::from_iter(content.as_deref().and_then(media));
    if let Some(url) = file
        .path
        .as_ref()
        .and_then(|path| Url::from_file_path(path).ok())
    {
        blocks.push(ContentBlock::resource_link(
            Resource::new(url, &file.name).with_size(file.size),
        ));
    } else if blocks.is_empty()
        && let Some(content) = content
    {
        let uri = format!(
            "out:///{}",
            percent_encoding::utf8_percent_encode(&file.name, URI_ESCAPED)
        );
        blocks.push(ContentBlock::resource(match String::from_utf8(content) {
            Ok(text) => ResourceContents::text(text, uri).with_mime_type("text/plain"),
            Err(binary) => ResourceContents::blob(BASE64_STANDARD.encode(binary.as_bytes()), uri)
                .with_mime_type("application/octet-stream"),
        }));
    }
    blocks
}

const URI_ESCAPED: &percent_encoding::AsciiSet = &percent_encoding::NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'.')
    .remove(b'-')
    .remove(b'_');

/// Recognizes the image and sound formats that models read, by their first bytes.
fn media(content: &[u8]) -> Option<ContentBlock> {
    let is_riff = |form: &[u8]| content.starts_with(b"RIFF") && content.get(8..12) == Some(form);
    let kind = match content {
        [0x89, b'P', b'N', b'G', ..] => "image/png",
        [0xff, 0xd8, 0xff, ..] => "image/jpeg",
        [b'G', b'I', b'F', b'8', ..] => "image/gif",
        [b'I', b'D', b'3', 2..=4, ..] => "audio/mpeg",
        _ if is_riff(b"WEBP") => "image/webp",
        _ if is_riff(b"WAVE") => "audio/wav",
        _ => return None,
    };
    let block = if kind.starts_with("image") {
        ContentBlock::image
    } else {
        ContentBlock::audio
    };
    Some(block(BASE64_STANDARD.encode(content), kind))
}

pub fn object(value: Value) -> JsonObject {
    match value {
        Value::Object(object) => object,
        _ => JsonObject::new(),
    }
}

#[cfg(test)]
mod tests {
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
