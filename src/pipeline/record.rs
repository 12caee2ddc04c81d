//! Writes the end of a call to the store. `run.rs` says what is in that transaction; this file decides when it is
//! needed, and what to do if it fails.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::repeats::Seen;
use super::report::Report;
use super::supervisor::Supervisor;
use super::{fallback, rules};
use crate::config::Config;
use crate::config::retention::Recorded;
use crate::exec::Definition;
use crate::policy::access::SCHEDULE;
use crate::registry::{Comparison, canary, trial};
use crate::result::{CallResult, Code, Failure, Fallback, Health, Status};
use crate::store::{Alert, Filter, Kind, Tx};

/// How long to retry writing a job's end while the store is down. No caller is waiting for its answer, so the answer
/// would be lost.
const JOB_RETRY_TIME: Duration = Duration::from_secs(30);

/// What is to be written of one call.
#[derive(Clone)]
pub struct Recording {
    /// `None` if the configuration is invalid. A mistake in it must not cause a record to be pruned or omitted.
    pub config: Option<Arc<Config>>,
    /// The call's skill, if its claims and health are kept.
    pub skill: Option<Arc<Definition>>,
    /// How the call compares with the one before it, if it belongs to a series whose repeats are counted.
    pub seen: Option<Seen>,
    /// Whether the call is counted, and gets no record of its own.
    pub is_counted: bool,
    /// Whether to write only the record, and nothing that may be large.
    pub is_record_only: bool,
}

/// The transaction. It returns the alert that it raised, if any.
type Commit = fn(&Tx, &Report, &Recording) -> Result<Option<Alert>, Failure>;

impl Recording {
    pub fn new(
        supervisor: &Supervisor,
        skill: Option<&Arc<Definition>>,
        report: &Report,
        seen: Option<Seen>,
    ) -> Self {
        let config = supervisor.host.config().ok();
        let records_only_failures = config
            .as_ref()
            .is_some_and(|config| config.audit.record == Recorded::Failures);
        Self {
            config,
            skill: skill
                .filter(|skill| matches!(supervisor.store_of(skill), Ok(Some(_))))
                .cloned(),
            is_counted: match &seen {
                Some(seen) => matches!(seen, Seen::Repeat),
                None => records_only_failures && report.result.status == Status::Success,
            },
            seen,
            is_record_only: false,
        }
    }

    pub fn is_success_to_count(&self) -> bool {
        self.is_counted && self.seen.is_none() && self.skill.is_some()
    }

    /// A call that is only counted needs no transaction, unless it has a claim, a job, a canary, a trial, a cache or a
    /// rule to update.
    fn is_needed(&self, report: &Report) -> bool {
        let Some(skill) = &self.skill else {
            return !report.is_repeat || report.choice.on_trial.is_some();
        };
        let mut all_rules = self.config.iter().flat_map(|config| &config.rules);
        !self.is_counted
            || all_rules.any(|rule| rules::applies(rule, skill, &report.result))
            || report.lease.is_some()
            || report.job.is_some()
            || report.choice.comparison.is_some()
            || report.choice.on_trial.is_some()
            || fallback::cache_entry(skill, report).is_some()
    }
}

/// Runs `commit` on the store's thread. The report goes there and back, so its lease is held until the write is done
/// even if this future is dropped.
pub async fn write(
    supervisor: &Supervisor,
    recording: &Recording,
    mut report: Report,
    commit: Commit,
) -> (Report, Result<Option<Alert>, Failure>) {
    let store = match supervisor.store() {
        Ok(Some(store)) if recording.is_needed(&report) => store,
        Ok(_) => return (report, Ok(None)),
        Err(failure) => return (report, Err(failure)),
    };
    let is_started_job = report.job.is_some() && report.lease.is_some();
    let began = Instant::now();
    loop {
        let whole = recording.clone();
        let write = store.on_writer(move |database| {
            let written = database
                .write(|tx| commit(tx, &report, &whole))
                .or_else(|_| {
                    // There may be room for the record, and none for a large result. The call's claim then stays as it
                    // is.
                    let record_only = Recording {
                        is_record_only: true,
                        ..whole
                    };
                    database.write(|tx| commit(tx, &report, &record_only))
                });
            (report, written)
        });
        let written;
        (report, written) = write.await;
        if written.is_ok() || !is_started_job || began.elapsed() > JOB_RETRY_TIME {
            return (report, written);
        }
        tokio::time::sleep(JOB_RETRY_TIME / 100).await;
    }
}

