//! One run of a skill's program.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::time::Duration;

use sandbox_runner::{
    Call, Capture, Captured, Ending, Error, Extras, Finished, Pipes, Resource, Running, Scratch,
    Unstartable,
};
use serde::Serialize;
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::mpsc::Receiver;
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use super::api::{Api, Served};
use super::contract::Input;
use super::files::outputs;
use super::files::state::State;
use super::invocation::Invocation;
use super::retry::Turn;
use super::{progress, verdict};
use crate::broker::{Provision, Question};
use crate::failure::{Code, Failure, Source};
use crate::json::{self, Json};
use crate::mask::Mask;
use crate::skill::limits::Limit;
use crate::skill::units::Unit;
use crate::skill::{Program, Skill, environment, view};
use crate::{clock, text};

/// How much of the end of stderr a result has.
const STDERR: usize = 8 << 10;
const MAX_METADATA: u64 = 16 << 10;

pub struct Attempt<'a> {
    pub skill: &'a Skill,
    pub program: &'a Program,
    pub input: &'a mut Input,
    pub state: Option<State>,
    pub provision: &'a Provision,
    pub api: Option<(Api<'a>, Receiver<Question>)>,
    /// How long it waits for its devices.
    pub patience: Option<Duration>,
    pub turn: Turn,
}

/// An exit that means success.
pub struct Exit {
    pub code: i32,
    pub stdout: Vec<u8>,
}

/// The content of `$SKILL_CONTEXT`.
#[derive(Serialize)]
struct Context<'a> {
    execution_id: &'a str,
    trace_id: &'a str,
    session_id: &'a Option<String>,
    user_id: &'a Option<String>,
    /// Of its caller's, a skill is told only those that it needs.
    permissions: BTreeSet<&'a String>,
    retry_count: u32,
    backoff_delay_ms: u64,
    original_input_hash: &'a Option<String>,
    idempotency_key: &'a str,
    timeout_ms: u64,
}

