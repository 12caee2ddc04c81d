//! Blots secrets out of text, in the spellings that a log or a server's echo commonly gives them.
//! A skill that holds a secret can always find another.

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

/// Each byte of a secret becomes `*`, so lengths and offsets stay as they were.
#[derive(Clone, Default)]
pub struct Mask(Vec<Vec<u8>>);

impl Mask {
    pub fn add(&mut self, secret: &str) {
        let quoted = Value::from(secret).to_string();
        let spellings = [
            secret.to_owned(),
            quoted[1..quoted.len() - 1].into(),
            url::form_urlencoded::byte_serialize(secret.as_bytes()).collect(),
            utf8_percent_encode(secret, NON_ALPHANUMERIC).to_string(),
            BASE64_STANDARD.encode(secret).trim_end_matches('=').into(),
        ];
        for spelling in spellings.map(String::into_bytes) {
            if !spelling.is_empty() && !self.0.contains(&spelling) {
                self.0.push(spelling);
            }
        }
    }

    pub fn longest(&self) -> usize {
        self.0.iter().map(Vec::len).max().unwrap_or(0)
    }

    pub fn bytes(&self, bytes: &[u8]) -> Vec<u8> {
        let mut masked = bytes.to_vec();
        for secret in &self.0 {
            for start in memchr::memmem::find_iter(bytes, secret) {
                masked[start..][..secret.len()].fill(b'*');
            }
        }
        masked
    }

    pub fn text(&self, text: &str) -> String {
        String::from_utf8_lossy(&self.bytes(text.as_bytes())).into()
    }

    /// For a stream. It masks `held` and takes out all of it but an end that may begin a secret.
    pub fn release(&self, held: &mut Vec<u8>) -> Vec<u8> {
        let mut masked = self.bytes(held);
        let mut starts = masked.len().saturating_sub(self.longest())..masked.len();
        let doubt = starts.find(|start| {
            self.0
                .iter()
                .any(|secret| secret.starts_with(&masked[*start..]))
        });
        *held = masked.split_off(doubt.unwrap_or(masked.len()));
        masked
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_stream_is_masked_as_a_whole_however_it_is_cut(text in r#"(s3"c|s3\\"c|s3%22c|s3|[sx])*"#, piece in 1..9usize) {
            let (mut mask, mut held) = (Mask::default(), Vec::new());
            mask.add("s3\"c");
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
