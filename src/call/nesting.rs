//! What a call inherits from the calls that it is made within, and the bounds on all of them together.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use tokio::time::Instant;

use super::Request;
use super::pins::Pins;
use super::progress::Call;
use crate::access::Credential;
use crate::failure::{Code, Failure};
use crate::skill::Skill;
use crate::skill::recovery::Retry;

const MAX_DEPTH: usize = 8;
/// How many calls one call can lead to, and again how many can undo those.
const MAX_CALLS: u32 = 1000;

/// The default is that of a call from outside.
#[derive(Clone, Debug, Default)]
pub struct Nesting {
    /// The id and the version of each, the outermost first.
    chain: Vec<(String, semver::Version)>,
    /// They have counts of their own, so that no step can use up what its undoing needs.
    made: Option<Arc<[AtomicU32; 2]>>,
    pub undoes: bool,
    pub deadline: Option<Instant>,
    /// The turn at the gate of the nearest that holds one.
    pub lender: Option<u64>,
    pub pins: Option<Arc<Pins>>,
    /// What a flow says of this call alone: its step's id, each attempt's timeout, and its retries.
    pub step: Option<String>,
    pub timeout: Option<Duration>,
    pub retry: Option<Retry>,
}

impl Nesting {
    /// Counts a call, whether or not it will be refused.
    pub fn count(&self) -> Result<(), Failure> {
        let made = self
            .made
            .as_ref()
            .map(|made| made[usize::from(self.undoes)].fetch_add(1, Ordering::Relaxed));
        if made.is_some_and(|made| made >= MAX_CALLS) {
            return Err(Code::CALL_LIMIT
                .because(format!("one call can lead to {MAX_CALLS} others at most")));
        }
        Ok(())
    }

    pub fn check(&self, skill: &Skill) -> Result<(), Failure> {
        let is_again = self
            .chain
            .iter()
            .any(|(id, version)| id == skill.id() && *version == skill.source.manifest.version.0);
        let (code, what) = match self.chain.len() {
            _ if is_again => (Code::CALL_CYCLE_DETECTED, "make a cycle".into()),
            MAX_DEPTH.. => (Code::CALL_LIMIT, format!("are more than {MAX_DEPTH} deep")),
            _ => return Ok(()),
        };
        let chain = Vec::from_iter(
            self.chain
                .iter()
                .map(|(id, _)| id.as_str())
                .chain([skill.id()]),
        );
        Err(code
            .because(format!("these calls {what}: {}", chain.join(" -> ")))
            .detail("chain", chain))
    }

    /// How long it may take from now, if that is bounded from outside.
    pub fn time_left(&self) -> Option<Duration> {
        let left = self
            .deadline
            .map(|deadline| deadline.saturating_duration_since(Instant::now()));
        left.into_iter().chain(self.timeout).min()
    }

    pub fn is_overdue(&self) -> bool {
        self.deadline
            .is_some_and(|deadline| deadline <= Instant::now())
    }

    /// It never gains time.
    pub fn end_within(&mut self, time: Option<Duration>) {
        self.deadline = self
            .deadline
            .into_iter()
            .chain(time.map(|time| Instant::now() + time))
            .min();
    }
}

impl Call<'_> {
    /// What a call that this call of `skill` makes begins as: the same caller's, in the same trace.
    pub fn child(&self, skill: &Skill) -> Request {
        let own = &self.request.nesting;
        let link = (
            skill.id().to_owned(),
            skill.source.manifest.version.0.clone(),
        );
        Request {
            credential: Credential::Known(self.caller.clone()),
            parent: Some((self.result.trace_id.clone(), self.span_id())),
            session_id: self.request.session_id.clone(),
            nesting: Nesting {
                chain: own.chain.iter().cloned().chain([link]).collect(),
                made: Some(Arc::clone(
                    own.made
                        .as_ref()
                        .unwrap_or_else(|| self.made.get_or_init(Arc::default)),
                )),
                undoes: own.undoes,
                deadline: own.deadline,
                lender: self.turn.or(own.lender),
                ..Nesting::default()
            },
            ..Request::default()
        }
    }
}

pub fn overdue() -> Failure {
    Code::TIMEOUT.because("the deadline passed before the skill could start")
}
