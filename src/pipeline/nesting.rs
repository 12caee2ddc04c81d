//! What a call inherits from the calls that it is made within, and the bounds on all of them together.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use tokio::time::Instant;

use super::limiter::PermitId;
use super::repeats::Repeats;
use crate::exec::Definition;
use crate::manifest::recovery::Retry;
use crate::registry::Skill;
use crate::result::{Code, Failure};
use crate::workspace::Workspace;

const MAX_DEPTH: usize = 8;
/// How many nested calls one call from outside can lead to. Undo calls have a separate allowance of the same size.
const MAX_CALLS: u32 = 1000;

/// The skills that a flow began with, for all of its steps and those of the flows among them. Each is under the name
/// that a step has for it.
pub type Pins = BTreeMap<String, Skill>;

/// The default is for a call from outside.
#[derive(Clone, Debug, Default)]
pub struct Nesting {
    /// The id and the version of each parent call's skill, the outermost first.
    chain: Vec<(String, semver::Version)>,
    pub counts: Option<Arc<CallCounts>>,
    /// Whether this call, or a parent, undoes a flow's step.
    pub is_undo: bool,
    /// Whether this call, or a parent, is one tick of a series.
    pub is_tick: bool,
    /// Counts the series' repeated outcomes, if they get no records of their own.
    pub repeats: Option<Arc<Repeats>>,
    pub deadline: Option<Instant>,
    /// The concurrency permit of the nearest parent call that has one.
    pub parent_permit: Option<PermitId>,
    /// Each call that runs a program is a transaction of its own on it.
    pub workspace: Option<Workspace>,
    pub pins: Option<Arc<Pins>>,
    /// What a flow sets for this call alone: the step's id, each attempt's timeout, and the retries.
    pub step: Option<String>,
    pub timeout: Option<Duration>,
    pub retry: Option<Retry>,
}

/// How many calls one call from outside has led to. Undos are counted apart, so that no step can use up what they need.
#[derive(Debug, Default)]
pub struct CallCounts {
    ordinary: AtomicU32,
    undos: AtomicU32,
}

impl Nesting {
    /// The nesting of a call that is made by a call of `skill` with this nesting.
    pub fn within(
        &self,
        skill: &Definition,
        counts: Arc<CallCounts>,
        permit: Option<PermitId>,
    ) -> Self {
        let mut chain = self.chain.clone();
        chain.push((skill.id().into(), skill.version().clone()));
        Self {
            chain,
            counts: Some(counts),
            is_undo: self.is_undo,
            is_tick: self.is_tick,
            repeats: self.repeats.clone(),
            deadline: self.deadline,
            parent_permit: permit.or(self.parent_permit),
            workspace: self.workspace.clone(),
            ..Self::default()
        }
    }

    /// Counts a call, whether or not it will be refused.
    pub fn count(&self) -> Result<(), Failure> {
        let Some(counts) = &self.counts else {
            return Ok(());
        };
        let count = if self.is_undo {
            &counts.undos
        } else {
            &counts.ordinary
        };
        if count.fetch_add(1, Ordering::Relaxed) >= MAX_CALLS {
            return Err(Code::CALL_LIMIT
                .because(format!("one call can lead to {MAX_CALLS} others at most")));
        }
        Ok(())
    }

    /// Refuses a cycle, and a call that is nested too deep.
    pub fn check(&self, skill: &Definition) -> Result<(), Failure> {
        let is_cycle = self
            .chain
            .iter()
            .any(|(id, version)| id == skill.id() && version == skill.version());
        let (code, what) = match self.chain.len() {
            _ if is_cycle => (Code::CALL_CYCLE_DETECTED, "make a cycle".into()),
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

    /// The id of the skill that was called from outside, if this call is nested.
    pub fn outermost_skill(&self) -> Option<&str> {
        self.chain.first().map(|(id, _)| id.as_str())
    }

    /// Whether a parent call limits this one's time.
    pub fn limits_time(&self) -> bool {
        self.deadline.is_some() || self.timeout.is_some()
    }

    pub fn is_overdue(&self) -> bool {
        self.deadline
            .is_some_and(|deadline| deadline <= Instant::now())
    }

    /// Moves the deadline to `time` from now, unless it is sooner already.
    pub fn end_within(&mut self, time: Option<Duration>) {
        self.deadline = self
            .deadline
            .into_iter()
            .chain(time.map(|time| Instant::now() + time))
            .min();
    }
}
