//! What crosses the seam: all that an executor is given for one attempt, and all that it gives back.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use sandbox_runner::StartKind;
use serde::Serialize;

use super::api::AnswerApi;
use super::definition::Definition;
use super::footprint::Footprint;
use super::host::Host;
use super::input::Input;
use super::interrupt::Interrupt;
use super::transcript::Transcript;
use crate::base::json::Json;
use crate::base::mask::Mask;
use crate::result::{CallResult, Changes, Denied, Effect, Failure, Isolation, OutputFile, Usage};
use crate::workspace::{Pending, Workspace};

/// Whether an executor gets ready for an attempt as soon as it is loaded.
#[derive(Clone, Copy, PartialEq)]
pub enum Warmup {
    /// A call is about to come, so the first sandbox is built while the rest of the skill loads.
    Now,
    /// The skill may never be called.
    OnFirstCall,
}

/// One attempt to run a skill.
pub struct Attempt<'a> {
    pub skill: &'a Arc<Definition>,
    pub input: &'a Input,
    pub context: Context<'a>,
    pub interrupt: Interrupt<'a>,
    /// A timeout for this attempt, such as the one that a flow's step sets. It can only shorten the skill's own.
    pub step_timeout: Option<Duration>,
    /// How long to wait for a device, `$SKILL_STATE` or a copy of the workspace that another call has locked.
    pub lock_timeout: Option<Duration>,
    /// The state folder. Without one, `$SKILL_STATE` starts empty and is not kept.
    pub state_folder: Option<&'a Path>,
    pub workspace: Option<&'a Workspace>,
    /// Whether the call has `--out`, so that its files may be larger than a result can be.
    pub has_out_folder: bool,
    pub answer_api: AnswerApi<'a>,
    /// The executor reports its processes here, and waits here for memory before it reads an output.
    pub footprint: &'a Footprint,
    /// Where the program's streams go, if the call's front end shows them.
    pub transcript: Option<&'a Transcript>,
}

/// What a skill is told about its call. A program finds it in `$SKILL_CONTEXT`, with its timeout.
#[derive(Serialize)]
pub struct Context<'a> {
    pub execution_id: &'a str,
    pub trace_id: &'a str,
    pub session_id: Option<&'a str>,
    pub user_id: Option<&'a str>,
    /// Only the permissions that the skill requires, not all that its caller holds.
    pub permissions: BTreeSet<&'a String>,
    pub retry_count: u32,
    pub backoff_delay_ms: u64,
    pub original_input_hash: &'a str,
    pub idempotency_key: &'a str,
}

/// How an attempt went.
pub struct Attempted {
    pub effect: Effect,
    pub output: Result<Output, Failure>,
    /// What it changed in its workspace. The pipeline applies that if the output proves valid.
    pub changes: Option<Pending>,
    pub observed: Observed,
}

/// What a skill that reported success has printed. It is not yet parsed or validated.
pub struct Output {
    pub bytes: Vec<u8>,
    pub exit_code: i32,
    /// What it changed that is to last, if this output proves valid.
    pub commit: Option<Commit>,
}

/// Makes an attempt's changes last. It returns a warning if it cannot, because the caller must still get the answer.
pub type Commit = Box<dyn FnOnce() -> Option<String> + Send>;

/// Starts the skill ahead of another call like the one that has ended. Only a server runs this.
pub type Prestart = Box<dyn FnOnce(Arc<Host>) -> BoxFuture<'static, ()> + Send + Sync>;

/// What an executor saw of an attempt, whether or not it succeeded.
#[derive(Default)]
pub struct Observed {
    pub usage: Option<Usage>,
    pub isolation: Option<Isolation>,
    pub denied: Vec<Denied>,
    /// The protected paths that it was kept from. The result names them only if the call fails.
    pub withheld: Vec<Denied>,
    /// The end of the skill's log, with secrets masked.
    pub stderr: String,
    pub metadata: Option<Json>,
    pub files: Vec<OutputFile>,
    pub changes: Option<Changes>,
    pub warnings: Vec<String>,
    /// Hides the secrets that the skill was given.
    pub mask: Mask,
    /// How ready the sandbox was, for each attempt that got one.
    pub start_kinds: Vec<StartKind>,
    pub prestart: Option<Prestart>,
    /// Whether the attempt used up the time, or the number of calls, that a parent call left it, or the host had no
    /// core or no disk space for it. That is not the skill's fault.
    pub hit_inherited_limit: bool,
}

impl Attempt<'_> {
    /// The most time that the call's parents allow from now.
    pub fn inherited_timeout(&self) -> Option<Duration> {
        let time_left = self.interrupt.time_left();
        time_left.into_iter().chain(self.step_timeout).min()
    }
}

impl Observed {
    /// Adds a later attempt. Usage and warnings add up, and the rest is the last attempt's.
    pub fn add_attempt(&mut self, later: Self) {
        self.usage = Usage::sum(self.usage, later.usage);
        self.isolation = later.isolation.or(self.isolation.take());
        self.denied = later.denied;
        self.stderr = later.stderr;
        self.metadata = later.metadata;
        self.withheld = later.withheld;
        // An attempt that never started has no usage, and must not cost the caller the files of one that did.
        if later.usage.is_some() {
            self.files = later.files;
            self.changes = later.changes;
        }
        self.warnings.extend(later.warnings);
        self.mask = later.mask;
        self.start_kinds.extend(later.start_kinds);
        self.prestart = later.prestart;
        self.hit_inherited_limit = later.hit_inherited_limit;
    }

    /// Adds what one of a flow's steps used, changed and was denied. The flow's isolation is the weakest of its steps'.
    pub fn add_step(&mut self, step: &mut CallResult) {
        self.usage = Usage::sum(self.usage, step.usage);
        let both = self
            .isolation
            .take()
            .into_iter()
            .chain(step.isolation.take());
        self.isolation = both.min_by_key(|isolation| {
            (
                isolation.level == "full",
                isolation.layers.len(),
                Reverse(isolation.missing.len()),
            )
        });
        if let Some(later) = step.changes.take() {
            self.changes = Some(match self.changes.take() {
                Some(earlier) => earlier.followed_by(later),
                None => later,
            });
        }
        step.denied.retain(|denied| !self.denied.contains(denied));
        self.denied.append(&mut step.denied);
    }
}
