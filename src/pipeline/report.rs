//! All that is known of one call: the result for its caller, and the facts that the store and telemetry need beside it.

use std::collections::BTreeMap;
use std::time::Instant;

use sandbox_runner::StartKind;
use serde_json::{Value, json};

use super::request::{Purpose, Request};
use crate::base::json::Json;
use crate::base::limits::Limit;
use crate::exec::process::missing;
use crate::exec::{Delivered, Observed};
use crate::policy::access::Caller;
use crate::registry::Choice;
use crate::result::{
    CallResult, Code, Effect, Failure, Fallback, OutputFile, Source, Status, StepResult,
};
use crate::store::{Alert, Attempt, Kind, Lease, Record};

/// `run.rs` fills this in from what the stages return. The stages that come later can read it, and none can change it.
pub struct Report {
    pub result: CallResult,
    pub caller: Caller,
    pub began: Instant,
    /// A call or a probe.
    pub kind: Kind,
    /// The span of whatever made the call.
    pub parent_span: Option<String>,
    /// Whether a flow or a skill made the call.
    pub(super) is_nested: bool,
    /// The id of the flow's step that this call is, or undoes.
    pub(super) step: Option<String>,
    /// The id of the job that this call is.
    pub(super) job: Option<String>,
    /// What caused the call, for its record's `details`.
    cause: Value,
    /// Whether the call is a tick that ended like the one before it, and so was only counted.
    pub is_repeat: bool,
    pub(super) choice: Choice,
    /// The fields of the input that go into the audit log.
    pub(super) audit_fields: BTreeMap<String, String>,
    /// Held from when the store knows that the call has begun, until it knows that the call has ended.
    pub(super) lease: Option<Lease>,
    /// Whether the call was refused for its own input or its own caller, while the skill serves others.
    pub is_callers_outage: bool,
    /// Where a flow would go on from: first what its claim held, and then what its claim is to hold.
    pub(super) flow_progress: Option<String>,
    /// Whether a fallback skill or a flow's steps may have done the call's work, so that a duplicate must not run.
    pub(super) must_not_repeat: bool,
    /// Whether the call used up the time or the calls that its parent left it. That is not the skill's fault.
    pub hit_inherited_limit: bool,
    /// What a flow warned of, such as a step that was not undone. It holds for the flow's duplicates too.
    flow_warnings: Vec<String>,
    pub attempts: Vec<Attempt>,
    /// How ready the sandbox was, for each attempt that got one.
    pub start_kinds: Vec<StartKind>,
    /// The files with their content, which the result no longer has once they are under `--out`.
    files_for_duplicates: Option<Vec<OutputFile>>,
}

/// The skill and version that a call resolved to.
#[derive(Default)]
pub struct Subject {
    pub skill_id: Option<String>,
    pub standby_for: Option<String>,
    pub choice: Choice,
}

/// What came of running a skill, with its retries, or a flow.
pub struct Ran {
    pub answer: Result<Json, Failure>,
    pub effect: Effect,
    /// How often the skill was started. For a flow it is 1 once any step has run.
    pub starts: u32,
    pub attempts: Vec<Attempt>,
    /// What was seen of all of the attempts, or all of the steps, together.
    pub observed: Observed,
    pub steps: Vec<StepResult>,
    /// The answer of the step that a flow routed its failure to.
    pub handler: Option<Fallback>,
    pub must_not_repeat: bool,
    pub flow_progress: Option<String>,
    /// The version that a flow began with, if it went on with that one and not with the one that was resolved.
    pub resumed: Option<Choice>,
}

impl Ran {
    /// A run that has only an answer so far.
    pub fn new(answer: Result<Json, Failure>) -> Self {
        Self {
            answer,
            effect: Effect::NotStarted,
            starts: 0,
            attempts: Vec::new(),
            observed: Observed::default(),
            steps: Vec::new(),
            handler: None,
            must_not_repeat: false,
            flow_progress: None,
            resumed: None,
        }
    }
}

impl Report {
    pub(super) fn begin(request: &Request) -> Self {
        let mut result = CallResult::begin();
        if let Some((trace_id, _)) = &request.parent {
            result.trace_id = trace_id.clone();
        }
        Self {
            result,
            caller: Caller::unknown(),
            began: Instant::now(),
            kind: if request.purpose == Purpose::Probe {
                Kind::Probe
            } else {
                Kind::Call
            },
            parent_span: request.parent.clone().map(|(_, span)| span),
            is_nested: request.nesting.counts.is_some(),
            step: request.nesting.step.clone(),
            job: request.job.clone(),
            cause: request.cause.clone(),
            is_repeat: false,
            choice: Choice::default(),
            audit_fields: BTreeMap::new(),
            lease: None,
            is_callers_outage: false,
            flow_progress: None,
            must_not_repeat: false,
            hit_inherited_limit: false,
            flow_warnings: Vec::new(),
            attempts: Vec::new(),
            start_kinds: Vec::new(),
            files_for_duplicates: None,
        }
    }

    /// The call's id as a span of its trace: the random end of its `execution_id`.
    pub fn span_id(&self) -> String {
        self.result.execution_id[19..].replace('-', "")
    }

    pub(super) fn set_subject(&mut self, subject: Subject) {
        self.result.skill_id = subject.skill_id;
        self.result.standby_for = subject.standby_for;
        self.set_choice(subject.choice);
    }

    fn set_choice(&mut self, choice: Choice) {
        self.result.version = choice.version.clone();
        self.choice = choice;
    }

