//! Parses YAML, within limits that no real flow needs to exceed.

use serde::de::DeserializeOwned;
use serde_saphyr::{Error, Spanned};

use super::types::Located;
use crate::base::document::{Document, reword};
use crate::base::units::Unit;

const MAX_BYTES: usize = 256 << 10;
const MAX_DEPTH: usize = 32;
const MAX_VALUES: usize = 20_000;
const MAX_ALIASES: usize = 200;

pub fn parse<T: DeserializeOwned>(document: &Document) -> Result<T, String> {
    let max_size = Unit::Size.show(MAX_BYTES as u64);
    if document.text.len() > MAX_BYTES {
        return Err(document.on_line(1, &format!("a flow cannot be larger than {max_size}")));
    }
    if document.text.trim().is_empty() {
        return Err(document.on_line(1, "the file is empty; a flow needs a name and steps"));
    }
    // As YAML 1.2 and people read them, `no` and `007` are text.
    let options = serde_saphyr::options! {
        strict_booleans: true,
        leading_zero_numbers_as_strings: true,
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            // The scanner looks ahead, so with a lower limit its error would come before that of `max_depth`.
            flow_nesting_limit: MAX_BYTES,
            max_nodes: MAX_VALUES,
            max_aliases: MAX_ALIASES,
            max_total_scalar_bytes: MAX_BYTES,
            enforce_alias_anchor_ratio: false,
        },
    };
    serde_saphyr::from_str_with_options(&document.text, options).map_err(|error| {
        let line = error.location().map_or(1, |place| place.line().max(1) as usize);
        let written = document.text.lines().nth(line - 1).unwrap_or_default();
        let message = match unquoted_placeholder(written) {
            _ if error.budget_breach().is_some() => format!(
                "a flow can have {MAX_DEPTH} levels and {MAX_ALIASES} aliases at most, and with those expanded {MAX_VALUES} values and {max_size}"
            ),
            Some(placeholder) => format!("YAML reads {placeholder} as a mapping; put the value in quotes, as in \"{placeholder}\""),
            None if written.starts_with('\u{a0}') || written.contains(":\u{a0}") => {
                "this line has a no-break space, which YAML reads as text; use a plain space".into()
            }
            None => explain(&error),
        };
        document.on_line(line, &message)
    })
}

/// The first placeholder on `line` that is outside any quotes.
fn unquoted_placeholder(line: &str) -> Option<&str> {
    let is_outside = |start: &usize| {
        ['"', '\'']
            .iter()
            .all(|quote| line[..*start].matches(*quote).count() % 2 == 0)
    };
    let start = line
        .match_indices("{{")
        .map(|(start, _)| start)
        .find(is_outside)?;
    line[start..]
        .split_inclusive("}}")
        .next()
        .filter(|found| found.ends_with("}}"))
}

/// The error's message, without its location.
fn explain(error: &Error) -> String {
    let text = error.original_error().to_string();
    if text.starts_with("cannot deserialize null") {
        return "this key has no value".into();
    }
    reword(
        text.rsplit_once(" at line ")
            .map_or(&text, |(message, _)| message),
    )
}

impl<T> From<Spanned<T>> for Located<T> {
    fn from(
        Spanned {
            value, referenced, ..
        }: Spanned<T>,
    ) -> Self {
        Self {
            value,
            line: referenced.line() as usize,
        }
    }
}
