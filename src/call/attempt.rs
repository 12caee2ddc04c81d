//! One run of a skill's program.

use std::io;
use std::path::Path;
use std::pin::pin;

use sandbox_runner::{Call, Capture, Error, Scratch};
use serde_json::json;

use super::{CallResult, Request, verdict};
use crate::failure::{Code, Failure};
use crate::json::{self, Json};
use crate::skill::limits::Limit;
use crate::skill::units::Unit;
use crate::skill::{Skill, view};

/// How much of the end of stderr a result has.
const STDERR: usize = 8 << 10;
const MAX_METADATA: u64 = 16 << 10;

/// Returns the stdout of a program that exited with 0. What it used and logged goes into `result`.
pub async fn run(
    skill: &Skill,
    request: &Request,
    input: &Json,
    cancel: impl Future<Output = ()>,
    result: &mut CallResult,
) -> Result<Vec<u8>, Failure> {
    let (manifest, limits) = (&skill.source.manifest, &skill.granted.limits);
    let call = Call {
        argv: manifest
            .command
            .0
            .iter()
            .map(|word| word.0.clone().into())
            .collect(),
        env: skill.env.clone(),
        cwd: view::FOLDER.into(),
        files: vec![(view::CONTEXT.into(), context(skill, request, result).into())],
        timeout: limits.time(Limit::Timeout),
    };
    let stdin = format!("{input}\n");
    let capture = Capture {
        stdin: stdin.as_bytes(),
        stdout: limits.amount(Limit::Output) as usize,
        stderr: STDERR,
    };

    let mut cancel = pin!(cancel);
    let (running, pipes) = tokio::select! {
        biased;
        () = &mut cancel => return Err(Code::CANCELLED.because("the call was cancelled before the skill started")),
        started = skill.pool.start(&call) => started.map_err(verdict::not_run)?,
    };
    let (finished, captured) = match running.exchange(pipes, capture, cancel).await {
        Ok(ended) => ended,
        Err(error @ Error::Internal(_)) => {
            result.attempts += 1;
            return Err(verdict::cut_short(verdict::not_run(error), manifest));
        }
        Err(error) => return Err(verdict::not_run(error)),
    };
    if let Some(slot) = finished.slot {
        skill.pool.release(slot);
    }

    result.attempts += 1;
    result.note(&finished.outcome);
    result.stderr = log(&captured.stderr);
    match metadata(&finished.scratch) {
        Ok(metadata) => result.metadata = metadata,
        Err(reason) => result
            .warnings
            .push(format!("$SKILL_METADATA was left out: it {reason}")),
    }
    verdict::judge(skill, &finished.outcome, &captured.stdout)?;
    Ok(captured.stdout)
}

/// The content of `$SKILL_CONTEXT`. The caller is the operator, who holds every permission; a skill
/// is told only of those that it lists.
fn context(skill: &Skill, request: &Request, result: &CallResult) -> String {
    json::to_string(&json!({
        "execution_id": result.execution_id,
        "trace_id": result.trace_id,
        "session_id": null,
        "user_id": request.user,
        "permissions": skill.source.manifest.permissions,
        "retry_count": 0,
        "backoff_delay_ms": 0,
        "original_input_hash": result.input_hash,
        "idempotency_key": result.execution_id,
        "timeout_ms": skill.granted.limits.amount(Limit::Timeout),
    }))
}

/// The cut may fall inside a character, and a replacement character is longer than the byte that it
/// stands for.
fn log(stderr: &[u8]) -> String {
    let text = String::from_utf8_lossy(stderr);
    text[text.ceil_char_boundary(text.len().saturating_sub(STDERR))..].into()
}

fn metadata(scratch: &Scratch) -> Result<Option<Json>, String> {
    let bytes = match scratch.read(Path::new(view::METADATA), MAX_METADATA) {
        Ok(bytes) => bytes,
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        Err(error) if error.kind() == io::ErrorKind::FileTooLarge => {
            return Err(format!("is larger than {}", Unit::Size.show(MAX_METADATA)));
        }
        Err(error) => return Err(format!("cannot be read as a plain file: {error}")),
    };
    let metadata = Json::parse(&bytes, json::MAX_VALUES)?;
    metadata
        .is_object()
        .then_some(Some(metadata))
        .ok_or_else(|| "is not a JSON object".into())
}
