//! Masks secrets in text, in the encodings that a log or a server's echo commonly gives them. A skill that holds a
//! secret can always find another encoding.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::json::{self, Json};

/// The maximum length of one escaped byte, as in `\u0041`.
const MAX_ESCAPE: usize = 6;
/// The shortest secret that is looked for inside longer base64 text. A shorter one would match almost anywhere.
const MIN_EMBEDDED_LENGTH: usize = 8;
/// A shorter value of a variable is more likely a setting, such as `KEY=name`, and masking it would spoil results.
const MIN_VARIABLE_LENGTH: usize = 6;

/// Each byte of a secret becomes `*`, so lengths and offsets stay as they were.
#[derive(Clone, Default)]
pub struct Mask {
    /// Each secret, and its base64 encodings.
    patterns: Vec<String>,
}

impl Mask {
    pub fn add(&mut self, secret: &str) {
        let mut patterns = vec![
            secret.to_owned(),
            BASE64_STANDARD.encode(secret).trim_end_matches('=').into(),
        ];
        // Inside longer base64 text, as in that of `user:secret`, the secret has three possible alignments. The
        // characters at each end also depend on its neighbours, so they are left out.
        if secret.len() >= MIN_EMBEDDED_LENGTH {
            for shift in 0..3 {
                let encoded = BASE64_STANDARD.encode(["..", secret].concat().split_off(2 - shift));
                patterns
                    .push(encoded[(shift * 4).div_ceil(3)..(shift + secret.len()) * 4 / 3].into());
            }
        }
        for pattern in patterns {
            if !pattern.is_empty() && !self.patterns.contains(&pattern) {
                self.patterns.push(pattern);
            }
        }
    }

    /// The maximum length of an encoded secret, in bytes. It is 0 if there is no secret.
    pub fn max_length(&self) -> usize {
        self.patterns.iter().map(String::len).max().unwrap_or(0) * MAX_ESCAPE
    }

    /// Adds the value of a variable or header that was not given as a secret, if it looks like one or is a URL with a
    /// password.
    pub fn add_variable(&mut self, name: &str, value: &str) {
        if looks_like_a_secret(name, value) {
            self.add(value);
        } else if let Ok(url) = url::Url::parse(value)
            && let Some(password) = url
                .password()
                .filter(|password| password.len() >= MIN_VARIABLE_LENGTH)
        {
            self.add(&percent_encoding::percent_decode_str(password).decode_utf8_lossy());
        }
    }

    pub fn is_in(&self, bytes: &[u8]) -> bool {
        !self.patterns.is_empty() && self.bytes(bytes) != bytes
    }

    /// `document` with its secrets masked, if it has any. A number that holds one becomes a string.
    pub fn json(&self, document: &Json) -> Option<Json> {
        if self.patterns.is_empty() {
            return None;
        }
        let masked =
            document.map_scalars(|text| self.is_in(text.as_bytes()).then(|| self.text(text)));
        (masked.as_text() != document.as_text()).then_some(masked)
    }

    pub fn bytes(&self, bytes: &[u8]) -> Vec<u8> {
        let mut masked = bytes.to_vec();
        for pattern in &self.patterns {
            let first = if pattern.starts_with(' ') {
                b'+'
            } else {
                pattern.as_bytes()[0]
            };
            let starts = memchr::memchr3_iter(first, b'%', b'\\', bytes);
            let escaped =
                starts.filter_map(|start| Some((start, match_escaped(pattern, &bytes[start..])?)));
            let plain =
                memchr::memmem::find_iter(bytes, pattern).map(|start| (start, pattern.len()));
            for (start, length) in escaped.chain(plain) {
                masked[start..][..length].fill(b'*');
            }
        }
        masked
    }

    pub fn text(&self, text: &str) -> String {
        String::from_utf8_lossy(&self.bytes(text.as_bytes())).into()
    }

    /// Like [`Self::bytes`], but valid JSON stays valid: a number that holds a secret becomes a string.
    pub fn document(&self, bytes: &[u8]) -> Vec<u8> {
        let masked = self.bytes(bytes);
        if masked != bytes
            && let Ok(document) = Json::parse(bytes, json::MAX_VALUES)
        {
            return self.json(&document).unwrap_or(document).as_text().into();
        }
        masked
    }

    /// The length of the longest end of `bytes` that is the beginning of a secret.
    pub fn begun_at_end(&self, bytes: &[u8]) -> usize {
        let beginnings = self
            .patterns
            .iter()
            .flat_map(|pattern| (1..pattern.len()).map(|length| &pattern.as_bytes()[..length]));
        beginnings
            .filter(|beginning| bytes.ends_with(beginning))
            .map(<[u8]>::len)
            .max()
            .unwrap_or(0)
    }

