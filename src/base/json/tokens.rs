//! Splits JSON text into its tokens.

use std::ops::Range;

/// The place of each string, number, literal and punctuation mark in `text`, which must be valid JSON.
pub fn tokens(text: &str) -> impl Iterator<Item = Range<usize>> {
    let bytes = text.as_bytes();
    let mut end = 0;
    std::iter::from_fn(move || {
        let mut start = end;
        while bytes.get(start)?.is_ascii_whitespace() {
            start += 1;
        }
        end = start + 1;
        match bytes[start] {
            b'[' | b']' | b'{' | b'}' | b',' | b':' => {}
            b'"' => end = string_end(bytes, end),
            _ => {
                while end < bytes.len() && !ends_scalar(bytes[end]) {
                    end += 1;
                }
            }
        }
        Some(start..end)
    })
}

fn ends_scalar(byte: u8) -> bool {
    matches!(byte, b',' | b']' | b'}') || byte.is_ascii_whitespace()
}

/// The offset after the closing quote of the string whose content begins at `offset`.
fn string_end(bytes: &[u8], mut offset: usize) -> usize {
    loop {
        // Escapes often come in long runs, where starting a search for each would be slow.
        while bytes[offset] == b'\\' {
            offset += 2;
        }
        offset += memchr::memchr2(b'"', b'\\', &bytes[offset..]).expect("the string is closed");
        if bytes[offset] == b'"' {
            return offset + 1;
        }
    }
}

/// Whether a token begins a value or is a key.
pub fn begins_node(token: &str) -> bool {
    !matches!(token, "]" | "}" | "," | ":")
}
