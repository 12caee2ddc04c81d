//! A failure, in a few lines for a person.

use bytesize::ByteSize;

use super::output::eprint_line;
use super::signals::{SIGNALED, Signals};
use crate::base::limits::{Limit, Limits};
use crate::base::text;
use crate::result::{CallResult, Code, Denied, Failure, Usage};

/// How much of the end of a message or a log is shown.
const MAX_LINES: usize = 6;
const MAX_LINE_BYTES: usize = 300;

/// Prints `error`, and returns its exit code.
pub fn fail(error: &Failure) -> u8 {
    failure(error, &[]);
    match Signals::current().and_then(Signals::caught) {
        Some(signal) if error.is(Code::CANCELLED) => SIGNALED + signal,
        _ => error.exit_code(),
    }
}

/// Prints what happened, then `facts`, then what to do.
pub fn failure(failure: &Failure, facts: &[String]) {
    let lines = if failure.source == crate::result::Source::Skill {
        eprint_line(&format!("sandbox: the skill failed with {}:", failure.code));
        let suggestion = failure.suggestion.as_deref().unwrap_or_default();
        [&quote(&failure.message), facts, &quote(suggestion)].concat()
    } else {
        eprint_line(&format!("sandbox: {failure}"));
        [facts, failure.suggestion.as_slice()].concat()
    };
    for line in lines {
        eprint_line(&format!("  {line}"));
    }
}

/// Lines that say what a call logged, what it was denied and what it used.
pub fn facts(result: &CallResult) -> Vec<String> {
    let repeats_stderr = |failure: &Failure| result.stderr.trim_end().ends_with(&failure.message);
    let mut facts = if result.error.as_ref().is_some_and(repeats_stderr) {
        Vec::new()
    } else {
        quote(&result.stderr)
    };
    facts.extend(denied(&result.denied));
    facts.extend(result.usage.map(|usage| used(usage, &result.limits)));
    facts
}

/// A line for what a call tried and was refused, and one for the paths that it may or may not have tried.
pub fn denied(all: &[Denied]) -> Vec<String> {
    let (paths, refused): (Vec<_>, Vec<_>) = all.iter().partition(|denied| denied.kind == "path");
    let one = |Denied { kind, name, flag }: &Denied| match flag {
        Some(flag) => format!("{kind} {name} ({flag})"),
        None => format!("{kind} {name}"),
    };
    let lists = [("Denied", refused), ("Withheld", paths)]
        .into_iter()
        .filter(|(_, list)| !list.is_empty());
    let lines = lists.map(|(label, list)| {
        format!(
            "{label}: {}.",
            Vec::from_iter(list.into_iter().map(one)).join(", ")
        )
    });
    lines.collect()
}

pub fn used(usage: Usage, limits: &Limits) -> String {
    let of_limit = |limit| {
        limits
            .get(limit)
            .map_or_else(String::new, |_| format!(" of {}", limits.show(limit)))
    };
    format!(
        "Used: memory {}{}, CPU {:.2}s{}.",
        ByteSize(usage.peak_memory_bytes)
            .to_string()
            .replace(' ', ""),
        of_limit(Limit::Memory),
        usage.cpu_ms / 1000.0,
        of_limit(Limit::Cpu),
    )
}

/// The last lines of a skill's text, marked so that none can pass for the sandbox's own.
fn quote(text: &str) -> Vec<String> {
    let lines: Vec<_> = text
        .lines()
        .filter(|line| !line.trim().is_empty())
        .collect();
    let last = lines[lines.len().saturating_sub(MAX_LINES)..].iter();
    last.map(|line| {
        format!(
            "| {}",
            text::shorten(&line.replace('\t', "    "), MAX_LINE_BYTES)
        )
    })
    .collect()
}
