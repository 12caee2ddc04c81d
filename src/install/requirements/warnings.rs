//! Whether the words before a command in SKILL.md warn against running it.

use std::sync::LazyLock;

use regex::Regex;

static WARNING: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"\b(do not|don't|never|avoid|instead of|rather than)"));
/// Phrases that have such a word, and warn of nothing.
static HARMLESS: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"\b((if|unless|when) you (do not|don't|never)|(do not|don't|never) forget|to avoid)")
});
/// "Use uv rather than pip:" recommends its block, so only a warning that points at the block counts.
static BLOCK_WARNING: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"\b(do not|don't|never|avoid|instead of)( (run|running|use|using|do|doing))?( (this|these|the following)( commands?)?)?$",
    )
});

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("it is constant")
}

/// `lead` is the text of a sentence up to a span of code.
pub fn is_against_span(lead: &str) -> bool {
    WARNING.is_match(&last_clause(lead))
}

/// Whether the text between two spans only makes a list of them, so that a warning holds for both.
pub fn continues(between: &str) -> bool {
    ["", "or", "and", "nor"].contains(&between.trim_matches([',', ' ']))
}

/// `line` is the last one before a block of code.
pub fn is_against_block(line: &str) -> bool {
    BLOCK_WARNING.is_match(&last_clause(line))
}

/// In lower case, and without its harmless phrases.
fn last_clause(text: &str) -> String {
    let text = text
        .to_lowercase()
        .replace(['*', '_'], "")
        .replace('’', "'");
    let mut clauses = text
        .trim_end_matches([':', ' '])
        .rsplit(['.', ',', ';', ':']);
    HARMLESS
        .replace_all(clauses.next().unwrap_or_default(), "")
        .into()
}
