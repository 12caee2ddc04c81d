//! Links to calls' outputs, and giving one to another call as a file.

use axum::body::Bytes;
use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde_json::{Value, json};

use super::kept::{Kept, Owner};
use crate::base::json::{self, Json, JsonRef};
use crate::base::text;
use crate::pipeline::Request;
use crate::registry::card::Card;
use crate::result::{Code, Failure};

/// A file under `--out` has a link of the second kind.
const SCHEMES: [&str; 2] = ["out://", "file://"];
/// A field with more values than this is left for the pipeline to refuse.
const MAX_NODES: usize = 20_000;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'.')
    .remove(b'-')
    .remove(b'_');

/// The link to `stdout`, `stderr` or `files/NAME` of a call.
pub fn to_output(execution_id: &str, output: &str) -> String {
    format!("out://{execution_id}/{}", escape(output))
}

pub fn escape(path: &str) -> String {
    utf8_percent_encode(path, ESCAPED).to_string()
}

pub fn is_link(text: &str) -> bool {
    SCHEMES.iter().any(|scheme| text.starts_with(scheme))
}

/// A quick test, so that an input with no link is not parsed here.
pub fn may_be_in(input: &[u8], card: &Card) -> bool {
    !card.files.is_empty() && memchr::memmem::find(input, br#""uri""#).is_some()
}

/// An input whose file fields name outputs of earlier calls, as `{"uri": LINK}`.
pub struct Linked {
    document: Json,
    fields: Vec<(String, Value)>,
    /// Whether the skill's schema knows files that are given as text.
    takes_text: bool,
    /// The size of all the outputs together.
    pub size: u64,
}

impl Linked {
    /// `None` if the input has no link, or is so wrong that the pipeline will refuse it. This blocks.
    pub fn find(
        input: &[u8],
        card: &Card,
        kept: &Kept,
        owner: &Owner,
    ) -> Result<Option<Self>, Failure> {
        let Ok(document) = Json::parse(input, json::MAX_VALUES) else {
            return Ok(None);
        };
        let is_small = |field: &JsonRef| field.descendants().len() <= MAX_NODES;
        let field = |key: &String| {
            let field = document.root().get(key).filter(is_small)?;
            Some((key.clone(), field.to_value()))
        };
        let mut fields = Vec::from_iter(card.files.iter().filter_map(field));
        let mut sizes = Vec::new();
        for (_, field) in &mut fields {
            each_link(field, &mut |uri, _| {
                sizes.push(kept.size(owner, uri)?);
                Ok(())
            })?;
        }
        let size = sizes.iter().sum::<u64>();
        if size > Request::MAX_INPUT as u64 {
            return Err(Code::INVALID_INPUT.because(format!(
                "the linked files have {size} bytes, and an input can have {}",
                Request::MAX_INPUT
            )));
        }
        let schema = json::to_string(&card.input_schema);
        Ok((!sizes.is_empty()).then(|| Self {
            takes_text: schema.contains(r#""text""#) || !schema.contains(r#""base64""#),
            document,
            fields,
            size,
        }))
    }

    /// The input with each link replaced by the file itself. This blocks.
    pub fn fill(mut self, kept: &Kept, owner: &Owner) -> Result<Bytes, Failure> {
        for (key, mut field) in self.fields {
            each_link(&mut field, &mut |uri, file| {
                let name = file
                    .get("name")
                    .cloned()
                    .unwrap_or_else(|| name_in(uri).into());
                *file = match String::from_utf8(kept.read(owner, uri)?) {
                    Ok(text) if self.takes_text => json!({"name": name, "text": text}),
                    Ok(text) => json!({"name": name, "base64": BASE64_STANDARD.encode(text)}),
                    Err(other) => {
                        json!({"name": name, "base64": BASE64_STANDARD.encode(other.as_bytes())})
                    }
                };
                Ok(())
            })?;
            self.document.set(&key, field);
        }
        Ok(self.document.as_text().to_owned().into())
    }
}

/// Visits each file with a `uri`, in a list of files or in a folder.
fn each_link(
    value: &mut Value,
    visit: &mut dyn FnMut(&str, &mut Value) -> Result<(), String>,
) -> Result<(), Failure> {
    if let Some(uri) = value.get("uri").and_then(Value::as_str).map(String::from) {
        return visit(&uri, value).map_err(|reason| {
            Code::INVALID_INPUT.because(format!("{:?} {reason}", text::shorten(&uri, 200)))
        });
    }
    match value {
        Value::Array(files) => files.iter_mut().try_for_each(|file| each_link(file, visit)),
        folder => folder
            .get_mut("files")
            .map_or(Ok(()), |files| each_link(files, visit)),
    }
}

fn name_in(uri: &str) -> String {
    let last = uri.rsplit('/').next().unwrap_or_default();
    percent_decode_str(last).decode_utf8_lossy().into()
}
