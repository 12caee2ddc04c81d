//! One call, from top to bottom.
//!
//! Each stage is given what it needs and returns what it decided. Only this file changes the call's [`Report`], and it
//! shows each write to the store: the claim, the skill's health, the count of successes, and all the rest in
//! [`commit`].

use std::pin::pin;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio_util::sync::CancellationToken;

use super::authenticate::{Authenticated, authenticate_request};
use super::call::Call;
use super::claim::{self, Claimed};
use super::record::{self, Recording};
use super::repeats::Seen;
use super::report::Report;
use super::request::{Purpose, Request, Target};
use super::resolve::{self, Resolved};
use super::retry::Attempts;
use super::supervisor::Supervisor;
use super::{admission, authorize, contract, fallback, flow_run, memory, rules};
use crate::base::clock;
use crate::base::json::Json;
use crate::base::sync::with_enough_stack;
use crate::exec::process::missing;
use crate::exec::{Definition, OutFolder, Prestart, recover};
use crate::registry::Work;
use crate::result::{CallResult, Failure, Health, Source};
use crate::store::{Alert, Tx};

/// Makes a call. Whatever happens is in the result.
pub async fn run(
    supervisor: &Supervisor,
    target: Target,
    request: &Request,
    cancel: CancellationToken,
) -> CallResult {
    let mut report = Report::begin(request);
    let Authenticated { caller, outcome } = authenticate_request(supervisor, request).await;
    report.caller = caller;
    let call = Call::new(supervisor, request, &report, cancel, run_nested);

    let (subject, resolved) = resolve::resolve(&call, target, outcome).await;
    report.set_subject(subject);
    let resolved = match resolved {
        Ok(resolved) => resolved,
        Err(refusal) => {
            report.result.conclude(Err(refusal));
            return finish(&call, None, report).await;
        }
    };
    let skill = &resolved.skill.definition;
    report.result.limits = skill.granted.limits.clone();

    let answer = answer(&call, &resolved, &mut report).await;
    report.result.conclude(answer);

    if let Some(fell_back) = fallback::fall_back(&call, &resolved, &report).await {
        report.result.fallback = fell_back.fallback;
        report.result.warnings.extend(fell_back.warning);
        report.must_not_repeat |= fell_back.must_not_repeat;
    }
    finish(&call, Some(skill), report).await
}

/// Like [`run`]. If `cancel` completes first, the call is cancelled, and still recorded.
pub async fn run_until(
    supervisor: &Supervisor,
    target: Target,
    request: &Request,
    cancel: impl Future<Output = ()>,
) -> CallResult {
    let cancelled = CancellationToken::new();
    let mut call = pin!(run(supervisor, target, request, cancelled.clone()));
    tokio::select! {
        biased;
        () = cancel => cancelled.cancel(),
        result = &mut call => return result,
    }
    call.await
}

/// A call that another call makes. One that is over the limit on such calls leaves no record, or a skill could fill the
/// log.
fn run_nested<'a>(
    supervisor: &'a Supervisor,
    target: Target,
    request: &'a Request,
    cancel: CancellationToken,
) -> BoxFuture<'a, CallResult> {
    match request.nesting.count() {
        Ok(()) => Box::pin(with_enough_stack(Box::pin(run(
            supervisor, target, request, cancel,
        )))),
        Err(refusal) => Box::pin(std::future::ready(CallResult::from_failure(refusal))),
    }
}

/// The stages between knowing the skill and having its answer. The first failure ends them.
async fn answer(
    call: &Call<'_>,
    resolved: &Resolved,
    report: &mut Report,
) -> Result<Json, Failure> {
    let skill = &resolved.skill.definition;
    call.request.nesting.check(skill)?;
    authorize::all(call, resolved)?;

    let reserved = &call.request.memory;
    let length = call.request.input.len();
    let checking = memory::reserve_for_check(reserved, length).await;
    let turn = call.supervisor.turn_to_check(&call.caller.name).await;
    let checked = contract::check_input(&resolved.skill, call.request).await;
    drop(turn);
    report.audit_fields = checked.audit_fields;
    let input = checked.input?;
    memory::count_input(reserved, length, &input.document);
    drop(checking);
    let hashed = contract::hash_input(skill, &input, call.request);
    let (input_hash, timeout_left) = call.interrupt().guard(hashed).await?;
    report.result.input_hash = Some(input_hash.clone());
    let out = call.request.out.as_ref();
    let out = out.map(|path| OutFolder::open(path, skill)).transpose()?;

    // The claim comes before admission. Otherwise a duplicate of a payment that was made would be told that the skill
    // is unhealthy now, and its fallback could pay again.
    let claim = || claim::claim(call, resolved, &input_hash, report.if_lost());
    let claimed = memory::read_stored(reserved, claim, |claimed| match claimed {
        Ok(Claimed::Duplicate(first)) => memory::for_answer(first),
        _ => 0,
    });
    match claimed.await? {
        Claimed::Unrecorded { warning } => report.result.warnings.extend(warning),
        Claimed::Ours {
            lease,
            flow_progress,
        } => {
            report.lease = Some(lease);
            report.flow_progress = flow_progress;
        }
        Claimed::Duplicate(first) => {
            let answer = report.set_duplicate_of(*first);
            let files = std::mem::take(&mut report.result.files);
            report.set_files(recover(files).await);
            save_files(out, &answer, report).await;
            return answer;
        }
    }

    if let Some(failed) = rules::precheck(call, resolved, &input).await? {
        report.result.precheck = Some(failed.skill);
        return Err(failed.failure);
    }

    let ticket = match admission::admit(call, resolved, &report.choice, &input_hash).await {
        Ok(ticket) => ticket,
        Err(refusal) => {
            report.result.health = refusal.health;
            report.is_callers_outage = refusal.is_callers_outage;
            return Err(refusal.failure);
        }
    };

    let mut ran = match &*resolved.skill.work {
        Work::Leaf(executor) => {
            let attempts = Attempts {
                call,
                skill,
                executor,
                input: &input,
                input_hash: &input_hash,
                timeout_left,
                ticket: &ticket,
            };
            attempts.run().await
        }
        Work::Flow(_) => Box::pin(flow_run::run(call, resolved, &input, &ticket, report)).await,
    };
    let next = ran.observed.prestart.take();
    let answer = report.add_run(ran);
    if out.is_some() && claim::is_deduplicated(resolved.requested(), call.request) {
        report.keep_files_for_duplicates();
    }
    save_files(out, &answer, report).await;

    match ticket
        .record(answer.as_ref().err(), report.hit_inherited_limit)
        .await
    {
        Ok(health) => report.result.health = health,
        // The work has happened, so a store that fails now must not cost the caller its answer.
        Err(failure) => report
            .result
            .warnings
            .push(format!("health was not recorded: {}", failure.message)),
    }
    if let Some(next) = next {
        prestart(call, skill, &report.result, next);
    }
    answer
}