/// The alert for a call that fell back, or that left its skill unhealthy.
pub fn alert(tx: &Tx, result: &CallResult) -> Result<Option<Alert>, Failure> {
    /// How many recent records to search for the two previous input hashes. A call that was refused early has none.
    const RECENT: u32 = 10;
    let made_unhealthy = result.health == Some(Health::Unhealthy) && result.effect.has_started();
    // A flow's handler is part of its plan.
    let fell_back = result
        .fallback
        .as_ref()
        .is_some_and(|fallback| fallback.tier != Fallback::HANDLER);
    if result.deduplicated || !(made_unhealthy || fell_back) {
        return Ok(None);
    }
    let earlier = tx.records(&Filter {
        skill: result.skill_id.clone(),
        kind: Some(Kind::Call),
        limit: Some(RECENT),
        ..Filter::default()
    })?;
    let hashes = earlier
        .into_iter()
        .filter_map(|record| record.input_hash)
        .chain(result.input_hash.clone());
    let mut input_hashes: Vec<_> = hashes.rev().take(3).collect();
    input_hashes.reverse();
    Ok(Some(Alert {
        trace_id: result.trace_id.clone(),
        input_hashes,
    }))
}

/// Withdraws a canary that the call left unhealthy, and adds the call to the canary's comparison if it shows anything.
pub fn update_canary(tx: &Tx, skill: &Definition, report: &Report) -> Result<(), Failure> {
    if skill.published.is_none() {
        return Ok(());
    }
    let result = &report.result;
    if result.health == Some(Health::Unhealthy) {
        canary::withdraw(
            tx,
            skill.id(),
            skill.version(),
            "it turned unhealthy".into(),
        )?;
    }
    let Some(comparison) = report.choice.comparison else {
        return Ok(());
    };
    // A version can fail a call without running. But a caller who picks the side could pick a bad input too.
    let refused_input = result.is_any(&[Code::INVALID_INPUT]) && comparison == Comparison::Assigned;
    let shows_the_version =
        result.effect.has_started() || refused_input || result.is_any(&[Code::START_FAILED]);
    if !shows_the_version
        || result.deduplicated
        || report.hit_inherited_limit
        || result.is_any(&[Code::CANCELLED])
    {
        return Ok(());
    }
    let sample = (result.status == Status::Success).then_some(result.duration_ms as u32);
    canary::add_sample(tx, skill.id(), skill.version(), sample)
}

/// Adds the call to its version's trial, if that has one and the call shows anything. `has_loaded` says whether the
/// version could be loaded.
pub fn update_trial(tx: &Tx, report: &Report, has_loaded: bool) -> Result<(), Failure> {
    let result = &report.result;
    let (Some(id), Some(version)) = (&report.choice.on_trial, &result.version) else {
        return Ok(());
    };
    let caller = report.caller.name.as_str();
    let schedule = caller.starts_with(SCHEDULE).then_some(caller);
    let would_not_load =
        !has_loaded && !result.is_any(&[Code::PERMISSION_DENIED, Code::SKILL_NOT_FOUND]);
    // A schedule's calls are always the same, so one that is refused now shows the version too.
    let shows_the_version = schedule.is_some()
        || would_not_load
        || result.effect.has_started()
        || result.is_any(&[Code::START_FAILED]);
    let is_hosts_doing = report.hit_inherited_limit
        || result.is_any(&[Code::BUSY, Code::CANCELLED, Code::STORE_UNAVAILABLE]);
    if !shows_the_version || is_hosts_doing || result.deduplicated {
        return Ok(());
    }
    let is_bad = result.status == Status::Catastrophic
        || result.is_any(&[Code::TIMEOUT])
        || report.kind == Kind::Probe;
    let outcome = trial::Outcome {
        schedule,
        sample: (result.status == Status::Success).then_some(result.duration_ms as u32),
        code: result.error.as_ref().map(|failure| failure.code.as_str()),
        lacks_device: result.is_any(&[Code::DEVICE_UNAVAILABLE]),
        is_broken: would_not_load
            || result.is_any(&[Code::START_FAILED])
            || (result.error.is_some() && is_bad && result.health == Some(Health::Unhealthy)),
    };
    trial::observe(tx, id, version, &outcome)
}
