//! The seam. Each kind of skill is one variant of [`Executor`], in a folder of its own beside `process/`.
//!
//! An executor makes one attempt and reports it. It never retries, never uses the store, and cannot change the call.
//! Retries, the attempt log and output validation are the pipeline's, so every kind gets them.

use super::attempt::{Attempt, Attempted, Warmup};
use super::definition::Definition;
use super::host::Host;
use super::input::Input;
use super::process::Process;
use crate::manifest::Source;
use crate::policy::granted::Granted;
use crate::result::Failure;

/// A closed set, so that each `match` here shows what a new kind must decide.
pub enum Executor {
    /// A local program, in a new confined process for each attempt.
    Process(Process),
}

impl Executor {
    /// Chooses the kind from the manifest. This may block, and runs none of the skill's code.
    pub fn load(
        source: &Source,
        granted: &Granted,
        host: &Host,
        warmup: Warmup,
    ) -> Result<Self, Failure> {
        Process::load(source, granted, host, warmup).map(Self::Process)
    }

    /// Refuses an input that meets the skill's schema and still cannot be given to it. This comes before the call
    /// claims anything.
    pub fn check_input(&self, skill: &Definition, input: &Input) -> Result<(), Failure> {
        match self {
            Self::Process(_) => Process::check_input(skill, input),
        }
    }

    /// Runs the skill once. Nothing above this enforces anything while the skill runs, so each kind must:
    ///
    /// - keep the skill within its `Granted`, the timeout and the `output` limit too;
    /// - end when `attempt.interrupt` says so, or when `attempt.inherited_timeout()` has passed;
    /// - put the skill's secrets in `Observed::mask`;
    /// - report the `Effect`, and failures whose codes `pipeline/health.rs` can weigh.
    pub async fn attempt(&self, host: &Host, attempt: Attempt<'_>) -> Attempted {
        match self {
            Self::Process(process) => process.attempt(host, attempt).await,
        }
    }

    /// Frees what no call has needed since the last time. Returns whether anything is still kept ready.
    pub fn shrink(&self) -> bool {
        match self {
            Self::Process(process) => process.shrink(),
        }
    }
}
