//! Reads JSON that may be hostile.
//!
//! `serde_json` checks the syntax and splits each container into its members' text. Building the
//! tree is done here, because `Value`'s own reader keeps the last of two equal keys, and takes an
//! object with one of its private keys for a number.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{Deserializer, Error as _, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Map, Number, Value};

use super::{Json, Spelling};
use crate::base::text;

pub const MAX_DEPTH: usize = 100;
/// A value costs about a hundred bytes in memory, however short its text.
pub const MAX_VALUES: usize = 1_000_000;
/// Schemas compare numbers exactly, which for `1e999999999` would take the machine's memory.
const MAX_DIGITS: usize = 1000;
const MAX_EXPONENT: u16 = 999;

impl Json {
    /// An error completes a sentence that begins with the document's name.
    pub(crate) fn parse(bytes: &[u8], max_values: usize) -> Result<Self, String> {
        let text = text::decode(bytes)?;
        let root = serde_json::from_str(&text).map_err(|error| syntax(&text, &error))?;
        let mut reader = Reader {
            text: &text,
            max_values,
            values: 0,
            depth: 0,
            refusal: None,
        };
        let (value, spelling) = reader
            .value(root)
            .ok_or_else(|| reader.refusal.unwrap_or_default())?;
        Ok(Self { value, spelling })
    }
}

/// Quotes the place, which shows a comment or a code fence for what it is.
fn syntax(text: &str, error: &serde_json::Error) -> String {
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
    /// The first thing wrong, which `None` from a method refers to.
    refusal: Option<String>,
}

impl<'a> Reader<'a> {
    fn value(&mut self, raw: &'a RawValue) -> Option<(Value, Spelling)> {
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
            _ => serde_json::from_str(raw.get()).map(|value| (value, Spelling::Usual)),
        };
        // The syntax was checked, but for what escapes stand for.
        read.ok()
            .or_else(|| self.refuse(raw, "has a \\u escape that is half a character".into()))
    }

    fn number(&mut self, raw: &'a RawValue) -> Option<(Value, Spelling)> {
        let (digits, exponent) = raw.get().split_once(['e', 'E']).unwrap_or((raw.get(), "0"));
        let small = exponent
            .parse::<i16>()
            .is_ok_and(|exponent| exponent.unsigned_abs() <= MAX_EXPONENT);
        let number =
            (small && digits.len() <= MAX_DIGITS).then(|| raw.get().parse::<Number>().ok());
        let Some(number) = number.flatten() else {
            let limits = format!("{MAX_DIGITS} digits or an exponent beyond {MAX_EXPONENT}");
            return self.refuse(raw, format!("has a number with more than {limits}"));
        };
        let usual = number.as_str() == raw.get();
        Some((
            number.into(),
            if usual {
                Spelling::Usual
            } else {
                Spelling::Number(raw.to_owned())
            },
        ))
    }

    fn refuse<T>(&mut self, at: &RawValue, reason: String) -> Option<T> {
        self.refusal.get_or_insert_with(|| {
            let offset = at.get().as_ptr().addr() - self.text.as_ptr().addr();
            let (line, column) = text::position(self.text, offset);
            format!("{reason}, at line {line} column {column}")
        });
        None
    }
}

impl<'a> Visitor<'a> for &mut Reader<'a> {
    type Value = (Value, Spelling);

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an array or an object")
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut members: A) -> Result<Self::Value, A::Error> {
        let mut items = Vec::new();
        let mut unusual = BTreeMap::new();
        while let Some(raw) = members.next_element()? {
            let (item, spelling) = self.value(raw).ok_or_else(|| A::Error::custom(""))?;
            if !matches!(spelling, Spelling::Usual) {
                unusual.insert(items.len().to_string(), spelling);
            }
            items.push(item);
        }
        Ok((items.into(), within(unusual)))
    }

    fn visit_map<A: MapAccess<'a>>(self, mut members: A) -> Result<Self::Value, A::Error> {
        let mut fields = Map::new();
        let mut unusual = BTreeMap::new();
        while let Some((key, raw)) = members.next_entry::<String, &RawValue>()? {
            let read = if fields.contains_key(&key) {
                self.refuse(
                    raw,
                    format!("has the key {:?} twice", text::shorten(&key, 80)),
                )
            } else {
                self.value(raw)
            };
            let (value, spelling) = read.ok_or_else(|| A::Error::custom(""))?;
            if !matches!(spelling, Spelling::Usual) {
                unusual.insert(key.clone(), spelling);
            }
            fields.insert(key, value);
        }
        Ok((fields.into(), within(unusual)))
    }
}

fn within(unusual: BTreeMap<String, Spelling>) -> Spelling {
    if unusual.is_empty() {
        Spelling::Usual
    } else {
        Spelling::Within(unusual)
    }
}