    /// Takes over the result of the call that this one repeats, under this call's own ids. Returns its answer.
    pub(super) fn set_duplicate_of(&mut self, first: CallResult) -> Result<Json, Failure> {
        let result = &mut self.result;
        result.deduplicated = true;
        result.duplicate_of = Some(first.execution_id);
        result.skill_id = first.skill_id;
        result.version = first.version;
        result.standby_for = first.standby_for;
        result.isolation = first.isolation;
        result.metadata = first.metadata;
        result.fallback = first.fallback;
        result.files = first.files;
        result.changes = first.changes;
        result.steps = first.steps;
        result.warnings.extend(first.warnings);
        first
            .error
            .map_or(Ok(first.payload.unwrap_or_default()), Err)
    }

    /// Returns the run's answer.
    pub(super) fn add_run(&mut self, ran: Ran) -> Result<Json, Failure> {
        if let Some(choice) = ran.resumed {
            self.set_choice(choice);
        }
        if !ran.steps.is_empty() {
            self.flow_warnings = ran.observed.warnings.clone();
        }
        let result = &mut self.result;
        result.effect = ran.effect;
        result.attempts = ran.starts;
        result.usage = ran.observed.usage;
        result.isolation = ran.observed.isolation;
        result.denied = ran.observed.denied;
        result.files = ran.observed.files;
        result.changes = ran.observed.changes;
        result.steps = ran.steps;
        result.fallback = ran.handler;
        result.metadata = ran.observed.metadata;
        result.warnings.extend(ran.observed.warnings);
        result.stderr = ran.observed.stderr;
        self.attempts = ran.attempts;
        self.start_kinds = ran.observed.start_kinds;
        self.hit_inherited_limit = ran.observed.hit_inherited_limit;
        self.must_not_repeat = ran.must_not_repeat;
        self.flow_progress = ran.flow_progress;
        ran.answer
    }

    pub(super) fn set_files(&mut self, delivered: Delivered) {
        self.result.files = delivered.files;
        self.result.warnings.extend(delivered.warnings);
    }

    /// Files that are larger than a result can be are not stored. A duplicate reads those from where they were saved.
    pub(super) fn keep_files_for_duplicates(&mut self) {
        let CallResult { files, limits, .. } = &self.result;
        if files.iter().map(|file| file.size).sum::<u64>() <= limits.amount(Limit::Output) {
            self.files_for_duplicates = Some(files.clone());
        }
    }

    /// Only an admin is shown the alert.
    pub(super) fn set_alert(&mut self, alert: Option<Alert>) {
        if self.caller.is_admin()
            && let Some(fallback) = &mut self.result.fallback
        {
            fallback.alert = alert.map(|alert| Json::new(json!(alert)));
        }
    }

    /// For a call whose end could not be written. `is_counted` is for a call that gets no record of its own.
    pub(super) fn set_unrecorded(&mut self, failure: Failure, is_counted: bool) {
        let result = &mut self.result;
        if result.is_any(&[Code::STORE_UNAVAILABLE]) {
            return;
        }
        if !is_counted
            && self.lease.is_none()
            && !result.effect.has_started()
            && !self.must_not_repeat
            && (result.payload.is_some() || result.fallback.is_some())
        {
            // No work has happened, so the caller gets nothing that the log would not show.
            result.fallback = None;
            result.files.clear();
            result.metadata = None;
            result.conclude(Err(failure));
        } else {
            // The work has happened, and its beginning is on record. The caller must not lose the answer.
            result
                .warnings
                .push(format!("the result was not recorded: {}", failure.message));
        }
    }

    /// Whether the call is a job that was refused as `BUSY`. It will be tried again, so this try is not recorded.
    pub(super) fn is_waiting_job(&self) -> bool {
        self.job.is_some()
            && !self.result.effect.has_started()
            && !self.result.deduplicated
            && !self.must_not_repeat
            && self.result.is_any(&[Code::BUSY])
    }

    /// The call's record for the audit log, as things stand.
    pub(super) fn to_record(&self, alert: Option<Alert>) -> Record {
        let result = &self.result;
        Record {
            time: result.time.clone(),
            kind: self.kind,
            caller: self.caller.name.clone(),
            user_id: self.caller.user.clone(),
            skill_id: result.skill_id.clone(),
            version: result.version.clone(),
            digest: self.choice.digest.clone(),
            path: self.choice.path.clone(),
            execution_id: Some(result.execution_id.clone()),
            trace_id: Some(result.trace_id.clone()),
            status: Some(result.status.name().into()),
            code: result.error.as_ref().map(|failure| failure.code.clone()),
            source: result.error.as_ref().map(|failure| failure.source),
            attempts: Some(result.attempts),
            duration_ms: Some(result.duration_ms),
            input_hash: result.input_hash.clone(),
            output_hash: result.output_hash.clone(),
            fields: self.audit_fields.clone(),
            duplicate_of: result.duplicate_of.clone(),
            fallback: result
                .fallback
                .as_ref()
                .map(|fallback| fallback.tier.clone()),
            standby_for: result.standby_for.clone(),
            step: self.step.clone(),
            alert,
            details: self.cause.clone(),
            ..Record::default()
        }
    }

    /// The record that another process writes if this one dies before the call ends.
    pub(super) fn if_lost(&self) -> Record {
        Record {
            status: Some(Status::PermFailure.name().into()),
            code: Some(Code::OUTCOME_UNKNOWN.name.into()),
            source: Some(Source::Sandbox),
            attempts: None,
            duration_ms: None,
            ..self.to_record(None)
        }
    }

    /// The result as it is kept for duplicates and jobs.
    pub(super) fn storable_result(&self) -> CallResult {
        let mut result = CallResult {
            stderr: String::new(),
            warnings: self.flow_warnings.clone(),
            ..self.result.clone()
        };
        result.denied.retain(|denied| denied.kind != missing::FILE);
        if let Some(files) = &self.files_for_duplicates {
            result.files.clone_from(files);
        }
        result
    }
}
