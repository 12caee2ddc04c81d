//! Reads JSON that may be hostile.
//!
//! `serde_json` checks the syntax and splits each container into its members' text. This file builds the tree, because
//! `Value`'s own parser keeps the last of two equal keys, and mistakes an object with one of its private keys for a
//! number.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{Deserializer, Error as _, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Map, Number, Value};

use crate::base::text;

pub const MAX_DEPTH: usize = 100;
/// A value costs about a hundred bytes in memory, however short its text.
pub const MAX_VALUES: usize = 1_000_000;
/// Schemas compare numbers exactly, which for `1e999999999` would take the machine's memory.
const MAX_DIGITS: usize = 1000;
const MAX_EXPONENT: u16 = 999;

/// The original text of each number that a `Value` would write differently. `Value` keeps every digit, but turns `1E5`
/// into `1e+5`.
#[derive(Clone, Debug, Default)]
pub enum RawNumbers {
    #[default]
    None,
    Number(Box<RawValue>),
    /// Those inside an object or an array, by key or index.
    Nested(BTreeMap<String, RawNumbers>),
}

/// An error completes a sentence that begins with the document's name.
pub fn parse(bytes: &[u8], max_values: usize) -> Result<(Value, RawNumbers), String> {
    let text = text::decode(bytes)?;
    let root = serde_json::from_str(&text).map_err(|error| syntax_error(&text, &error))?;
    let mut reader = Reader {
        text: &text,
        max_values,
        values: 0,
        depth: 0,
        error: None,
    };
    reader
        .value(root)
        .ok_or_else(|| reader.error.unwrap_or_default())
}

/// Quotes the text at the error, so that the user recognizes a comment or a code fence.
fn syntax_error(text: &str, error: &serde_json::Error) -> String {
    let line = text
        .lines()
        .nth(error.line().saturating_sub(1))
        .unwrap_or_default();
    match &line[line.floor_char_boundary(error.column().saturating_sub(1))..] {
        rest if error.is_eof() || rest.is_empty() => format!("is not JSON: {error}"),
        rest => format!("is not JSON: {error}, at {:?}", text::shorten(rest, 20)),
    }
}

struct Reader<'a> {
    text: &'a str,
    max_values: usize,
    values: usize,
    depth: usize,
    /// The first error. A method that returns `None` has set it.
    error: Option<String>,
}

impl<'a> Reader<'a> {
    fn value(&mut self, raw: &'a RawValue) -> Option<(Value, RawNumbers)> {
        self.values += 1;
        if self.values > self.max_values {
            return self.refuse(raw, format!("has more than {} values", self.max_values));
        }
        let mut members = serde_json::Deserializer::from_str(raw.get());
        let read = match raw.get().as_bytes().first() {
            Some(b'[' | b'{') if self.depth == MAX_DEPTH => {
                return self.refuse(raw, format!("is nested more than {MAX_DEPTH} levels deep"));
            }
            Some(b'[' | b'{') => {
                self.depth += 1;
                let read = members.deserialize_any(&mut *self);
                self.depth -= 1;
                read
            }
            Some(b'-' | b'0'..=b'9') => return self.number(raw),
            _ => serde_json::from_str(raw.get()).map(|value| (value, RawNumbers::None)),
        };
        // The syntax has been checked already, so only an escape can be invalid here.
        read.ok()
            .or_else(|| self.refuse(raw, "has a \\u escape that is half a character".into()))
    }

    fn number(&mut self, raw: &'a RawValue) -> Option<(Value, RawNumbers)> {
        let (digits, exponent) = raw.get().split_once(['e', 'E']).unwrap_or((raw.get(), "0"));
        let small = exponent
            .parse::<i16>()
            .is_ok_and(|exponent| exponent.unsigned_abs() <= MAX_EXPONENT);
        let in_bounds = small && digits.len() <= MAX_DIGITS;
        let Some(Ok(number)) = in_bounds.then(|| raw.get().parse::<Number>()) else {
            let limits = format!("{MAX_DIGITS} digits or an exponent beyond {MAX_EXPONENT}");
            return self.refuse(raw, format!("has a number with more than {limits}"));
        };
        let raw_numbers = if number.as_str() == raw.get() {
            RawNumbers::None
        } else {
            RawNumbers::Number(raw.to_owned())
        };
        Some((number.into(), raw_numbers))
    }

    fn refuse<T>(&mut self, at: &RawValue, reason: String) -> Option<T> {
        self.error.get_or_insert_with(|| {
            let offset = at.get().as_ptr().addr() - self.text.as_ptr().addr();
            let (line, column) = text::position(self.text, offset);
            format!("{reason}, at line {line} column {column}")
        });
        None
    }
}

impl<'a> Visitor<'a> for &mut Reader<'a> {
    type Value = (Value, RawNumbers);

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an array or an object")
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut members: A) -> Result<Self::Value, A::Error> {
        let mut items = Vec::new();
        let mut children = BTreeMap::new();
        while let Some(raw) = members.next_element()? {
            let (item, raw_numbers) = self.value(raw).ok_or_else(|| A::Error::custom(""))?;
            if !matches!(raw_numbers, RawNumbers::None) {
                children.insert(items.len().to_string(), raw_numbers);
            }
            items.push(item);
        }
        Ok((items.into(), nested(children)))
    }

    fn visit_map<A: MapAccess<'a>>(self, mut members: A) -> Result<Self::Value, A::Error> {
        let mut fields = Map::new();
        let mut children = BTreeMap::new();
        while let Some((key, raw)) = members.next_entry::<String, &RawValue>()? {
            let read = if fields.contains_key(&key) {
                self.refuse(
                    raw,
                    format!("has the key {:?} twice", text::shorten(&key, 80)),
                )
            } else {
                self.value(raw)
            };
            let (value, raw_numbers) = read.ok_or_else(|| A::Error::custom(""))?;
            if !matches!(raw_numbers, RawNumbers::None) {
                children.insert(key.clone(), raw_numbers);
            }
            fields.insert(key, value);
        }
        Ok((fields.into(), nested(children)))
    }
}

fn nested(children: BTreeMap<String, RawNumbers>) -> RawNumbers {
    if children.is_empty() {
        RawNumbers::None
    } else {
        RawNumbers::Nested(children)
    }
}
