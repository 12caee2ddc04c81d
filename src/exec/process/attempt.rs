//! One run of a skill's program: start it, exchange its input and output, and collect what it left.

use std::borrow::Cow;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use sandbox_runner::{
    CallOptions, Captured, Ending, Error, Finished, Outcome, Pipes, Resource, Running, Scratch,
    StartError, StartKind,
};
use serde::Serialize;
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use super::invocation::Invocation;
use super::missing::Evidence;
use super::program::{MAX_STDERR, Program};
use super::sandboxes::Protection;
use super::state::State;
use super::{outputs, verdict, view, warm};
use crate::base::json::{self, Json};
use crate::base::limits::Limit;
use crate::base::mask::Mask;
use crate::base::sync::{block, offload};
use crate::base::units::Unit;
use crate::base::{clock, text};
use crate::broker::{Egress, Traffic};
use crate::exec::api::{self, NestedCalls};
use crate::exec::attempt::{Attempt, Commit, Context, Observed, Output};
use crate::exec::definition::Definition;
use crate::exec::host::Host;
use crate::exec::transcript;
use crate::result::{Code, Failure, Isolation, Source, Usage};

const MAX_METADATA: u64 = 16 << 10;

/// The content of `$SKILL_CONTEXT`.
#[derive(Serialize)]
struct ContextFile<'a> {
    #[serde(flatten)]
    call: &'a Context<'a>,
    timeout_ms: u64,
}

/// A program that has been told to start.
struct Started {
    running: Running,
    pipes: Pipes,
}

/// The outer error means that the program did not start. The inner result is the verdict on one that did.
pub async fn run(
    program: &Program,
    host: &Host,
    attempt: &Attempt<'_>,
    observed: &mut Observed,
) -> Result<Result<Output, Failure>, Failure> {
    let skill = attempt.skill;
    let interrupt = attempt.interrupt;
    let mut egress = egress(host, skill)?;
    observed.mask = egress.mask.clone();
    let state = interrupt.guard(lock_state(attempt)).await?;

    // Init enforces the skill's own timeout. A shorter one, from a parent call, is enforced here.
    let own_timeout = skill.granted.limits.time(Limit::Timeout);
    let shorter_timeout = attempt
        .inherited_timeout()
        .filter(|left| own_timeout.is_none_or(|own| *left < own));
    let timeout = shorter_timeout.or(own_timeout).unwrap_or_default();
    let (mut started, mut protection) = interrupt
        .guard(start(program, attempt, &egress, state.as_ref(), timeout))
        .await?;
    let footprint = attempt.footprint;
    footprint
        .activity
        .program_started(started.running.processes());
    observed.start_kinds.push(started.running.start_kind);
    if let Some(ending) = &started.running.failed_prestart {
        observed.warnings.push(prestart_warning(ending, skill));
    }

    let deadline = shorter_timeout.map(|timeout| Instant::now() + timeout);
    let live_stderr = started.pipes.live_stderr.take();
    let follower = attempt.transcript.zip(live_stderr.as_ref());
    let exchange = exchange(started, attempt, &mut egress, deadline);
    let (ended, nested) = transcript::follow(follower, &observed.mask, exchange).await;
    footprint.activity.work_begins(Instant::now().into());
    observed.warnings.extend(nested.warnings);
    observed.warnings.extend(protection.take_back().await);
    let mut finished = match ended {
        Ok(ended) => ended,
        Err(error @ Error::Internal(_)) => return Ok(Err(verdict::from_runner_error(error))),
        Err(error) => return Err(verdict::from_runner_error(error)),
    };
    let was_prestarted = observed.start_kinds.contains(&StartKind::Prestarted);
    if was_prestarted && finished.scratch.has(warm::STAND_IN.unfit_marker.as_ref()) {
        protection.stop_prestarting();
    }
    let is_slot_reused = finished.slot.is_some();
    if let Some(slot) = finished.slot.take() {
        protection.release(slot);
    }
    let was_stopped_for_time =
        finished.outcome.ending == Ending::Cancelled && !interrupt.cancel.is_cancelled();
    // However a late program ended, the cause may be the time that its parent call left it.
    let is_late =
        interrupt.is_overdue() || deadline.is_some_and(|deadline| deadline <= Instant::now());
    observed.hit_inherited_limit =
        is_late || nested.hit_inherited_limit || finished.outcome.is_due_to_host(timeout);

    let Finished {
        mut outcome,
        isolation,
        scratch,
        captured: Captured { stdout, stderr },
        lost_frame,
        ..
    } = finished;
    footprint.make_room_for_stdout(stdout.len()).await;
    let stdout = match stdout.read() {
        Ok(stdout) => stdout,
        Err(error) => {
            let message = format!("cannot read the program's output: {error}");
            return Ok(Err(Code::INTERNAL.because(message)));
        }
    };
    let scratch = Arc::new(scratch);
    let commit = match state {
        Some(state) => {
            read_state(state, skill, &scratch, &mut outcome, &mut observed.warnings).await
        }
        None => None,
    };
    observed.isolation = Some(Isolation::new(&isolation));
    note_logs(&stderr, &scratch, observed);
    let log = observed.stderr.clone();
    let evidence = Evidence {
        outcome: &outcome,
        level: isolation.level,
        granted: &skill.granted,
        layout: &program.layout,
        log: Some(&log),
        argv: &[],
        cwd: None,
    };
    let exit_code = verdict::judge(
        skill,
        &outcome,
        || egress.mask.document(&stdout),
        &observed.stderr,
    );
    let exit_code =
        exit_code.and_then(|code| lost_frame.map(verdict::lost_frame).map_or(Ok(code), Err));
    let stop = interrupt
        .cancel
        .run_until_cancelled(clock::until(deadline.or(interrupt.deadline)));
    let traffic = egress.close(exit_code.is_ok(), stop).await;
    observed.denied = evidence.denied(exit_code.is_err());
    observed.denied.extend(nested.denied);
    note_usage(&outcome, traffic, observed);
    observed.withheld = protection.withheld(&log);
    if exit_code.is_err() {
        observed.withheld.extend(block(|| evidence.files()));
    }
    let mut exit_code = exit_code.map_err(|failure| match shorter_timeout {
        Some(timeout) if was_stopped_for_time => verdict::inherited_timeout_passed(timeout),
        _ => block(|| evidence.explain(failure, &observed.denied)),
    });
    let failure = exit_code.as_ref().err();
    if failure.is_none_or(|failure| failure.source == Source::Skill) {
        let view = &program.layout.view;
        match outputs::collect(attempt, view, &scratch, stdout.len(), egress.mask.clone()).await {
            Ok(delivered) => {
                observed.files = delivered.files;
                observed.warnings.extend(delivered.warnings);
            }
            Err(failure) => exit_code = Err(failure),
        }
    }
    if let Some(transcript) = attempt.transcript {
        let unanswered = exit_code.is_err().then_some(&stdout[..]);
        transcript
            .record(unanswered, live_stderr, &observed.mask, footprint)
            .await;
    }
    if is_slot_reused {
        drop_on_another_thread(scratch);
    }
    match (exit_code, commit) {
        (Ok(exit_code), commit) => Ok(Ok(Output {
            bytes: stdout,
            exit_code,
            commit,
        })),
        (Err(failure), Some(commit))
            if has_printed(skill, &egress.mask.document(&stdout), &failure) =>
        {
            observed.warnings.extend(offload(commit).await);
            Ok(Err(failure))
        }
        (Err(failure), _) => Ok(Err(failure)),
    }
}