impl Attempt<'_> {
    /// What the program used, logged and left goes into the call's result.
    pub async fn run(mut self, call: &mut progress::Call<'_>) -> Result<Exit, Failure> {
        let (skill, own) = (self.skill, self.skill.granted.limits.time(Limit::Timeout));
        let shorter = call
            .request
            .nesting
            .time_left()
            .filter(|left| own.is_none_or(|own| *left < own));
        let context = self.context(call, shorter.or(own).unwrap_or_default());
        let (running, mut pipes) = call.unless_cancelled(self.start(&context)).await?;
        call.warmth.push(running.warmth);
        if let Some(ending) = &running.forerunner {
            let why = verdict::stopped(ending, &skill.granted)
                .map_or("it was killed by a signal".into(), |failure| {
                    failure.to_string()
                });
            call.result.warnings.push(format!("prestart is off until the skill is loaded again, as its program was ended while it waited: {why}"));
        }
        let (cancel, result) = (&call.cancel, &mut call.result);
        let end = shorter.map(|time| Instant::now() + time);
        let stop = async {
            _ = cancel.run_until_cancelled(clock::until(end)).await;
        };
        self.provision.open(&mut pipes);
        let mask = &self.provision.mask;
        let capture = Capture {
            stdin: self.input.invocation.stdin.as_bytes(),
            stdout: skill.granted.limits.amount(Limit::Output) as usize,
            // Enough more that a secret which is cut short lies before the part that is kept.
            stderr: STDERR + mask.longest(),
        };
        let exchange = running.exchange(pipes, capture, stop);
        let (ended, served) = match self.api.take() {
            None => (exchange.await, Served::default()),
            Some((mut api, questions)) => {
                api.request.nesting.end_within(shorter);
                let over = cancel.child_token();
                let exchange = async { (exchange.await, over.cancel()).0 };
                tokio::join!(exchange, Box::pin(api.serve(questions, &over)))
            }
        };
        let (mut finished, Captured { stdout, stderr }) = match ended {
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
        let is_reused = finished.slot.is_some();
        if let Some(slot) = finished.slot.take() {
            self.program.pool.release(slot);
        }

        let passed = shorter
            .filter(|_| finished.outcome.ending == Ending::Cancelled && !cancel.is_cancelled());
        // However it ended then, that may have been for want of what its caller left it.
        let is_late = end
            .into_iter()
            .chain(call.request.nesting.deadline)
            .any(|end| end <= Instant::now());
        call.cut_short = is_late || (served.hit_a_bound && call.request.nesting.lender.is_some());
        result.attempts += 1;
        self.keep_state(&mut finished, &mut result.warnings);
        result.note(&finished);
        result.denied.extend(served.denied);
        if let Some(traffic) = self.provision.close().await {
            result.note_traffic(traffic);
        }
        // A replacement character is longer than the byte that it stands for.
        result.stderr = text::tail(&String::from_utf8_lossy(&mask.bytes(&stderr)), STDERR).into();
        match metadata(&finished.scratch, mask) {
            Ok(metadata) => result.metadata = metadata,
            Err(reason) => result
                .warnings
                .push(format!("$SKILL_METADATA was left out: it {reason}")),
        }
        let judged = verdict::judge(
            skill,
            &finished.outcome,
            || mask.document(&stdout),
            &result.stderr,
        );
        let judged = judged.map_err(|failure| match passed {
            Some(time) => verdict::out_of_lent_time(time, &skill.source.manifest),
            None => verdict::with_denied(failure, &result.denied),
        });
        let is_final = |failure: &Failure| self.turn.is_last || !failure.retryable;
        if judged
            .as_ref()
            .err()
            .is_none_or(|failure| failure.source == Source::Skill && is_final(failure))
        {
            let collected = outputs::collect(
                skill,
                &finished.scratch,
                stdout.len(),
                self.input.out.as_ref(),
                result,
            );
            collected.map_err(|failure| verdict::cut_short(failure, &skill.source.manifest))?;
        }
        if is_reused {
            let_go(finished.scratch);
        }
        Ok(Exit {
            code: judged?,
            stdout,
        })
    }

    async fn start(&mut self, context: &str) -> Result<(Running, Pipes), Failure> {
        let (Skill { layout, .. }, Program { pool, start }) = (self.skill, self.program);
        start
            .as_ref()
            .map_err(|cause| verdict::not_run(Error::Program(cause.clone())))?;
        let view =
            (!self.input.files.host.is_empty()).then(|| layout.with_files(&self.input.files.host));
        let inputs = std::mem::take(&mut self.input.files.inline);
        let extras = Extras {
            view: view
                .transpose()
                .map_err(|message| Code::INVALID_INPUT.because(message))?,
            inputs: &inputs,
            patience: self.patience,
        };
        let started = pool.start(extras, |root| self.call(root, context)).await;
        self.input.files.inline = inputs;
        started.map_err(verdict::not_run)
    }

    /// The call for a sandbox whose private folders are under `root`.
    fn call(&mut self, root: &str, context: &str) -> Result<Call, Error> {
        let skill = self.skill;
        if !root.is_empty() {
            self.input.files.put_paths(&mut self.input.document, root);
            let too_long = |failure: Failure| Error::Program(Unstartable::Other(failure.message));
            self.input.invocation =
                Invocation::new(skill, &self.input.document, root).map_err(too_long)?;
        }
        let mut call = command(
            skill,
            self.program,
            &self.input.invocation.arguments,
            &self.provision.env,
            root,
        );
        call.files
            .push(([root, view::CONTEXT].concat().into(), context.into()));
        Ok(call)
    }

    /// A program that was killed may have been in the middle of a file. And the call has happened, so
    /// state that cannot be kept must not cost the caller its answer.
    fn keep_state(&self, finished: &mut Finished, warnings: &mut Vec<String>) {
        let Some(state) = self
            .state
            .as_ref()
            .filter(|_| matches!(finished.outcome.ending, Ending::Exited(_)))
        else {
            return;
        };
        let most = self.skill.granted.limits.amount(Limit::Disk);
        match state.keep(&finished.scratch, &self.input.files.inline, most, warnings) {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::FileTooLarge => {
                finished.outcome.ending = Ending::Exceeded(Resource::Disk)
            }
            Err(error) => warnings.push(format!("$SKILL_STATE was not kept: {error}")),
        }
    }

    fn context(
        &self,
        progress::Call {
            request,
            result,
            caller,
            ..
        }: &progress::Call,
        timeout: Duration,
    ) -> String {
        json::to_string(&Context {
            execution_id: &result.execution_id,
            trace_id: &result.trace_id,
            session_id: &request.session_id,
            user_id: &caller.user,
            permissions: self.skill.permissions(),
            retry_count: self.turn.retry_count,
            backoff_delay_ms: self.turn.waited.as_millis() as u64,
            original_input_hash: &result.input_hash,
            idempotency_key: request.key.as_ref().unwrap_or(&result.execution_id),
            timeout_ms: timeout.as_millis() as u64,
        })
    }
}

/// The program of a skill whose command takes nothing from its input, and so can start without it.
pub fn ahead(skill: &Skill, program: &Program, given: &[(OsString, OsString)], root: &str) -> Call {
    command(
        skill,
        program,
        &Invocation::constant_arguments(skill, root),
        given,
        root,
    )
}

/// `given` are the variables of its secrets and clients.
fn command(
    skill: &Skill,
    program: &Program,
    arguments: &[String],
    given: &[(OsString, OsString)],
    root: &str,
) -> Call {
    let cwd = if skill.source.manifest.output.cwd {
        view::CWD
    } else {
        view::FOLDER
    };
    let start = program
        .start
        .iter()
        .flatten()
        .map(|word| view::placed(root, word));
    let mut env = skill.env(root);
    env.extend(given.iter().cloned());
    Call {
        argv: start
            .chain(arguments.iter().cloned())
            .map(Into::into)
            .collect(),
        env: env.into_iter().collect(),
        cwd: [root, cwd].concat().into(),
        files: environment::files(root),
        timeout: skill.granted.limits.time(Limit::Timeout),
    }
}

/// Whoever lets go of its mounts last waits for the kernel to take them down, so another thread does. A runtime that
/// goes on by itself wakes that one only once this task has given its answer.
fn let_go(scratch: Scratch) {
    let hand_over = move || drop(spawn_blocking(move || drop(scratch)));
    match Handle::current().runtime_flavor() {
        RuntimeFlavor::MultiThread => drop(tokio::spawn(async { hand_over() })),
        _ => hand_over(),
    }
}

fn metadata(scratch: &Scratch, mask: &Mask) -> Result<Option<Json>, String> {
    let bytes = match scratch.read(Path::new(view::METADATA), MAX_METADATA) {
        Ok(bytes) => mask.document(&bytes),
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
