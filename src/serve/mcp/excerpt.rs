//! How much of a long text a model is shown at once.

use std::ops::Range;

/// The most bytes of a file that one answer has. Clients cut a tool's result at about 10,000 tokens.
pub const PART_BYTES: usize = 24 << 10;
/// A cut is moved by up to this much, to fall between two lines.
const MAX_LINE_BYTES: usize = 400;

/// The middle of `text` that must go for its two ends to fit in `budget` bytes. `None` if all of it fits.
pub fn middle(text: &str, budget: usize) -> Option<Range<usize>> {
    if text.len() <= budget {
        return None;
    }
    let end = text.ceil_char_boundary(text.len() - budget / 2);
    let next_line = text[end..].bytes().take(MAX_LINE_BYTES).position(is_break);
    let next_line = next_line.map(|at| end + at + 1);
    let end = next_line.filter(|start| *start < text.len()).unwrap_or(end);
    Some(cut_before(text, 0, budget / 2)..end)
}

/// The part of `text` that begins at about `offset`. `None` if the text is shorter than that.
pub fn part(text: &str, offset: usize) -> Option<Range<usize>> {
    if offset > 0 && offset >= text.len() {
        return None;
    }
    let start = text.floor_char_boundary(offset);
    Some(start..cut_before(text, start, start + PART_BYTES))
}

/// Where to end what begins at `start`, so that it ends by `limit`.
fn cut_before(text: &str, start: usize, limit: usize) -> usize {
    if limit >= text.len() {
        return text.len();
    }
    let limit = text.floor_char_boundary(limit);
    let mut before = text[start..limit].bytes().rev().take(MAX_LINE_BYTES);
    limit - before.position(is_break).unwrap_or(0)
}

fn is_break(byte: u8) -> bool {
    byte == b'\n'
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 100, ..Default::default() })]

        #[test]
        fn the_ends_fit_their_budget(text in "[aé😀\n]{0,60}", budget in 0..100usize) {
            let cut = middle(&text, budget).unwrap_or(0..0);
            prop_assert!(text[..cut.start].len() + text[cut.end..].len() <= budget);
            prop_assert_eq!(cut.is_empty(), text.len() <= budget);
        }

        #[test]
        fn the_parts_make_the_whole(line in "[aé😀\n]{1,9}", times in 0..9000usize) {
            let text = line.repeat(times);
            let mut read = String::new();
            while let Some(range) = part(&text, read.len()).filter(|range| !range.is_empty()) {
                prop_assert!(range.len() <= PART_BYTES);
                read += &text[range];
            }
            prop_assert_eq!(read, text);
        }
    }
}
