//! The kinds of flaw for which a text is refused as JSON. Each has a different remedy.

use serde::de::IgnoredAny;

/// How many lines are tried as the start of a document that follows other text. Each try may read the rest of the text.
const MAX_LATER_STARTS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    Blank,
    NotUtf8,
    /// No part of it looks like JSON.
    PlainText,
    TextBefore,
    TextAfter,
    SeveralDocuments,
    CutOff,
    /// `NaN` or `Infinity`, as any language spells them.
    NotFinite,
    /// Single quotes, `True`, `False` or `None`.
    PythonLiteral,
    /// Any other error in an object, an array or a string.
    Syntax,
    HalfCharacter,
    /// A key that is repeated or reserved.
    Key,
    HugeNumber,
    /// Too many bytes, values or levels.
    TooLarge,
}

impl Flaw {
    /// The flaw of bytes that cannot be decoded.
    pub(super) fn of_encoding(bytes: &[u8]) -> Self {
        match str::from_utf8(bytes) {
            Err(error) if error.error_len().is_none() && matches!(bytes[0], b'{' | b'[') => {
                Self::CutOff
            }
            _ => Self::NotUtf8,
        }
    }

    /// The flaw of `text`, whose first syntax error is at `offset`.
    pub(super) fn of_syntax(text: &str, offset: usize) -> Self {
        let content = text.trim();
        let begins_as_json = content.starts_with(['{', '[', '"']);
        if content.is_empty() {
            return Self::Blank;
        }
        if begins_as_json && is_unfinished(text) {
            return Self::CutOff;
        }
        if let Some(flaw) = Self::of_word(text, offset, begins_as_json) {
            return flaw;
        }
        let rest = after_value(content).map(str::trim_start);
        if rest.is_some_and(is_documents) {
            return Self::SeveralDocuments;
        }
        // An error on a later line shows that the document had begun, and that a later start is one of its items.
        let has_begun = rest.is_none() && text[..offset].trim_start().contains('\n');
        if !has_begun && has_later_document(content) {
            return Self::TextBefore;
        }
        match rest {
            _ if !begins_as_json => Self::PlainText,
            Some(rest) if !rest.starts_with(['}', ']', ',', ':']) => Self::TextAfter,
            _ => Self::Syntax,
        }
    }

    /// The flaw, if the word at `offset` is another language's literal where a value belongs.
    fn of_word(text: &str, offset: usize, begins_as_json: bool) -> Option<Self> {
        let is_letter = |character: char| character.is_ascii_alphabetic();
        let before = text[..offset].trim_end_matches(is_letter);
        let after = text[offset..]
            .trim_start_matches('+')
            .trim_start_matches(is_letter);
        let word = &text[before.len()..text.len() - after.len()];
        let word = word.trim_start_matches('+');
        let before = before.trim_end_matches('-').trim();
        let is_value = if begins_as_json {
            before.ends_with(['{', '[', ',', ':'])
        } else {
            before.is_empty() && after.trim().is_empty()
        };
        let is = |known: &&str| word.eq_ignore_ascii_case(known);
        match word {
            _ if !is_value => None,
            _ if ["nan", "inf", "infinity"].iter().any(is) => Some(Self::NotFinite),
            "True" | "False" | "None" => Some(Self::PythonLiteral),
            "" if after.starts_with('\'') => Some(Self::PythonLiteral),
            _ => None,
        }
    }
}

/// Whether `text` is the start of a document.
fn is_unfinished(text: &str) -> bool {
    let ends_early =
        |text: &str| serde_json::from_str::<IgnoredAny>(text).is_err_and(|error| error.is_eof());
    // A number that lacks its last digit counts as invalid, and not as unfinished.
    ends_early(text)
        || (text.ends_with(['-', '+', '.', 'e', 'E']) && ends_early(&[text, "0"].concat()))
}

/// What follows the value that `text` begins with, if it begins with one.
fn after_value(text: &str) -> Option<&str> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    values.next()?.ok()?;
    Some(&text[values.byte_offset()..])
}

fn is_documents(text: &str) -> bool {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    !text.is_empty() && values.all(|value| value.is_ok())
}

/// Whether an object or an array begins after the start of `text`, and ends a line.
fn has_later_document(text: &str) -> bool {
    let lines = text.rmatch_indices('\n').map(|(end, _)| end + 1);
    let starts = lines.filter(|start| text[*start..].starts_with(['{', '[']));
    let first_brace = text.find('{').filter(|start| *start > 0);
    starts
        .take(MAX_LATER_STARTS)
        .chain(first_brace)
        .filter_map(|start| after_value(&text[start..]))
        .any(|rest| rest.is_empty() || rest.starts_with(['\r', '\n']))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::Flaw::{self, *};
    use crate::base::json::Json;

    fn flaw(bytes: impl AsRef<[u8]>) -> Option<Flaw> {
        Json::read(bytes.as_ref(), 9).err().map(|error| error.flaw)
    }

    #[test]
    fn each_flaw_is_told_from_the_others() {
        let cases: [(Flaw, &[&str]); 13] = [
            (Blank, &["", " \r\n", "\u{feff}"]),
            (PlainText, &["done", "t", "3 files", "NaN rows: 3", "<p>é"]),
            (
                TextBefore,
                &[
                    "Loading\n{}",
                    "[INFO] up\r\n{\r\n \"a\": 1\r\n}\r\n",
                    "[1] up\n[2, 3]",
                    "2024-01-01 up\n{}",
                    "None found\n[]",
                    "Result: {\"a\": 1}",
                    "```json\n{}\n```",
                ],
            ),
            (TextAfter, &["{}\nDone", "[1] ok", "{}\nNone"]),
            (SeveralDocuments, &["{}\n{}\n", "{}{}", "1\n2"]),
            (CutOff, &["{\"a\": ", "[\n{},\n{}", "\"ab", "[tru"]),
            (
                NotFinite,
                &[
                    "{\"é\": NaN}",
                    "[-Infinity]",
                    "[\n1,\n-nan]",
                    "[inf]",
                    "NaN\n",
                    "[+Inf]",
                ],
            ),
            (PythonLiteral, &["{'a': 1}", "['a']", "[None]", "True\n"]),
            (
                Syntax,
                &[
                    "{ a: 1 }",
                    "[\n{},\n{}\n,]",
                    "{}}",
                    "[\"a\nb\"]",
                    "[\"\\é\"]",
                    "{a: {}}",
                ],
            ),
            (HalfCharacter, &[r#"["ab\ud83d"]"#, r#"{"\udc80": 1}"#]),
            (Key, &[r#"{"a": 1, "a": 2}"#]),
            (HugeNumber, &["1e9999"]),
            (TooLarge, &["[1,2,3,4,5,6,7,8,9]"]),
        ];
        for (expected, texts) in cases {
            for text in texts {
                assert_eq!(flaw(text), Some(expected), "{text:?}");
            }
        }
        assert_eq!(flaw(b"\"caf\xe9\""), Some(NotUtf8));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn whatever_is_not_json_has_a_flaw(text in r#"(NaN|[\[\]{}"'\\:,1aé\r\n -]){0,12}"#) {
            let is_json = serde_json::from_str::<serde_json::Value>(&text).is_ok();
            prop_assert!(flaw(&text).is_some() || is_json);
        }
    }

    #[test]
    fn a_document_is_cut_off_wherever_it_is_cut() {
        let text = "{\n\"a\": [-1.5e3, true, null],\n\"b\": \"\\u00e9é\\n\"\n}";
        for end in 1..text.len() {
            assert_eq!(flaw(&text.as_bytes()[..end]), Some(CutOff), "{end}");
        }
    }
}