/// Whether the skill printed this error itself. One that only comes from its exit code may have cut its work short.
fn has_printed(skill: &Definition, stdout: &[u8], failure: &Failure) -> bool {
    let code = |output: Json| Some(output.root().get("error")?.get("code")?.text() == failure.code);
    failure.source == Source::Skill && skill.parse_output(stdout).ok().and_then(code) == Some(true)
}

/// The skill's secrets, and its access to the network and to other skills.
pub fn egress(host: &Host, skill: &Definition) -> Result<Egress, Failure> {
    host.broker
        .prepare_egress(&*host.config()?, &skill.granted, skill.identity())
}

async fn lock_state(attempt: &Attempt<'_>) -> Result<Option<State>, Failure> {
    match attempt.state_folder {
        Some(folder) if attempt.skill.granted.state => {
            State::lock(folder, attempt.skill, attempt.lock_timeout)
                .await
                .map(Some)
        }
        _ => Ok(None),
    }
}

async fn start(
    program: &Program,
    attempt: &Attempt<'_>,
    egress: &Egress,
    state: Option<&State>,
    timeout: Duration,
) -> Result<(Started, Protection), Failure> {
    if let Err(cause) = &program.start {
        return Err(verdict::from_runner_error(Error::Program(cause.clone())));
    }
    let files = &attempt.input.files;
    let view = (!files.host.is_empty()).then(|| program.layout.with_files(&files.host));
    let inputs = match state {
        Some(state) => Cow::Owned([&files.inline[..], &state.files].concat()),
        None => Cow::Borrowed(&files.inline),
    };
    let options = CallOptions {
        view: view
            .transpose()
            .map_err(|message| Code::INVALID_INPUT.because(message))?,
        inputs: &inputs,
        device_timeout: attempt.lock_timeout,
        stand_in: (!program.is_prestarted).then_some(warm::STAND_IN),
    };
    let context = json::to_string(&ContextFile {
        call: &attempt.context,
        timeout_ms: timeout.as_millis() as u64,
    });
    // Without namespaces, the sandbox's private folders are under a `root` that is only known now.
    let call = |root: &str| {
        let mut document = Cow::Borrowed(&attempt.input.document);
        if !root.is_empty() && !files.is_empty() {
            files.put_paths(document.to_mut(), root);
        }
        let too_long = |failure: Failure| Error::Program(StartError::Other(failure.message));
        let own_files = program.own_files(attempt.skill, root);
        let invocation =
            Invocation::new(attempt.skill, &document, root, own_files).map_err(too_long)?;
        let mut call = program.call(attempt.skill, &invocation.arguments, egress, root);
        if let Some(capture) = &mut call.capture {
            capture.stdin = invocation.stdin.into();
            capture.live_stderr = attempt.transcript.map(|_| transcript::STDERR_WINDOW);
        }
        call.files.push((
            [root, view::CONTEXT].concat().into(),
            context.as_bytes().into(),
        ));
        Ok(call)
    };
    let host_files = files.host.iter().map(|(_, path)| path.clone()).collect();
    let (running, pipes, protection) = program.pool.start(options, host_files, call).await?;
    Ok((Started { running, pipes }, protection))
}