/// Moves a successful call's files to its `--out`. Those of a call that failed may be half-written, so they replace
/// nothing.
async fn save_files(out: Option<OutFolder>, answer: &Result<Json, Failure>, report: &mut Report) {
    let result = &mut report.result;
    let Some(out) = out else { return };
    if result.files.is_empty() {
        return;
    }
    if answer.is_ok() {
        let saved = out.save(std::mem::take(&mut result.files)).await;
        report.set_files(saved);
    } else {
        result
            .warnings
            .push("the call failed, so its files are in the result and not under --out".into());
    }
}

/// In a server, starts the skill for its next call, unless this one went badly. Nobody waits for a tick or a probe, so
/// after those it takes a manifest that asks for it.
fn prestart(call: &Call, skill: &Definition, result: &CallResult, next: Prestart) {
    let went_well = result.effect.has_started() && result.health != Some(Health::Unhealthy);
    let is_awaited = !call.request.nesting.is_tick && call.request.purpose != Purpose::Probe;
    if went_well && (is_awaited || skill.manifest().prestart) && call.supervisor.server.is_some() {
        tokio::spawn(next(Arc::clone(&call.supervisor.host)));
    }
}

/// The end of every call, refused ones too. Its record is written before its answer is given.
async fn finish(
    call: &Call<'_>,
    skill: Option<&Arc<Definition>>,
    mut report: Report,
) -> CallResult {
    let supervisor = call.supervisor;
    report.result.duration_ms = clock::precise_millis(report.began.elapsed());

    let repeats = call.request.nesting.repeats.as_deref();
    let seen = repeats.map(|repeats| repeats.observe(&report.result, report.step.as_deref()));
    report.is_repeat = matches!(seen, Some(Seen::Repeat));
    let recording = Recording::new(supervisor, skill, &report, seen);
    if recording.is_success_to_count() {
        supervisor.count_success(&report.result).await;
    }
    let (mut report, written) = record::write(supervisor, &recording, report, commit).await;
    match written {
        Ok(alert) => report.set_alert(alert),
        Err(failure) => {
            repeats.inspect(|repeats| repeats.record_next());
            report.set_unrecorded(failure, recording.is_counted);
        }
    }

    if let Some(server) = &supervisor.server {
        (server.observer)(&report, skill.map(Arc::as_ref));
    }

    // A program that did not mean to end may have printed anything, so only an admin sees its log.
    let error = report.result.error.as_ref();
    if !report.caller.is_admin() && error.is_some_and(|failure| failure.source == Source::Sandbox) {
        report.result.stderr.clear();
    }
    // Which files exist on the host is no more a caller's business than a skill's.
    if !report.caller.is_admin() {
        report
            .result
            .denied
            .retain(|denied| denied.kind != missing::FILE);
    } else if !report.is_nested {
        missing::name_file(&mut report.result);
    }
    report.result.must_not_repeat = report.must_not_repeat;
    report.result
}

/// The transaction that ends a call. Returns the alert that it raised, if any.
fn commit(tx: &Tx, report: &Report, recording: &Recording) -> Result<Option<Alert>, Failure> {
    let alert = record::alert(tx, &report.result)?;
    tx.mark_ended(&report.result.execution_id)?;
    if let Some(Seen::Change { counts }) = &recording.seen {
        counts
            .iter()
            .try_for_each(|count| tx.append(count.clone()))?;
    }
    if !recording.is_counted && !report.is_waiting_job() {
        tx.append_call(report.to_record(alert.clone()), &report.attempts)?;
    }
    let Some(config) = &recording.config else {
        return Ok(alert);
    };
    if !recording.is_record_only {
        super::job::end(tx, report, &config.results)?;
        if let Some(skill) = &recording.skill {
            rules::count_error(tx, skill, &report.result, &config.rules)?;
            claim::settle(tx, skill, report, &config.results)?;
            fallback::cache_payload(tx, skill, report, &config.results)?;
            record::update_canary(tx, skill, report)?;
        }
        record::update_trial(tx, report, recording.skill.is_some())?;
    }
    tx.prune(&config.audit)?;
    Ok(alert)
}
