//! Holds a call's input and output to the skill's schemas.

use std::borrow::Cow;
use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::attempt::Exit;
use super::files::inputs::{self, Files};
use super::files::out_folder::OutFolder;
use super::invocation::Invocation;
use super::progress::Call;
use super::{CallResult, Request};
use crate::failure::{Code, Failure};
use crate::json::{self, Json, Part};
use crate::mask::Mask;
use crate::skill::Skill;
use crate::skill::limits::Limit;
use crate::skill::manifest::Format;
use crate::skill::schema::Problem;
use crate::skill::units::Unit;
use crate::text;

/// How many problems a message spells out. The details have them all.
const IN_MESSAGE: usize = 5;
/// How much of an output that is not JSON is quoted.
const QUOTED: usize = 200;
/// How much of a field goes into the audit log.
const AUDITED: usize = 256;

/// The input as the skill will get it.
pub struct Input {
    pub(super) document: Json,
    pub(super) files: Files,
    pub(super) invocation: Invocation,
    pub(super) out: Option<OutFolder>,
}

impl Input {
    pub(super) async fn check(skill: &Skill, call: &mut Call<'_>) -> Result<Self, Failure> {
        let document = parse_input(&call.request.input)?;
        call.record.fields = audited(skill, &document);
        let mut input = Self::new(skill, call.request, document)?;
        call.record.fields = audited(skill, &input.document);
        call.result.input_hash = Some(
            call.unless_cancelled(input.files.hash(skill, &input.document))
                .await?,
        );
        input.out = call
            .request
            .out
            .as_ref()
            .map(|path| OutFolder::open(path, skill))
            .transpose()?;
        Ok(input)
    }

    /// Moves the files that another call made to the folder that this one has for them.
    pub(super) fn save_files(&self, result: &mut CallResult) {
        for (file, out) in result
            .files
            .iter_mut()
            .filter_map(|file| Some((file, self.out.as_ref()?)))
        {
            let Some(Ok(content)) = file
                .base64
                .as_ref()
                .map(|content| BASE64_STANDARD.decode(content))
            else {
                continue;
            };
            match out.save(&file.name, &content, file.executable) {
                Ok(path) => (file.base64, file.path) = (None, Some(path.to_string_lossy().into())),
                Err(error) => result.warnings.push(format!(
                    "{:?} is in the result, as it could not be written: {error}",
                    file.name
                )),
            }
        }
    }

    /// `document` is the request's.
    pub fn new(skill: &Skill, request: &Request, mut document: Json) -> Result<Self, Failure> {
        inputs::reserve(skill, request, &mut document)?;
        let files = conform(skill, request, &mut document);
        let files = files.map_err(|problems| mismatch(Code::INVALID_INPUT, "input", &problems))?;
        files.put_paths(&mut document, "");
        Ok(Self {
            invocation: Invocation::new(skill, &document, "")?,
            document,
            files,
            out: None,
        })
    }
}

pub fn parse_input(bytes: &[u8]) -> Result<Json, Failure> {
    let invalid = |reason| Code::INVALID_INPUT.because(format!("the input {reason}"));
    if bytes.len() > Request::MAX_INPUT {
        return Err(invalid(format!(
            "is larger than {}",
            Unit::Size.show(Request::MAX_INPUT as u64)
        )));
    }
    let is_blank = bytes.len() < 64 && text::decode(bytes).is_ok_and(|text| text.trim().is_empty());
    Json::parse(if is_blank { b"{}" } else { bytes }, json::MAX_VALUES).map_err(invalid)
}

/// The fields that the operator wants in the audit log, as text.
fn audited(skill: &Skill, input: &Json) -> BTreeMap<String, String> {
    let names = skill
        .published
        .iter()
        .flat_map(|published| &published.terms.audit_fields);
    let found =
        names.filter_map(|name| Some((name, name.split('.').try_fold(input.part(), Part::get)?)));
    found
        .map(|(name, part)| (name.clone(), text::shorten(&part.text(), AUDITED).into()))
        .collect()
}

fn conform(skill: &Skill, request: &Request, input: &mut Json) -> Result<Files, Vec<Problem>> {
    if let Some(schema) = &skill.input {
        schema
            .fill_defaults(input)
            .map_err(|problem| vec![problem])?;
    }
    let files = Files::gather(skill, request, input).map_err(|problem| vec![problem])?;
    if let Some(schema) = &skill.input {
        schema.check(input)?;
    }
    Ok(files)
}

/// The payload of a skill whose exit means success.
pub(super) fn output(
    skill: &Skill,
    exit: &Exit,
    mask: &Mask,
    warnings: &mut Vec<String>,
) -> Result<Json, Failure> {
    check_output(skill, exit, warnings).map_err(|failure| {
        // A complaint quotes the output, and may cut a secret in two.
        let stdout = mask.document(&exit.stdout);
        if stdout == exit.stdout {
            return failure;
        }
        let masked = check_output(skill, &Exit { stdout, ..*exit }, &mut Vec::new());
        masked.err().unwrap_or_else(|| {
            Code::INVALID_OUTPUT.because("the output is not valid where it holds a secret")
        })
    })
}

fn check_output(skill: &Skill, exit: &Exit, warnings: &mut Vec<String>) -> Result<Json, Failure> {
    let output = match skill.source.manifest.output.format {
        Format::Json => json_output(skill, exit)?,
        Format::Text => {
            let text = String::from_utf8_lossy(&exit.stdout);
            if let Cow::Owned(_) = text {
                warnings.push("stdout is not UTF-8, and the text has U+FFFD for its bad bytes; binary output belongs in $SKILL_OUT".into());
            }
            Json::new(json!({"text": text, "exit_code": exit.code}))
        }
    };
    if let Some(schema) = &skill.output {
        let checked = schema.check(&output);
        checked.map_err(|problems| mismatch(Code::INVALID_OUTPUT, "output", &problems))?;
    }
    Ok(output)
}

fn json_output(skill: &Skill, Exit { code, stdout }: &Exit) -> Result<Json, Failure> {
    parse_stdout(skill, stdout).map_err(|reason| {
        let start = String::from_utf8_lossy(&stdout[..stdout.len().min(2 * QUOTED)]);
        let start = text::shorten(&start, QUOTED);
        let message = match stdout.trim_ascii() {
            b"" => format!("the skill exited with {code} and printed nothing"),
            _ => format!("the output {reason}; it begins {start:?}"),
        };
        let failure = Code::INVALID_OUTPUT
            .because(message)
            .detail("output_start", start);
        failure.suggest(
            "A skill must print exactly one JSON document, with logs and banners on stderr, unless its manifest has output.format = \"text\".",
        )
    })
}

/// An operator who allows more output allows more values in it.
pub fn parse_stdout(skill: &Skill, stdout: &[u8]) -> Result<Json, String> {
    let in_proportion = skill.granted.limits.amount(Limit::Output) as usize / 16;
    Json::parse(stdout, json::MAX_VALUES.max(in_proportion))
}

pub fn mismatch(code: Code, what: &str, problems: &[Problem]) -> Failure {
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
