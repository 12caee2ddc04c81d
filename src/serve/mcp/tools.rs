//! A skill as a tool, and a result as a tool's.

use std::fs;
use std::sync::{Arc, LazyLock};

use base64::prelude::{BASE64_STANDARD, Engine};
use regex::Regex;
use rmcp::model::{
    CallToolResult, ContentBlock, JsonObject, MetaObject, Resource, ResourceContents, Tool,
    ToolAnnotations,
};
use serde_json::{Value, json};
use url::Url;

use crate::admin::catalogue::Listing;
use crate::base::json;
use crate::registry::card::Card;
use crate::registry::tool::{self, WRAPPED, portable};
use crate::result::{CallResult, OutputFile};

/// What the result has for programs.
const META: &str = "sandbox/result";
/// An image that was saved comes back too, up to this size.
const MAX_IMAGE: u64 = 8 << 20;

pub fn tool(listing: &Listing, card: &Card) -> Tool {
    // A client may skip its own question for a tool that only reads, so that is not the skill's to say.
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
        .filter(|schema| schema["type"] == "object" && has_plain_patterns(schema))
        .map(|schema| Arc::new(object(portable(schema))));
    tool
}

/// Clients compile an output schema, and JavaScript's patterns lack some of what ours allow.
fn has_plain_patterns(schema: &Value) -> bool {
    static PLAIN: LazyLock<Regex> = LazyLock::new(|| {
        let class = r"\[([^\[\]\\]|\\[-dDwWsSnrt^$\\.*+?()\[\]{}|/])+\]";
        let other = r"\\[dDwWsSbBnrt^$\\.*+?()\[\]{}|/]|\(\?[:=!]|\{\d+(,\d*)?\}|[^\\\[\]{}]";
        Regex::new(&format!("^({class}|{other})*$")).expect("it is constant")
    });
    let is_plain = |pattern: &str| {
        PLAIN.is_match(pattern)
            && pattern
                .split("(?")
                .skip(1)
                .all(|rest| rest.starts_with([':', '=', '!']))
    };
    match schema {
        Value::Array(items) => items.iter().all(has_plain_patterns),
        Value::Object(keys) => keys.iter().all(|(key, value)| match (key.as_str(), value) {
            ("pattern", Value::String(pattern)) => is_plain(pattern),
            ("patternProperties", Value::Object(all)) => {
                all.keys().all(|pattern| is_plain(pattern)) && has_plain_patterns(value)
            }
            _ => has_plain_patterns(value),
        }),
        _ => true,
    }
}

/// The skill's input, as JSON.
pub fn input(card: Option<&Card>, arguments: &JsonObject) -> String {
    match arguments
        .get(WRAPPED)
        .filter(|_| card.is_some_and(Card::is_wrapped))
    {
        Some(inner) => json::to_string(inner),
        None => json::to_string(arguments),
    }
}

/// A client checks structured content against the tool's output schema, so an error has none.
pub fn result(result: CallResult, card: Option<&Card>) -> CallToolResult {
    let text = match &result.payload {
        Some(payload) if card.is_some_and(|card| card.text_output) => {
            payload["text"].as_str().unwrap_or_default().into()
        }
        Some(payload) => payload.part().text(),
        None => {
            let mut told = json!({"status": result.status, "error": result.error, "fallback": result.fallback, "denied": result.denied, "stderr": result.stderr});
            told.as_object_mut().into_iter().for_each(|told| {
                told.retain(|_, value| !value.is_null() && *value != "" && *value != json!([]))
            });
            told.to_string()
        }
    };
    let content = [ContentBlock::text(text)]
        .into_iter()
        .chain(result.files.iter().flat_map(file))
        .collect();
    let mut answer = if result.error.is_some() {
        CallToolResult::error(content)
    } else {
        CallToolResult::success(content)
    };
    let structured = result
        .payload
        .as_deref()
        .filter(|payload| payload.is_object());
    answer.structured_content = structured
        .filter(|_| card.is_none_or(|card| !card.text_output || card.output_schema.is_some()))
        .cloned();
    let facts = CallResult {
        payload: None,
        error: None,
        fallback: None,
        files: Vec::new(),
        stderr: String::new(),
        ..result
    };
    answer.meta = Some(MetaObject(object(json!({META: facts}))));
    answer
}

fn file(file: &OutputFile) -> Vec<ContentBlock> {
    let saved = || fs::read(file.path.as_ref().filter(|_| file.size <= MAX_IMAGE)?).ok();
    let content = file
        .base64
        .as_ref()
        .map_or_else(saved, |content| BASE64_STANDARD.decode(content).ok());
    let mut blocks = Vec::from_iter(content.as_deref().and_then(media));
    if let Some(url) = file
        .path
        .as_ref()
        .and_then(|path| Url::from_file_path(path).ok())
    {
        blocks.push(ContentBlock::resource_link(
            Resource::new(url, &file.name).with_size(file.size),
        ));
    } else if let Some(content) = content.filter(|_| blocks.is_empty()) {
        let uri = format!(
            "out:///{}",
            percent_encoding::utf8_percent_encode(&file.name, URI)
        );
        blocks.push(ContentBlock::resource(match String::from_utf8(content) {
            Ok(text) => ResourceContents::text(text, uri).with_mime_type("text/plain"),
            Err(binary) => ResourceContents::blob(BASE64_STANDARD.encode(binary.as_bytes()), uri)
                .with_mime_type("application/octet-stream"),
        }));
    }
    blocks
}

const URI: &percent_encoding::AsciiSet = &percent_encoding::NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'.')
    .remove(b'-')
    .remove(b'_');

/// The images and sounds that models read, known by their first bytes.
fn media(content: &[u8]) -> Option<ContentBlock> {
    let kind = match content {
        [0x89, b'P', b'N', b'G', ..] => "image/png",
        [0xff, 0xd8, 0xff, ..] => "image/jpeg",
        [b'G', b'I', b'F', b'8', ..] => "image/gif",
        [
            b'R',
            b'I',
            b'F',
            b'F',
            _,
            _,
            _,
            _,
            b'W',
            b'E',
            b'B',
            b'P',
            ..,
        ] => "image/webp",
        [
            b'R',
            b'I',
            b'F',
            b'F',
            _,
            _,
            _,
            _,
            b'W',
            b'A',
            b'V',
            b'E',
            ..,
        ] => "audio/wav",
        [b'I', b'D', b'3', 2..=4, ..] => "audio/mpeg",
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
            |pattern| has_plain_patterns(&json!({"properties": {"a": {"pattern": pattern}}}));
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
