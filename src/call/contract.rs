//! Holds a call's input and output to the skill's schemas.

use serde_json::json;

use super::Request;
use crate::failure::{Code, Failure};
use crate::json::{self, Json};
use crate::skill::Skill;
use crate::skill::limits::Limit;
use crate::skill::schema::Problem;
use crate::skill::units::Unit;
use crate::text;

/// How many problems a message spells out. The details have them all.
const IN_MESSAGE: usize = 5;
/// How much of an output that is not JSON is quoted.
const QUOTED: usize = 200;

/// The input as the skill will get it.
pub fn input(skill: &Skill, bytes: &[u8]) -> Result<Json, Failure> {
    let invalid = |reason| Code::INVALID_INPUT.because(format!("the input {reason}"));
    if bytes.len() > Request::MAX_INPUT {
        return Err(invalid(format!(
            "is larger than {}",
            Unit::Size.show(Request::MAX_INPUT as u64)
        )));
    }
    let is_blank = bytes.len() < 64 && text::decode(bytes).is_ok_and(|text| text.trim().is_empty());
    let mut input =
        Json::parse(if is_blank { b"{}" } else { bytes }, json::MAX_VALUES).map_err(invalid)?;
    if let Some(schema) = &skill.input {
        let checked = schema
            .fill_defaults(&mut input)
            .map_err(|problem| vec![problem]);
        let checked = checked.and_then(|()| schema.check(&input));
        checked.map_err(|problems| mismatch(Code::INVALID_INPUT, "input", &problems))?;
    }
    Ok(input)
}

/// The payload of a skill that exited with 0.
pub fn output(skill: &Skill, stdout: &[u8]) -> Result<Json, Failure> {
    let output = parse_stdout(skill, stdout).map_err(|reason| {
        let start = String::from_utf8_lossy(&stdout[..stdout.len().min(2 * QUOTED)]);
        let start = text::shorten(&start, QUOTED);
        let message = match stdout.trim_ascii() {
            b"" => "the skill exited with 0 and printed nothing".into(),
            _ => format!("the output {reason}; it begins {start:?}"),
        };
        let failure = Code::INVALID_OUTPUT
            .because(message)
            .detail("output_start", start);
        failure.suggest(
            "A skill must print exactly one JSON document. Logs and banners belong on stderr.",
        )
    })?;
    if let Some(schema) = &skill.output {
        schema
            .check(&output)
            .map_err(|problems| mismatch(Code::INVALID_OUTPUT, "output", &problems))?;
    }
    Ok(output)
}

/// An operator who allows more output allows more values in it.
pub fn parse_stdout(skill: &Skill, stdout: &[u8]) -> Result<Json, String> {
    let in_proportion = skill.granted.limits.amount(Limit::Output) as usize / 16;
    Json::parse(stdout, json::MAX_VALUES.max(in_proportion))
}

fn mismatch(code: Code, what: &str, problems: &[Problem]) -> Failure {
    let mut listed: Vec<_> = problems
        .iter()
        .take(IN_MESSAGE)
        .map(Problem::to_string)
        .collect();
    if problems.len() > IN_MESSAGE {
        listed.push("and more".into());
    }
    code.because(format!("the {what} is not valid: {}", listed.join("; ")))
        .detail("fields", json!(problems))
}
