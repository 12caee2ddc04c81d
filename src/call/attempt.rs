//! One run of a skill's program.

use std::io;
use std::path::Path;
use std::pin::pin;

use sandbox_runner::{Call, Capture, Captured, Error, Pipes, Running, Scratch};
use serde_json::json;

use super::files::inputs::Files;
use super::files::out_folder::OutFolder;
use super::files::outputs;
use super::invocation::Invocation;
use super::{CallResult, Request, unless, verdict};
use crate::failure::{Code, Failure, Source};
use crate::json::{self, Json};
use crate::skill::limits::Limit;
use crate::skill::units::Unit;
use crate::skill::{Skill, view};
use crate::text;

/// How much of the end of stderr a result has.
const STDERR: usize = 8 << 10;
const MAX_METADATA: u64 = 16 << 10;

pub struct Attempt<'a> {
    pub skill: &'a Skill,
    pub request: &'a Request,
    pub invocation: Invocation,
    pub files: Files,
    pub out: Option<OutFolder>,
}

/// An exit that means success.
pub struct Exit {
    pub code: i32,
    pub stdout: Vec<u8>,
}

impl Attempt<'_> {
    /// What the program used, logged and left goes into `result`.
    pub async fn run(
        mut self,
        cancel: impl Future<Output = ()>,
        result: &mut CallResult,
    ) -> Result<Exit, Failure> {
        let (skill, mut cancel) = (self.skill, pin!(cancel));
        let call = self.call(result)?;
        let (running, pipes) = unless(&mut cancel, self.start(&call)).await?;
        let capture = Capture {
            stdin: self.invocation.stdin.as_bytes(),
            stdout: skill.granted.limits.amount(Limit::Output) as usize,
            stderr: STDERR,
        };
        let (finished, Captured { stdout, stderr }) =
            match running.exchange(pipes, capture, cancel).await {
                Ok(ended) => ended,
                Err(error @ Error::Internal(_)) => {
                    result.attempts += 1;
                    return Err(verdict::cut_short(
                        verdict::not_run(error),
                        &skill.source.manifest,
                    ));
                }
                Err(error) => return Err(verdict::not_run(error)),
            };
        // A slot with this call's host files in it must serve no other.
        if let Some(slot) = finished.slot.filter(|_| self.files.host.is_empty()) {
            skill.pool.release(slot);
        }

        result.attempts += 1;
        result.note(&finished.outcome);
        // A replacement character is longer than the byte that it stands for.
        result.stderr = text::tail(&String::from_utf8_lossy(&stderr), STDERR).into();
        match metadata(&finished.scratch) {
            Ok(metadata) => result.metadata = metadata,
            Err(reason) => result
                .warnings
                .push(format!("$SKILL_METADATA was left out: it {reason}")),
        }
        let judged = verdict::judge(skill, &finished.outcome, &stdout, &result.stderr);
        if judged
            .as_ref()
            .err()
            .is_none_or(|failure| failure.source == Source::Skill)
        {
            let collected = outputs::collect(
                skill,
                &finished.scratch,
                stdout.len(),
                self.out.as_ref(),
                result,
            );
            collected.map_err(|failure| verdict::cut_short(failure, &skill.source.manifest))?;
        }
        Ok(Exit {
            code: judged?,
            stdout,
        })
    }

    fn call(&mut self, result: &CallResult) -> Result<Call, Failure> {
        let skill = self.skill;
        let start = skill
            .start
            .as_ref()
            .map_err(|cause| verdict::not_run(Error::Program(cause.clone())))?;
        let cwd = if skill.source.manifest.output.cwd {
            view::CWD
        } else {
            view::FOLDER
        };
        Ok(Call {
            argv: start
                .iter()
                .chain(&self.invocation.arguments)
                .map(Into::into)
                .collect(),
            env: skill.env.clone(),
            cwd: cwd.into(),
            files: vec![(
                view::CONTEXT.into(),
                context(skill, self.request, result).into(),
            )],
            inputs: std::mem::take(&mut self.files.inline),
            timeout: skill.granted.limits.time(Limit::Timeout),
        })
    }

    async fn start(&self, call: &Call) -> Result<(Running, Pipes), Failure> {
        let Skill { pool, layout, .. } = self.skill;
        if self.files.host.is_empty() {
            return pool.start(call).await.map_err(verdict::not_run);
        }
        let view = layout.with_files(&self.files.host);
        let view = view.map_err(|message| Code::INVALID_INPUT.because(message))?;
        pool.start_apart(view, call).await.map_err(verdict::not_run)
    }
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
