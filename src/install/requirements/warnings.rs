//! Whether the words before a command in SKILL.md warn against running it.

use std::sync::LazyLock;

use regex::Regex;

static WARNING: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"\b(do not|don't|never|avoid|instead of|rather than)"));
/// Clauses that have such a word, and still recommend what follows.
static RECOMMENDATION: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^\W*(if|unless|when|to avoid)\b|\b(do not|don't|never) forget"));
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
    let clause = last_clause(lead);
    WARNING.is_match(&clause) && !RECOMMENDATION.is_match(&clause)
}

/// Whether the text between two spans only makes a list of them, so that a warning holds for both.
pub fn continues(between: &str) -> bool {
    ["", "or", "and", "nor"].contains(&between.trim_matches([',', ' ']))
}

/// `line` is the last one before a block of code.
pub fn is_against_block(line: &str) -> bool {
    let clause = last_clause(line);
    BLOCK_WARNING.is_match(&clause) && !RECOMMENDATION.is_match(&clause)
}

fn last_clause(text: &str) -> String {
    let text = text
        .to_lowercase()
        .replace(['*', '_'], "")
        .replace('’', "'");
    let mut clauses = text
        .trim_end_matches([':', ' '])
        .rsplit(['.', ',', ';', ':']);
    clauses.next().unwrap_or_default().into()
}
