//! Validates a call's input and output against the skill's schemas.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::json;

use super::request::Request;
use crate::base::json::{self, Flaw, Json, JsonRef, Refusal};
use crate::base::limits::Limit;
use crate::base::mask::Mask;
use crate::base::sync::offload_if_large;
use crate::base::text;
use crate::base::units::Unit;
use crate::exec::{Definition, Input, Output, output_advice};
use crate::manifest::skill_toml::Format;
use crate::registry::Skill;
use crate::result::{Code, Failure};
use crate::schema::mismatch;

/// How much of an output that is not JSON is quoted.
const MAX_QUOTED_BYTES: usize = 200;
/// How much of a field goes into the audit log.
const MAX_AUDIT_FIELD_BYTES: usize = 256;

pub struct CheckedInput {
    /// The fields that go into the audit log. A refused input has them too, if it is JSON.
    pub audit_fields: BTreeMap<String, String>,
    pub input: Result<Input, Failure>,
}

pub struct CheckedOutput {
    pub payload: Result<Json, Failure>,
    pub warnings: Vec<String>,
}

pub async fn check_input(skill: &Skill, request: &Request) -> CheckedInput {
    let skill = skill.clone();
    let bytes = request.input.clone();
    let host_files = request.files.clone();
    offload_if_large(bytes.len(), move || {
        let mut audit_fields = BTreeMap::new();
        let input = parse_input(&bytes).and_then(|document| {
            audit_fields = audited(&skill.definition, &document);
            let input = conform(&skill, &host_files, document)?;
            // Read the fields again, now that defaults are filled in.
            audit_fields = audited(&skill.definition, &input.document);
            Ok(input)
        });
        CheckedInput {
            audit_fields,
            input,
        }
    })
    .await
}

/// The input's hash. The host's files that it names are read within the skill's timeout, and what is left of that is
/// returned if they took a noticeable part.
pub async fn hash_input(
    skill: &Definition,
    input: &Input,
    request: &Request,
) -> Result<(String, Option<Duration>), Failure> {
    let limits = &skill.granted.limits;
    let timeout = match limits.time(Limit::Timeout) {
        Some(timeout) if !request.files.is_empty() => timeout,
        _ => return Ok((input.hash(skill).await?, None)),
    };
    let began = Instant::now();
    let hash = tokio::time::timeout(timeout, input.hash(skill)).await.map_err(|_| {
        let amount = limits.show(Limit::Timeout);
        Code::TIMEOUT
            .because(format!("reading the files of --file took more than {amount}, so the skill did not start"))
            .suggest("They are read once, for the input's hash. Raise --timeout, or use --allow-read, which reads nothing.")
            .detail("limit", amount)
    })??;
    let spent = began.elapsed();
    Ok((
        hash,
        (spent > timeout / 20).then(|| timeout.saturating_sub(spent)),
    ))
}

/// Checks `document` against the skill's schema, and then against what its executor can be given.
pub fn conform(
    skill: &Skill,
    host_files: &[(String, PathBuf)],
    document: Json,
) -> Result<Input, Failure> {
    let input = Input::new(&skill.definition, host_files, document)?;
    skill.check_input(&input)?;
    Ok(input)
}

/// A blank input means `{}`.
pub fn parse_input(bytes: &[u8]) -> Result<Json, Failure> {
    let invalid = |reason| Code::INVALID_INPUT.because(format!("the input {reason}"));
    if bytes.len() > Request::MAX_INPUT {
        return Err(invalid(format!(
            "is larger than {}",
            Unit::Size.show(Request::MAX_INPUT as u64)
        )));
    }
    let bytes = if text::is_blank(bytes) { b"{}" } else { bytes };
    Json::parse(bytes, json::MAX_VALUES).map_err(invalid)
}

/// The fields that the operator wants in the audit log, as text.
fn audited(skill: &Definition, input: &Json) -> BTreeMap<String, String> {
    let names = skill
        .published
        .iter()
        .flat_map(|published| &published.terms.audit_fields);
    let found = names
        .filter_map(|name| Some((name, name.split('.').try_fold(input.root(), JsonRef::get)?)));
    found
        .map(|(name, part)| {
            (
                name.clone(),
                text::shorten(&part.text(), MAX_AUDIT_FIELD_BYTES).into(),
            )
        })
        .collect()
}

/// The payload of a skill that reported success, with secrets masked.
pub async fn check_output(skill: &Arc<Definition>, output: Output, mask: Mask) -> CheckedOutput {
    let skill = Arc::clone(skill);
    offload_if_large(output.bytes.len(), move || {
        let mut warnings = Vec::new();
        if skill.manifest().output.format == Format::Text && str::from_utf8(&output.bytes).is_err() {
            warnings.push("stdout is not UTF-8, and the text has U+FFFD for its bad bytes; binary output belongs in $SKILL_OUT".into());
        }
        let mut payload = payload(&skill, &output).map_err(|failure| without_secrets(failure, &skill, &output, &mask));
        if let Some(masked) = payload.as_ref().ok().and_then(|payload| mask.json(payload)) {
            payload = Ok(masked);
            warnings.push("a secret was masked in the payload".into());
        }
        CheckedOutput { payload, warnings }
    })
    .await
}

/// A failure quotes the output, and may cut a secret in two where a mask would not find it. So the failure that is
/// given is that of the masked output.
fn without_secrets(failure: Failure, skill: &Definition, output: &Output, mask: &Mask) -> Failure {
    let bytes = mask.document(&output.bytes);
    if bytes == output.bytes {
        return failure;
    }
    let masked = payload(
        skill,
        &Output {
            bytes,
            exit_code: output.exit_code,
            commit: None,
        },
    );
    masked.err().unwrap_or_else(|| {
        Code::INVALID_OUTPUT.because("the output is not valid where it holds a secret")
    })
}

fn payload(skill: &Definition, output: &Output) -> Result<Json, Failure> {
    let payload = match skill.manifest().output.format {
        Format::Json => json_output(skill, output)?,
        Format::Text => Json::new(json!({
            "text": String::from_utf8_lossy(&output.bytes),
            "exit_code": output.exit_code,
        })),
    };
    if let Some(schema) = &skill.output {
        let checked = schema.check(&payload);
        checked.map_err(|problems| mismatch(Code::INVALID_OUTPUT, "output", &problems))?;
    }
    Ok(payload)
}

fn json_output(
    skill: &Definition,
    Output {
        bytes: stdout,
        exit_code: code,
        ..
    }: &Output,
) -> Result<Json, Failure> {
    skill
        .parse_output(stdout)
        .map_err(|Refusal { flaw, reason }| {
            let start = String::from_utf8_lossy(&stdout[..stdout.len().min(2 * MAX_QUOTED_BYTES)]);
            let start = text::shorten(&start, MAX_QUOTED_BYTES);
            let message = match flaw {
                Flaw::Blank => format!("the skill exited with {code} and printed nothing"),
                _ => format!("the output {reason}; it begins {start:?}"),
            };
            let failure = Code::INVALID_OUTPUT
                .because(message)
                .detail("output_start", start);
            failure.suggest(output_advice(flaw))
        })
}
