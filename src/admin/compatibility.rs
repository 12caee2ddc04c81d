//! Whether a new version of a skill still serves the callers of an old one.

use crate::author::cases;
use crate::base::text;
use crate::manifest::Source;
use crate::pipeline::contract;
use crate::registry::Skill;
use crate::result::Failure;
use crate::schema::change::{self, Side};

/// Compares the two versions' schemas and output formats, and validates the old test cases' inputs against `new`.
pub fn breaking_changes(old: &Source, new: &Skill) -> Result<Vec<String>, Failure> {
    let old_input = old.input_schema()?;
    let mut breaks = change::breaking_changes(
        Side::Input,
        old_input.as_ref(),
        new.definition.input.as_ref(),
    );
    breaks.extend(change::breaking_changes(
        Side::Output,
        old.output_schema()?.as_ref(),
        new.definition.output.as_ref(),
    ));
    if old.manifest.output.format != new.definition.source.manifest.output.format {
        breaks.push("the output has another format".into());
    }
    // Test cases that cannot be read promised callers nothing, so they are skipped.
    for case in cases::read(old)
        .unwrap_or_default()
        .into_iter()
        .filter(|case| !case.expected.may_be_refused())
    {
        let Ok(input) = contract::parse_input(case.input.as_bytes()) else {
            continue;
        };
        let was_valid = || {
            let mut input = input.clone();
            !old.manifest.input.files.is_empty()
                || old_input.as_ref().is_none_or(|schema| {
                    schema.fill_defaults(&mut input).is_ok() && schema.check(&input).is_ok()
                })
        };
        if let Err(refusal) = contract::conform(new, &[], input.clone())
            && was_valid()
        {
            breaks.push(format!(
                "the test {:?} is refused ({})",
                text::shorten(&case.name, 80),
                text::shorten(&refusal.message, 200)
            ));
        }
    }
    Ok(breaks)
}
