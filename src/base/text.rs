//! Text from people and from skills: decoding it, and quoting it safely.

use std::borrow::Cow;
use std::error::Error;
use std::path::Path;

/// A file's text. A byte-order mark picks the encoding and is dropped; without one it is UTF-8.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, &'static str> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text),
        (_, _, true) => Err("is not UTF-8 text"),
    }
}

/// Whether a file's text is empty, or only white space.
pub fn is_blank(bytes: &[u8]) -> bool {
    !bytes.iter().any(u8::is_ascii_graphic)
        && decode(bytes).is_ok_and(|text| text.trim().is_empty())
}

/// Whether a file's name ends in one of these extensions, in any case.
pub fn has_extension(path: impl AsRef<Path>, extensions: &[&str]) -> bool {
    let found = path.as_ref().extension().unwrap_or_default();
    extensions
        .iter()
        .any(|known| found.eq_ignore_ascii_case(known))
}

/// The line and column, from 1, of a byte offset.
pub fn position(text: &str, offset: usize) -> (usize, usize) {
    let before = &text[..text.floor_char_boundary(offset)];
    let line = before.rsplit('\n').next().unwrap_or_default();
    (before.matches('\n').count() + 1, line.chars().count() + 1)
}

/// The start of `text`, with an ellipsis if there is more than `limit` bytes of it.
pub fn shorten(text: &str, limit: usize) -> Cow<'_, str> {
    if text.len() <= limit {
        return text.into();
    }
    format!("{}…", &text[..text.floor_char_boundary(limit)]).into()
}

/// The first few of `items`, and how many more there are.
pub fn some_of(items: &[String]) -> String {
    const SHOWN: usize = 6;
    let shown = items.iter().take(SHOWN).map(|item| shorten(item, 200));
    let list = Vec::from_iter(shown).join(", ");
    match items.len().saturating_sub(SHOWN) {
        0 => list,
        more => format!("{list} and {more} more"),
    }
}

/// At most `limit` bytes from the end of `text`.
pub fn tail(text: &str, limit: usize) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(limit))..]
}

/// Whether a terminal would act on `character`, or reorder the text around it.
pub fn is_control(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` with its line breaks, spaces for its tabs, and no other control character.
pub fn without_controls(text: &str) -> String {
    let spaced = text.replace('\t', "    ");
    spaced.replace(|character| character != '\n' && is_control(character), "")
}

/// `text` on one line, with control characters written as escapes.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if is_control(character) {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

/// The candidate that `name` is most likely a typo of: one that differs only in case and separators, or by a letter or
/// two.
pub fn nearest<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    const MAX_LENGTH: usize = 64;
    let normalize = |name: &str| name.to_lowercase().replace(['_', '-', ' '], "");
    if name.len() > MAX_LENGTH {
        return None;
    }
    let name = normalize(name);
    let max_distance = (name.chars().count() / 3).min(2);
    let candidates = candidates
        .into_iter()
        .filter(|candidate| candidate.len() <= MAX_LENGTH);
    let scored = candidates.map(|candidate| {
        (
            strsim::osa_distance(&name, &normalize(candidate)),
            candidate,
        )
    });
    let best = scored
        .filter(|(distance, _)| *distance <= max_distance)
        .min_by_key(|(distance, _)| *distance);
    best.map(|(_, candidate)| candidate)
}

/// `; did you mean "x"?`, or nothing.
pub fn did_you_mean<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    nearest(name, candidates).map_or_else(String::new, |near| format!("; did you mean {near:?}?"))
}

/// An error's innermost cause, which says the most and quotes no URL.
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| (*error).source())
        .last()
        .unwrap_or(error)
        .to_string()
}

/// `word`, quoted for a shell if it needs that.
pub fn shell_word(word: &str) -> Cow<'_, str> {
    shlex::try_quote(word).unwrap_or_else(|_| printable(word).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn near_misses_are_found_and_strangers_are_not() {
        let known = ["user_id", "timeout", "id", "city"];
        assert_eq!(nearest("userId", known), Some("user_id"));
        assert_eq!(nearest("timout", known), Some("timeout"));
        assert_eq!(nearest("ctiy", known), Some("city"));
        assert_eq!(nearest("ID", known), Some("id"));
        assert_eq!(nearest("ip", known), None);
        assert_eq!(nearest("country", known), None);
    }

    #[test]
    fn nothing_printable_acts_on_a_terminal() {
        assert_eq!(
            printable("é\x1b[2J\u{9b}\u{202e}\n"),
            r"é\u{1b}[2J\u{9b}\u{202e}\n"
        );
    }
}
