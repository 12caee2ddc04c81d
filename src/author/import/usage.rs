//! What a script says of its own use, for the model or the person who will call it.

use super::scripts::Script;
use crate::base::text;

const MAX_HEADER: usize = 1500;
const MAX_ARGUMENTS: usize = 4000;

/// Describes `script` in paragraphs of plain text, from its docstring or header and its arguments.
pub fn describe(script: &Script) -> Vec<String> {
    let docstring = script
        .python
        .as_ref()
        .map(|python| python.docstring.clone());
    let header = docstring
        .filter(|text| !text.trim().is_empty())
        .unwrap_or_else(|| header(&script.code));
    let mut paragraphs = vec![text::shorten(header.trim(), MAX_HEADER).into_owned()];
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

/// The first "Usage: …" in `code`, without the end of the statement that prints it.
fn usage_line(code: &str) -> Option<String> {
    let start = ["Usage:", "usage:", "USAGE:"]
        .into_iter()
        .find_map(|word| code.find(word))?;
    let line = code[start..].split(['\n', '"', '\'', '`', '\\']).next()?;
    Some(text::shorten(line.trim(), 200).into())
}
