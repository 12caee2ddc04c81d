//! Reads JSON that may be hostile. `serde_json` checks the syntax, and this file checks the bounds and the keys.

use serde_json::value::RawValue;

use super::flaw::Flaw;
use super::index::{Index, NodeId};
use super::tokens::{begins_node, tokens};
use crate::base::text;

pub const MAX_DEPTH: usize = 100;
/// Bounds the work on a document, and the tree that a user of the library gets for it.
pub const MAX_VALUES: usize = 1_000_000;
/// Schemas compare numbers exactly, which for `1e999999999` would take the machine's memory.
const MAX_DIGITS: usize = 1000;
const MAX_EXPONENT: u16 = 999;
/// `serde_json` takes an object that begins with this key for something else.
const RESERVED_KEY: &str = r#""$serde_json::private::RawValue""#;

/// Why a text was refused.
#[derive(Debug)]
pub struct Refusal {
    pub flaw: Flaw,
    /// Completes a sentence that begins with the document's name.
    pub reason: String,
}

fn refusal(flaw: Flaw, reason: impl Into<String>) -> Refusal {
    let reason = reason.into();
    Refusal { flaw, reason }
}

pub fn parse(bytes: &[u8], max_values: usize) -> Result<Index, Refusal> {
    if u32::try_from(bytes.len()).is_err() {
        return Err(refusal(Flaw::TooLarge, "is larger than 4GiB"));
    }
    let text = text::decode(bytes).map_err(|reason| refusal(Flaw::of_encoding(bytes), reason))?;
    serde_json::from_str::<&RawValue>(&text).map_err(|error| syntax_error(&text, &error))?;
    let (index, repeated) = Index::new(compact(&text, max_values)?);
    match repeated {
        None => Ok(index),
        Some(key) => Err(refusal(Flaw::Key, repeated_key(&text, &index, key))),
    }
}

/// Quotes the text at the error, so that the user recognizes a comment or a code fence.
fn syntax_error(text: &str, error: &serde_json::Error) -> Refusal {
    let earlier_lines = text
        .split_inclusive('\n')
        .take(error.line().saturating_sub(1));
    let line_start: usize = earlier_lines.map(str::len).sum();
    let offset = text.floor_char_boundary(line_start + error.column().saturating_sub(1));
    let reason = match text[offset..].lines().next().unwrap_or_default() {
        rest if error.is_eof() || rest.is_empty() => format!("is not JSON: {error}"),
        rest => format!("is not JSON: {error}, at {:?}", text::shorten(rest, 20)),
    };
    refusal(Flaw::of_syntax(text, offset), reason)
}

/// Valid JSON in the form that an [`Index`] holds, if it is within the bounds.
fn compact(text: &str, max_values: usize) -> Result<String, Refusal> {
    let mut compact = String::with_capacity(text.len());
    let mut values = 0;
    let mut depth = 0;
    let mut tokens = tokens(text).peekable();
    while let Some(place) = tokens.next() {
        let token = &text[place.clone()];
        let refuse = |flaw, reason: &str| Err(refusal(flaw, at(text, place.start, reason)));
        let is_key = tokens
            .peek()
            .is_some_and(|next| text.as_bytes()[next.start] == b':');
        if begins_node(token) && !is_key {
            values += 1;
        }
        if values > max_values {
            return refuse(
                Flaw::TooLarge,
                &format!("has more than {max_values} values"),
            );
        }
        let start = compact.len();
        match token.as_bytes()[0] {
            b'[' | b'{' if depth == MAX_DEPTH => {
                return refuse(
                    Flaw::TooLarge,
                    &format!("is nested more than {MAX_DEPTH} levels deep"),
                );
            }
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth -= 1,
            b'-' | b'0'..=b'9' if !is_in_bounds(token) => {
                return refuse(
                    Flaw::HugeNumber,
                    &format!(
                        "has a number with more than {MAX_DIGITS} digits or an exponent beyond {MAX_EXPONENT}"
                    ),
                );
            }
            _ => {}
        }
        if token.starts_with('"') && token.contains('\\') {
            // The syntax has been checked already, so only an escape can be invalid here.
            let Ok(string) = serde_json::from_str::<String>(token) else {
                return refuse(
                    Flaw::HalfCharacter,
                    "has a \\u escape that is half a character",
                );
            };
            compact += &serde_json::to_string(&string).expect("a string can be written");
        } else {
            compact += token;
        }
        if compact[..start].ends_with('{') && compact[start..] == *RESERVED_KEY {
            return refuse(Flaw::Key, &format!("has the reserved key {RESERVED_KEY}"));
        }
    }
    Ok(compact)
}

fn is_in_bounds(number: &str) -> bool {
    let (digits, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
    let is_small = |exponent: i16| exponent.unsigned_abs() <= MAX_EXPONENT;
    digits.len() <= MAX_DIGITS && exponent.parse().is_ok_and(is_small)
}

fn repeated_key(text: &str, index: &Index, key: NodeId) -> String {
    let name: String = serde_json::from_str(index.text_of(key)).unwrap_or_default();
    let mut nodes = tokens(text).filter(|place| begins_node(&text[place.clone()]));
    let value = nodes.nth(key as usize + 1).unwrap_or_default();
    let reason = format!("has the key {:?} twice", text::shorten(&name, 80));
    at(text, value.start, &reason)
}

fn at(text: &str, offset: usize, reason: &str) -> String {
    let (line, column) = text::position(text, offset);
    format!("{reason}, at line {line} column {column}")
}