/// Serves the program's connections and its own calls, until it ends or is stopped.
async fn exchange(
    Started { running, mut pipes }: Started,
    attempt: &Attempt<'_>,
    egress: &mut Egress,
    deadline: Option<Instant>,
) -> (Result<Finished, Error>, NestedCalls) {
    let cancel = attempt.interrupt.cancel;
    egress.open(&mut pipes);
    let stop = async {
        cancel.run_until_cancelled(clock::until(deadline)).await;
        Ending::Cancelled
    };
    let exchange = running.wait(stop);
    let Some(requests) = egress.api_requests.take() else {
        return (exchange.await, NestedCalls::default());
    };
    let ended = cancel.child_token();
    let exchange = async {
        let outcome = exchange.await;
        ended.cancel();
        outcome
    };
    tokio::join!(
        exchange,
        api::serve(requests, attempt.answer_api, deadline, &ended)
    )
}

/// Reads the state that a program left when it exited, and returns what would store it. State that cannot be kept is only
/// a warning: the work has happened, and the caller must get the answer.
async fn read_state(
    state: State,
    skill: &Definition,
    scratch: &Arc<Scratch>,
    outcome: &mut Outcome,
    warnings: &mut Vec<String>,
) -> Option<Commit> {
    if !matches!(outcome.ending, Ending::Exited(_)) {
        return None;
    }
    let not_kept = |error| format!("$SKILL_STATE was not kept: {error}");
    let max_bytes = skill.granted.limits.amount(Limit::Disk);
    let scratch = Arc::clone(scratch);
    let (changed, state, left_out) = offload(move || {
        let mut left_out = Vec::new();
        let changed = state.changed(&scratch, max_bytes, &mut left_out);
        (changed, state, left_out)
    })
    .await;
    warnings.extend(left_out);
    match changed {
        Ok(Some(files)) => return Some(Box::new(move || state.save(&files).err().map(not_kept))),
        Ok(None) => {}
        Err(error) if error.kind() == io::ErrorKind::FileTooLarge => {
            outcome.ending = Ending::Exceeded(Resource::Disk)
        }
        Err(error) => warnings.push(not_kept(error)),
    }
    None
}

/// Notes what the program used, and what it was refused.
fn note_usage(outcome: &Outcome, traffic: Option<Traffic>, observed: &mut Observed) {
    let mut usage = Usage::new(outcome.usage);
    if let Some(traffic) = traffic {
        usage.bytes_sent = Some(traffic.sent);
        usage.bytes_received = Some(traffic.received);
        observed.denied.extend(traffic.denied);
        observed.warnings.extend(traffic.warnings);
    }
    for denied in &mut observed.denied {
        denied.name = observed.mask.text(&denied.name);
        denied.flag = denied.flag.as_ref().map(|flag| observed.mask.text(flag));
    }
    observed.usage = Some(usage);
}

/// Notes the program's stderr and its `$SKILL_METADATA`, with secrets masked.
fn note_logs(stderr: &[u8], scratch: &Scratch, observed: &mut Observed) {
    // Cut again after decoding, as a replacement character is longer than the byte that it replaces.
    observed.stderr = text::tail(
        &String::from_utf8_lossy(&observed.mask.bytes(stderr)),
        MAX_STDERR,
    )
    .into();
    match metadata(scratch, &observed.mask) {
        Ok(metadata) => observed.metadata = metadata,
        Err(reason) => observed
            .warnings
            .push(format!("$SKILL_METADATA was left out: it {reason}")),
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
    if !metadata.is_object() {
        return Err("is not a JSON object".into());
    }
    Ok(Some(metadata))
}

fn prestart_warning(ending: &Ending, skill: &Definition) -> String {
    let why = verdict::stopped(ending, &skill.granted)
        .map_or("it was killed by a signal".into(), |failure| {
            failure.to_string()
        });
    format!(
        "prestart is off until the skill is loaded again, as its program was ended while it waited: {why}"
    )
}

/// The thread that drops the last handle on a call's mounts waits for the kernel to take them down. On a multi-threaded
/// runtime the hand-over is a task, so that the other thread is woken only after this task has given its answer.
fn drop_on_another_thread(scratch: Arc<Scratch>) {
    let hand_over = move || drop(spawn_blocking(move || drop(scratch)));
    match Handle::current().runtime_flavor() {
        RuntimeFlavor::MultiThread => drop(tokio::spawn(async { hand_over() })),
        _ => hand_over(),
    }
}
