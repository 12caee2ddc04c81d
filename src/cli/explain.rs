//! A failure, in a few lines for a person.

use bytesize::ByteSize;

use super::say;
use crate::base::limits::{Limit, Limits};
use crate::base::text;
use crate::result::{CallResult, Denied, Failure, Usage};

/// How much of the end of a message or a log is shown.
const LINES: usize = 6;
const LINE_BYTES: usize = 300;

/// What happened, then `facts`, then what to do.
pub fn failure(failure: &Failure, facts: &[String]) {
    let lines = if failure.source == crate::result::Source::Skill {
        say(&format!("sandbox: the skill failed with {}:", failure.code));
        let suggestion = failure.suggestion.as_deref().unwrap_or_default();
        [&quote(&failure.message), facts, &quote(suggestion)].concat()
    } else {
        say(&format!("sandbox: {failure}"));
        [facts, failure.suggestion.as_slice()].concat()
    };
    for line in lines {
        say(&format!("  {line}"));
    }
}

/// What a call logged, was denied and used.
pub fn facts(result: &CallResult) -> Vec<String> {
    let told = |failure: &Failure| result.stderr.trim_end().ends_with(&failure.message);
    let mut facts = if result.error.as_ref().is_some_and(told) {
        Vec::new()
    } else {
        quote(&result.stderr)
    };
    facts.extend(denied(&result.denied));
    facts.extend(result.usage.map(|usage| used(usage, &result.limits)));
    facts
}

pub fn denied(all: &[Denied]) -> Option<String> {
    let one = |Denied { kind, name, flag }: &Denied| {
        format!(
            "{kind} {name}{}",
            flag.as_ref()
                .map_or(String::new(), |flag| format!(" ({flag})"))
        )
    };
    (!all.is_empty()).then(|| {
        format!(
            "Denied: {}.",
            all.iter().map(one).collect::<Vec<_>>().join(", ")
        )
    })
}

pub fn used(usage: Usage, limits: &Limits) -> String {
    let of = |limit| {
        limits
            .get(limit)
            .map_or_else(String::new, |_| format!(" of {}", limits.show(limit)))
    };
    format!(
        "Used: memory {}{}, CPU {:.2}s{}.",
        ByteSize(usage.peak_memory_bytes)
            .to_string()
            .replace(' ', ""),
        of(Limit::Memory),
        usage.cpu_ms / 1000.0,
        of(Limit::Cpu),
    )
}

/// The last lines of a skill's text, marked so that none can pass for ours.
fn quote(text: &str) -> Vec<String> {
    let lines: Vec<_> = text
        .lines()
        .filter(|line| !line.trim().is_empty())
        .collect();
    let last = lines[lines.len().saturating_sub(LINES)..].iter();
    last.map(|line| {
        format!(
            "| {}",
            text::shorten(&line.replace('\t', "    "), LINE_BYTES)
        )
    })
    .collect()
}
