//! What a script says of its own use, for the model or the person who will call it.

use super::scripts::Script;
use crate::base::text;

const MAX_HEADER: usize = 1500;
const MAX_ARGUMENTS: usize = 4000;
const USAGE_WORDS: [&str; 3] = ["Usage:", "usage:", "USAGE:"];

/// Describes `script` in paragraphs of plain text, from its docstring or header and its arguments.
pub fn describe(script: &Script) -> Vec<String> {
    let header = introduction(script);
    let header = text::shorten(&header, MAX_HEADER);
    // What such a heading introduced was not in the comment.
    let header = USAGE_WORDS.iter().fold(header.trim_end(), |text, word| {
        text.strip_suffix(word).unwrap_or(text)
    });
    let mut paragraphs = vec![header.trim_end().to_owned()];
    match &script.python {
        Some(python) if !python.arguments.is_empty() => {
            let list = format!("Arguments:\n  {}", python.arguments.join("\n  "));
            paragraphs.push(text::shorten(&list, MAX_ARGUMENTS).into());
        }
        _ if usage_line(&paragraphs[0]).is_none() => paragraphs.extend(usage_line(&script.code)),
        _ => {}
    }
    paragraphs.retain(|paragraph| !paragraph.is_empty());
    paragraphs
}

/// The first line that a script says of itself.
pub fn summary(script: &Script) -> Option<String> {
    let introduction = introduction(script);
    let first = introduction.lines().next()?;
    Some(text::without_controls(&text::shorten(first, 200)))
}

/// A script's docstring, or else the comment at its top.
fn introduction(script: &Script) -> String {
    let docstring = script.python.as_ref().map(|python| python.docstring.trim());
    match docstring {
        Some(text) if !text.is_empty() => text.into(),
        _ => header(&script.code).trim().into(),
    }
}

/// The comment at the top of a file.
fn header(code: &str) -> String {
    let lines = code
        .lines()
        .map(str::trim)
        .skip_while(|line| line.is_empty() || line.starts_with("#!"));
    let comment = lines.take_while(|line| {
        line.starts_with(['#', '*']) || line.starts_with("//") || line.starts_with("/*")
    });
    let unmarked = comment.map(|line| {
        line.trim_start_matches(['#', '*', '/'])
            .trim_end_matches("*/")
    });
    unmarked
        .map(|line| line.strip_prefix(' ').unwrap_or(line))
        .collect::<Vec<_>>()
        .join("\n")
}

/// The first "Usage: …" in `code`, without the statements that print it. The usage may be on the line after that word.
fn usage_line(code: &str) -> Option<String> {
    let mut places = USAGE_WORDS
        .into_iter()
        .flat_map(|word| code.match_indices(word).take(4));
    places.find_map(|(start, word)| {
        let usage = usage_at_start(&code[start + word.len()..])?;
        Some(format!("{word} {}", text::shorten(&usage, 200)))
    })
}

fn usage_at_start(code: &str) -> Option<String> {
    const QUOTES: [char; 3] = ['"', '\'', '`'];
    let code = text::shorten(code, 1000).replace("\\n", "\n");
    let mut lines = code.lines();
    let mut usage = lines.next()?.split(QUOTES).next()?.trim();
    if usage.is_empty() {
        let next = lines.find(|line| !line.trim().is_empty())?;
        let is_printed = ["echo", "print", "console."]
            .iter()
            .any(|word| next.trim_start().starts_with(word));
        // Any other line that is not indented is code, and not a part of the text.
        if !is_printed && !next.starts_with([' ', '\t', '#', '/']) {
            return None;
        }
        usage = next.split(QUOTES).nth(usize::from(is_printed))?;
    }
    let usage = usage
        .split('\\')
        .next()?
        .trim_start_matches(['#', '*', '/'])
        .trim();
    (!usage.is_empty()).then(|| usage.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn usage_is_found_on_its_line_or_the_next_and_is_never_bare() {
        for code in [
            "print('Usage: a FILE')",
            "cat <<END\nUsage:\n  a FILE\nEND",
            "echo \"Usage:\"\n  echo \"  a FILE\"",
            "console.log('Usage:\\n  a FILE\\n')",
        ] {
            assert_eq!(usage_line(code).as_deref(), Some("Usage: a FILE"), "{code}");
        }
        assert_eq!(usage_line("echo 'Usage:'\necho ''"), None);
    }
}