    /// Masks a stream's `buffer`, and returns all of it but a tail that could begin a secret, which stays in `buffer`.
    /// The tail depends only on lengths and line breaks. If it depended on the text, a skill that can have its own text
    /// echoed would learn from the chunk sizes which texts begin its credential.
    pub fn take_masked(&self, buffer: &mut Vec<u8>) -> Vec<u8> {
        let mut masked = self.bytes(buffer);
        let spans_lines = self.patterns.iter().any(|pattern| pattern.contains('\n'));
        let last_line = match memchr::memrchr(b'\n', &masked) {
            Some(end) if !spans_lines => end + 1,
            _ => 0,
        };
        *buffer = masked.split_off(
            masked
                .len()
                .saturating_sub(self.max_length())
                .max(last_line),
        );
        masked
    }
}

/// Whether a variable of this name holds a secret, whatever its value looks like.
pub fn is_named_like_a_secret(name: &str) -> bool {
    looks_like_a_secret(name, &"*".repeat(MIN_VARIABLE_LENGTH))
}

/// A name that ends in a word such as `TOKEN` is a secret's. With that word elsewhere, as in `TOKEN_LIMIT`, or in a
/// name such as `PRIMARY_KEY`, the value must look like a key too.
fn looks_like_a_secret(name: &str, value: &str) -> bool {
    const WORDS: [&str; 8] = [
        "AUTH",
        "AUTHORIZATION",
        "COOKIE",
        "KEY",
        "KEYS",
        "PASS",
        "PAT",
        "PW",
    ];
    const ENDINGS: [&str; 8] = [
        "APIKEY",
        "CREDENTIAL",
        "CREDENTIALS",
        "PASSPHRASE",
        "PASSWD",
        "PASSWORD",
        "SECRET",
        "TOKEN",
    ];
    const PLAIN_KEYS: [&str; 11] = [
        "CACHE",
        "FOREIGN",
        "GROUP",
        "JOIN",
        "OBJECT",
        "PARTITION",
        "PRIMARY",
        "PROJECT",
        "PUBLIC",
        "ROUTING",
        "SORT",
    ];
    let name = name.to_ascii_uppercase();
    let words = name
        .split(['_', '-'])
        .map(|word| word.trim_end_matches(|last: char| last.is_ascii_digit()));
    let words = Vec::from_iter(words);
    let is_secret_word =
        |word: &&str| WORDS.contains(word) || ENDINGS.iter().any(|ending| word.ends_with(ending));
    let is_certain = match words[..] {
        [.., kind, "KEY" | "KEYS"] if PLAIN_KEYS.contains(&kind) => false,
        [_, .., "PWD"] => true,
        _ => words.last().is_some_and(is_secret_word),
    };
    let is_like_a_key = value.len() >= 16
        && value.contains(|digit: char| digit.is_ascii_digit())
        && !value.starts_with('/')
        && !value.contains([' ', ':']);
    // A path, as in `SSH_KEY=/home/you/key`, only says where a secret is.
    !(value.starts_with('/') && std::path::Path::new(value).exists())
        && value.len() >= MIN_VARIABLE_LENGTH
        && (is_certain || (is_like_a_key && words.iter().any(is_secret_word)))
}

/// The length of `pattern` at the start of `text`, if it is there. Encoders differ in which characters they escape, so
/// each character may be plain, or escaped as in a URL or in JSON.
fn match_escaped(pattern: &str, text: &[u8]) -> Option<usize> {
    pattern.chars().try_fold(0, |length, character| {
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
    fn a_variable_is_masked_if_it_is_named_like_a_secret() {
        let shown = |name: &str, value: &str| {
            let mut mask = Mask::default();
            mask.add_variable(name, value);
            mask.text(value)
        };
        for name in [
            "OPENAI_API_KEY",
            "gh_token",
            "PGPASSWORD",
            "MYSQL_PWD",
            "KEY2",
        ] {
            assert_eq!(shown(name, "abcdefgh"), "********", "{name}");
        }
        for name in [
            "KEYBOARD",
            "PRIMARY_KEY",
            "AUTH_PROVIDER",
            "MAX_TOKENS",
            "PWD",
            "SSH_AUTH_SOCK",
            "TOKEN_FILE",
            "REGION",
        ] {
            assert_eq!(shown(name, "abcdefgh"), "abcdefgh", "{name}");
        }
        assert_eq!(shown("KEY", "name"), "name");
        assert_eq!(shown("SECRET_KEY_BASE", "0123456789abcdef"), "*".repeat(16));
        assert_eq!(
            shown("DATABASE_URL", "postgres://me:hunter%402@db/x"),
            "postgres://me:**********@db/x"
        );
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
                .take_masked(&mut format!("event\n{:80}{end}", "").into())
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
            let mut buffer = Vec::new();
            let mut passed = Vec::new();
            for piece in text.as_bytes().chunks(piece) {
                buffer.extend(piece);
                passed.extend(mask.take_masked(&mut buffer));
            }
            passed.extend(buffer);
            prop_assert!(!passed.contains(&b'c') && passed.len() == text.len());
            prop_assert_eq!(passed, mask.bytes(text.as_bytes()));
        }
    }
}
