//! Finds one member of a JSON object in text that may be malformed, or too long to keep.
//!
//! It follows only quotes, brackets and commas, and builds nothing. So it finds a request's id where a parser would stop
//! at bad UTF-8, at `NaN`, or at a depth limit.

use std::ops::Range;

/// How much of a key or of a value is kept.
const MAX_KEPT_BYTES: usize = 1024;

pub struct Finder {
    wanted: &'static str,
    offset: usize,
    /// How many brackets are open.
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
    part: Part,
    /// The start of the current key or value.
    kept: Vec<u8>,
}

enum Part {
    Key,
    OtherValue,
    /// With the offset at which it begins.
    WantedValue(usize),
    Found(Range<usize>),
    Absent,
}

impl Finder {
    pub fn new(key: &'static str) -> Self {
        Self {
            wanted: key,
            offset: 0,
            depth: 0,
            is_in_string: false,
            is_escaped: false,
            part: Part::Key,
            kept: Vec::new(),
        }
    }

    /// Reads the next piece of the text.
    pub fn feed(&mut self, piece: &[u8]) {
        for &byte in piece {
            if matches!(self.part, Part::Found(_) | Part::Absent) {
                return;
            }
            self.step(byte);
            self.offset += 1;
        }
    }

    /// The text of the first member with the key, if that is short.
    pub fn short_value(&self) -> Option<&[u8]> {
        matches!(&self.part, Part::Found(range) if range.len() <= MAX_KEPT_BYTES)
            .then(|| self.kept.trim_ascii())
    }

    pub fn has_key(&self) -> bool {
        matches!(self.part, Part::WantedValue(_) | Part::Found(_))
    }

    fn step(&mut self, byte: u8) {
        match byte {
            _ if self.is_escaped => self.is_escaped = false,
            b'\\' if self.is_in_string => self.is_escaped = true,
            b'"' if self.is_in_string => self.is_in_string = false,
            _ if self.is_in_string => {}
            b'{' if self.depth == 0 => return self.depth = 1,
            b'[' if self.depth == 0 => return self.part = Part::Absent,
            _ if self.depth == 0 => return,
            b':' if self.depth == 1 && matches!(self.part, Part::Key) => return self.end_key(),
            b',' if self.depth == 1 => return self.end_value(Part::Key),
            b'}' | b']' if self.depth == 1 => return self.end_value(Part::Absent),
            b'"' => self.is_in_string = true,
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => self.depth -= 1,
            _ => {}
        }
        if self.kept.len() < MAX_KEPT_BYTES {
            self.kept.push(byte);
        }
    }

    fn end_key(&mut self) {
        let key = serde_json::from_slice::<String>(&self.kept);
        self.kept.clear();
        self.part = if key.is_ok_and(|key| key == self.wanted) {
            Part::WantedValue(self.offset + 1)
        } else {
            Part::OtherValue
        };
    }

    fn end_value(&mut self, next: Part) {
        if let Part::WantedValue(start) = self.part {
            self.part = Part::Found(start..self.offset);
        } else {
            self.kept.clear();
            self.part = next;
        }
    }
}

/// Where the value is that the keys in `path` lead to, without the white space around it. It is never empty.
pub fn find(text: &[u8], path: &[&'static str]) -> Option<Range<usize>> {
    let mut range = 0..text.len();
    for key in path {
        let mut finder = Finder::new(key);
        finder.feed(&text[range.clone()]);
        let Part::Found(inner) = finder.part else {
            return None;
        };
        range = range.start + inner.start..range.start + inner.end;
    }
    let value = text[range.clone()].trim_ascii_start();
    let start = range.end - value.len();
    (!value.is_empty()).then(|| start..start + value.trim_ascii_end().len())
}

/// `text` with `{}` in place of the value at `range`.
pub fn without(text: &[u8], range: &Range<usize>) -> Vec<u8> {
    [&text[..range.start], b"{}", &text[range.end..]].concat()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::{Value, json};

    use super::*;

    fn value() -> impl Strategy<Value = Value> {
        let text = r#"id|["\\{}\[\],:é ]{0,4}"#;
        let scalar = prop_oneof![
            any::<i8>().prop_map(Value::from),
            text.prop_map(Value::from)
        ];
        scalar.prop_recursive(3, 20, 4, move |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                prop::collection::vec((text, inner), 0..4).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn it_finds_what_a_parser_finds(document in value(), is_pretty: bool) {
            let text = if is_pretty { format!("{document:#}") } else { document.to_string() };
            let found = |path| find(text.as_bytes(), path).map(|range| text[range].parse::<Value>().unwrap());
            prop_assert_eq!(found(&["id"]), document.get("id").cloned());
            prop_assert_eq!(found(&["id", "id"]), document.pointer("/id/id").cloned());
        }

        #[test]
        fn the_pieces_make_no_difference(before in value(), size in 1..9usize) {
            let text = json!({"params": before, "id": "a,b"}).to_string();
            let mut finder = Finder::new("id");
            text.as_bytes().chunks(size).for_each(|piece| finder.feed(piece));
            prop_assert_eq!(finder.short_value(), Some(&br#""a,b""#[..]));
        }

        #[test]
        fn any_text_gives_a_range_within_it(text in r#"(\{"id":|["\\{}\[\],: 1]){0,12}"#) {
            let found = find(text.as_bytes(), &["id", "id"]);
            prop_assert!(found.is_none_or(|range| !text[range].trim().is_empty()));
        }
    }
}
