//! One call on its way through the pipeline.

use std::ffi::OsString;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use sandbox_runner::Warmth;
use semver::Version;
use sha2::{Digest, Sha256};
use tokio_util::sync::CancellationToken;

use super::{CallResult, Purpose, Request, nesting, verdict};
use crate::access::Caller;
use crate::failure::Failure;
use crate::mask::Mask;
use crate::skill::Skill;
use crate::store::{Attempt, Kind, Lease, Record};
use crate::{clock, json};

pub struct Call<'a> {
    pub request: &'a Request,
    pub cancel: CancellationToken,
    pub began: Instant,
    pub caller: Caller,
    pub result: CallResult,
    /// What the audit log is to have beside the result's own facts.
    pub record: Record,
    pub attempts: Vec<Attempt>,
    /// Once the store knows of it.
    pub lease: Option<Lease>,
    /// If there is a canary, and it counts in the comparison with `stable`: whether its side was chosen for it.
    pub compared: Option<bool>,
    /// Whether other calls may have done its work, a stand-in or a flow's steps, so that it must not run again.
    pub stands: bool,
    /// Where a flow goes on from: first what its claim held, and then what that is to hold.
    pub progress: Option<String>,
    /// Its turn at the gate, while it has one.
    pub turn: Option<u64>,
    /// The counts of the calls that it leads to, if it is made from outside.
    pub made: OnceLock<Arc<[AtomicU32; 2]>>,
    /// Whether it ran out of the time or the calls that its caller left it, which is not held against the skill.
    pub cut_short: bool,
    /// Of the secrets that the skill was given.
    pub mask: Mask,
    /// The variables of those, and of its clients.
    pub env: Vec<(OsString, OsString)>,
    /// Of each attempt that started.
    pub warmth: Vec<Warmth>,
    /// The skill that was asked for, if its standby takes the call.
    pub primary: Option<Arc<Skill>>,
    /// `stable` and the canary, when its name was resolved.
    pub aliases: Option<(Version, Option<Version>)>,
    /// Whether it was refused for its caller's own crashes.
    pub barred: bool,
}

impl<'a> Call<'a> {
    pub fn new(request: &'a Request, cancel: CancellationToken) -> Self {
        let (mut result, caller) = (CallResult::begin(), Caller::unknown());
        result.trace_id = request
            .parent
            .clone()
            .map_or(result.trace_id, |(trace, _)| trace);
        let kind = if request.purpose == Purpose::Probe {
            Kind::Probe
        } else {
            Kind::Call
        };
        Self {
            request,
            cancel,
            began: Instant::now(),
            record: Record::new(kind, &caller.name),
            caller,
            result,
            attempts: Vec::new(),
            lease: None,
            compared: None,
            stands: false,
            progress: None,
            turn: None,
            made: OnceLock::new(),
            cut_short: false,
            mask: Mask::default(),
            env: Vec::new(),
            warmth: Vec::new(),
            primary: None,
            aliases: None,
            barred: false,
        }
    }

    /// A step before the skill starts, unless the call is cancelled or overdue first.
    pub async fn unless_cancelled<T>(
        &self,
        step: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let nesting = &self.request.nesting;
        if nesting.is_overdue() {
            return Err(nesting::overdue());
        }
        tokio::select! {
            biased;
            () = self.cancel.cancelled() => Err(verdict::cancelled_early()),
            done = step => done,
            () = clock::until(nesting.deadline) => Err(nesting::overdue()),
        }
    }

    /// Its id as a span of its trace: the random end of its own.
    pub fn span_id(&self) -> String {
        self.result.execution_id[19..].replace('-', "")
    }

    /// Its record, as things stand.
    pub fn as_record(&self) -> Record {
        let result = &self.result;
        Record {
            caller: self.caller.name.clone(),
            user_id: self.caller.user.clone(),
            skill_id: result.skill_id.clone(),
            version: result.version.clone(),
            execution_id: Some(result.execution_id.clone()),
            trace_id: Some(result.trace_id.clone()),
            status: Some(result.status.name().into()),
            code: result.error.as_ref().map(|failure| failure.code.clone()),
            source: result.error.as_ref().map(|failure| failure.source),
            attempts: Some(result.attempts),
            duration_ms: Some(result.duration_ms),
            input_hash: result.input_hash.clone(),
            output_hash: result.output_hash.clone(),
            duplicate_of: result.duplicate_of.clone(),
            standby_for: result.standby_for.clone(),
            step: self.request.nesting.step.clone(),
            fallback: result
                .fallback
                .as_ref()
                .map(|fallback| fallback.tier.clone()),
            ..self.record.clone()
        }
    }
}

/// A key in the store that stands for all of `parts`.
pub fn key(parts: &impl serde::Serialize) -> String {
    hex::encode(Sha256::digest(json::to_string(parts)))
}
