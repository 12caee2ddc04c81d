//! Blots secrets out of text, in the spellings that a log or a server's echo commonly gives them.
//! A skill that holds a secret can always find another.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::json::{self, Json};

/// The most bytes that spell one of a secret's, as `\u0041` does.
const MAX_ESCAPE: usize = 6;
/// The middle of a shorter secret's base64 would be found in any text.
const MIN_SHIFTED: usize = 8;

/// Each byte of a secret becomes `*`, so lengths and offsets stay as they were.
#[derive(Clone, Default)]
pub struct Mask {
    /// Each secret, and its base64.
    words: Vec<String>,
}

impl Mask {
    pub fn add(&mut self, secret: &str) {
        let mut words = vec![
            secret.to_owned(),
            BASE64_STANDARD.encode(secret).trim_end_matches('=').into(),
        ];
        // Within other text, as in `user:secret`, it has three alignments, and its neighbours share its ends.
        for shift in (0..3).filter(|_| secret.len() >= MIN_SHIFTED) {
            let encoded = BASE64_STANDARD.encode(["..", secret].concat().split_off(2 - shift));
            words.push(encoded[(shift * 4).div_ceil(3)..(shift + secret.len()) * 4 / 3].into());
        }
        for word in words {
            if !word.is_empty() && !self.words.contains(&word) {
                self.words.push(word);
            }
        }
    }

    /// The most bytes that a secret can take.
    pub fn longest(&self) -> usize {
        self.words.iter().map(String::len).max().unwrap_or(0) * MAX_ESCAPE
    }

    pub fn bytes(&self, bytes: &[u8]) -> Vec<u8> {
        let mut masked = bytes.to_vec();
        for word in &self.words {
            let first = if word.starts_with(' ') {
                b'+'
            } else {
                word.as_bytes()[0]
            };
            let starts = memchr::memchr3_iter(first, b'%', b'\\', bytes);
            let escaped = starts.filter_map(|start| Some((start, spelt(word, &bytes[start..])?)));
            let plain = memchr::memmem::find_iter(bytes, word).map(|start| (start, word.len()));
            for (start, length) in escaped.chain(plain) {
                masked[start..][..length].fill(b'*');
            }
        }
        masked
    }

    pub fn text(&self, text: &str) -> String {
        String::from_utf8_lossy(&self.bytes(text.as_bytes())).into()
    }

    /// As `bytes`, but what is JSON stays so: a number that holds a secret becomes a string.
    pub fn document(&self, bytes: &[u8]) -> Vec<u8> {
        let masked = self.bytes(bytes);
        match (masked != bytes).then(|| Json::parse(bytes, json::MAX_VALUES)) {
            Some(Ok(document)) => json::to_string(&self.value(&document)).into(),
            _ => masked,
        }
    }

    fn value(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.text(text).into(),
            Value::Number(number) if self.text(number.as_str()) != number.as_str() => {
                self.text(number.as_str()).into()
            }
            Value::Array(items) => items.iter().map(|item| self.value(item)).collect(),
            Value::Object(fields) => fields
                .iter()
                .map(|(key, field)| (self.text(key), self.value(field)))
                .collect(),
            other => other.clone(),
        }
    }

    /// For a stream. It masks `held`, and takes out all of it but an end that could begin a secret.
    /// That goes by lengths and line breaks alone: if it went by the text, a skill that can have
    /// its own words sent back would learn from the pieces which of them begin its credential.
    pub fn release(&self, held: &mut Vec<u8>) -> Vec<u8> {
        let mut masked = self.bytes(held);
        let spans_lines = self.words.iter().any(|word| word.contains('\n'));
        let line = memchr::memrchr(b'\n', &masked)
            .filter(|_| !spans_lines)
            .map_or(0, |end| end + 1);
        *held = masked.split_off(masked.len().saturating_sub(self.longest()).max(line));
        masked
    }
}

/// How much of the start of `text` spells `word`. Encoders differ in which characters they escape,
/// so each may be as it is, or as in a URL or in JSON.
fn spelt(word: &str, text: &[u8]) -> Option<usize> {
    word.chars().try_fold(0, |length, character| {
        let rest = &text[length..];
        let mut bytes = [0; 4];
        let plain = character.encode_utf8(&mut bytes).as_bytes();
        let escapes = match rest.first()? {
            b'%' => vec![plain.iter().map(|byte| format!("%{byte:02x}")).collect()],
            b'\\' => vec![
                character
                    .encode_utf16(&mut [0; 2])
                    .iter()
                    .map(|unit| format!("\\u{unit:04x}"))
                    .collect(),
                match character {
                    '\n' | '\r' | '\t' => character.escape_default().to_string(),
                    _ => format!("\\{character}"),
                },
            ],
            b'+' if character == ' ' => return Some(length + 1),
            _ => Vec::new(),
        };
        let begins = |escape: &&String| {
            rest.get(..escape.len())
                .is_some_and(|start| start.eq_ignore_ascii_case(escape.as_bytes()))
        };
        let taken = escapes.iter().find(begins).map(String::len);
        Some(length + taken.or(rest.starts_with(plain).then_some(plain.len()))?)
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn mask(secret: &str) -> Mask {
        let mut mask = Mask::default();
        mask.add(secret);
        mask
    }

    #[test]
    fn a_secret_is_found_whichever_characters_an_encoder_escapes() {
        let mask = mask("ä b/c+&\"😀");
        for spelling in [
            "ä b/c+&\"😀",
            r#"\u00e4 b\/c+\u0026\"\ud83d\ude00"#,
            "%C3%A4+b/c%2b%26%22%F0%9F%98%80",
        ] {
            assert_eq!(
                mask.text(&format!("<{spelling}>")),
                format!("<{}>", "*".repeat(spelling.len()))
            );
        }
        assert_eq!(mask.text("ä B/c+&\"😀"), "ä B/c+&\"😀");
    }

    #[test]
    fn base64_is_found_at_each_alignment() {
        for user in ["me:", "you:", "them:"] {
            let masked = mask("correct horse")
                .text(&BASE64_STANDARD.encode(format!("{user}correct horse!")));
            assert!(masked.contains(&"*".repeat(16)), "{masked}");
        }
    }

    #[test]
    fn json_stays_json() {
        let masked = mask("5432").document(br#"{"port": 5432, "at 5432": ["x5432", 7]}"#);
        assert_eq!(masked, br#"{"port":"****","at ****":["x****",7]}"#);
    }

    #[test]
    fn what_a_stream_holds_back_says_nothing_of_the_secret() {
        let released = |end: &str| {
            mask("s3cret")
                .release(&mut format!("event\n{:80}{end}", "").into())
                .len()
        };
        assert_eq!(released("s3c"), released("abc"));
        assert_eq!(released("s3c\n"), 90);
    }

    proptest! {
            #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

            #[test]
            fn a_stream_is_masked_as_a_whole_however_it_is_cut(text in r#"(s3"c|s3\\"c|s3%22c|s3|[sx\n])*"#, piece in 1..9usize) {
    let mask = mask("s3\"c");
    let mut held = Vec::new();
    let mut passed = Vec::new();
                for piece in text.as_bytes().chunks(piece) {
                    held.extend(piece);
                    passed.extend(mask.release(&mut held));
                }
                passed.extend(held);
                prop_assert!(!passed.contains(&b'c') && passed.len() == text.len());
                prop_assert_eq!(passed, mask.bytes(text.as_bytes()));
            }
        }
}
