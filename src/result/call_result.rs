//! The result of a call, which is the same on every front end.

use base64::prelude::{BASE64_STANDARD, Engine};
use sandbox_runner::Gap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::changes::Changes;
use super::effect::Effect;
use super::failure::{Code, Failure, Level};
use super::step::StepResult;
use crate::base::clock::{self, precise_millis};
use crate::base::digest::sha256;
use crate::base::json::{self, Json};
use crate::base::limits::Limits;

/// The result of a call. It serializes to the JSON that `sandbox exec` prints, where empty keys are left out.
// Stored, so its JSON names must not change.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct CallResult {
    /// The outcome in one word.
    pub status: Status,
    /// The skill's answer. Present if and only if the call succeeded.
    #[serde(
        default,
        deserialize_with = "json::present",
        skip_serializing_if = "Option::is_none"
    )]
    pub payload: Option<Json>,
    /// Present if and only if the call failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<Failure>,
    /// The skill's id, if its manifest could be read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub skill_id: Option<String>,
    /// The skill's version, if its manifest could be read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// The skill's health after this call, if the call got as far as the health check.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health: Option<Health>,
    /// When the call began, as RFC 3339 in UTC. Only a job's result that an earlier release stored has none.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub time: String,
    /// This call's own id.
    pub execution_id: String,
    /// The id of the trace that the call belongs to, as in W3C Trace Context.
    pub trace_id: String,
    /// How many times the skill's program was started. For a flow it is 1 once any step has run.
    pub attempts: u32,
    /// Wall time, checks included.
    pub duration_ms: f64,
    /// What the program used, if it ran.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    /// What confined the program, if it ran.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub isolation: Option<Isolation>,
    /// What the skill tried and was refused, without being killed for it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub denied: Vec<Denied>,
    /// The files that the skill left in `$SKILL_OUT`, if it exited by itself and did not crash.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<OutputFile>,
    /// What the call changed in its workspace, if it had one and changed anything.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changes: Option<Changes>,
    /// The steps of a flow that were reached, each after the steps that led to it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<StepResult>,
    /// The skill that a rule put in front of this one, if the error is that skill's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub precheck: Option<String>,
    /// What to use in place of the payload, after a failure.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fallback: Option<Fallback>,
    /// Whether this is an earlier call's result, and the skill did not run again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub deduplicated: bool,
    /// The `execution_id` of that earlier call.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub duplicate_of: Option<String>,
    /// The skill that was asked for, if it is in breach of its SLA and this one took the call.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub standby_for: Option<String>,
    /// The object that the skill wrote to `$SKILL_METADATA`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metadata: Option<Json>,
    /// What went wrong around the call without changing its outcome.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// SHA-256 of the input, with defaults filled in and files by their content.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub input_hash: Option<String>,
    /// SHA-256 of the payload.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output_hash: Option<String>,
    /// The last 8 KiB of the skill's log. Escape it before showing it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub stderr: String,
    /// The limits that the call ran under, for explaining the result.
    #[serde(skip)]
    pub(crate) limits: Limits,
    /// Whether this call's own work may have happened. A duplicate does no work, so it has not started.
    #[serde(skip)]
    pub(crate) effect: Effect,
    /// Whether a fallback skill or a flow's steps have done work that the same call would do again.
    #[serde(skip)]
    pub(crate) must_not_repeat: bool,
}

/// A substitute for the answer that a call did not get. The call has still failed.
// Stored, so its JSON names must not change.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Fallback {
    /// `cache`, `skill` or `static`; or `handler`, for the step that a flow routed the failure to.
    pub tier: String,
    /// The substitute payload. Unless it is a handler's, it meets the skill's output schema. A static fallback may have
    /// only a message.
    #[serde(
        default,
        deserialize_with = "json::present",
        skip_serializing_if = "Option::is_none"
    )]
    pub payload: Option<Json>,
    /// When a cached payload was made, as RFC 3339.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub as_of: Option<String>,
    /// The skill that was called in place of the one that failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub skill_id: Option<String>,
    /// A message for the end user. It may be the skill's own text, so escape it before showing it.
    pub user_message: String,
    /// What the end user can do next.
    pub next_actions: Vec<String>,
    /// For an admin: the `trace_id`, and the `input_hashes` of the skill's last three calls.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub alert: Option<Json>,
}

impl Fallback {
    pub(crate) const HANDLER: &str = "handler";
    /// The maximum length of `user_message`, in bytes.
    pub(crate) const MAX_MESSAGE_BYTES: usize = 4096;

    pub(crate) fn new(tier: &str, user_message: String) -> Self {
        Self {
            tier: tier.into(),
            payload: None,
            as_of: None,
            skill_id: None,
            user_message,
            next_actions: Vec::new(),
            alert: None,
        }
    }
}

/// A call's outcome in one word.
// Stored, so its JSON names must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Status {
    /// There is a payload.
    Success,
    /// The error is transient.
    TempFailure,
    /// The error is recoverable or unrecoverable.
    PermFailure,
    /// The skill crashed or broke a limit.
    Catastrophic,
}

impl Status {
    pub(crate) const NAMES: [&str; 4] = ["success", "temp_failure", "perm_failure", "catastrophic"];

    pub(crate) fn of(failure: Option<&Failure>) -> Self {
        match failure.map(|failure| failure.level) {
            None => Self::Success,
            Some(Level::Transient) => Self::TempFailure,
            Some(Level::Recoverable | Level::Unrecoverable) => Self::PermFailure,
            Some(Level::Catastrophic) => Self::Catastrophic,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Success => "success",
            Self::TempFailure => "temp_failure",
            Self::PermFailure => "perm_failure",
            Self::Catastrophic => "catastrophic",
        }
    }
}

/// Whether a skill has lately failed badly.
// Stored, so its JSON names must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Health {
    /// The skill takes calls.
    Healthy,
    /// The skill's last call failed badly. Its next call is a trial, or is refused.
    Unhealthy,
}

impl Health {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::Unhealthy => "unhealthy",
        }
    }
}

/// What a skill's whole process tree used.
// Stored, so its JSON names must not change.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Usage {
    /// User and system time.
    pub cpu_ms: f64,
    /// The most memory that the processes held at once.
    pub peak_memory_bytes: u64,
    /// The bytes that the skill sent to its proxy and its clients, if it had any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes_sent: Option<u64>,
    /// The bytes that the skill received from its proxy and its clients.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes_received: Option<u64>,
}

/// What confined a call.
// Stored, so its JSON names must not change.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Isolation {
    /// `full`, `landlock` or `weak`.
    pub level: String,
    /// Those of `namespaces`, `landlock`, `seccomp`, `rlimits` and `cgroup` that were in force.
    pub layers: Vec<String>,
    /// What enforced the memory limit: `cgroup` or `watchdog`.
    pub memory: String,
    /// The protections that this level usually has and this host lacks: `proc`, `seccomp_listener`, `unprivileged_user`
    /// or `file_modes`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub missing: Vec<String>,
}

/// Something that a skill was refused.
// Stored, so its JSON names must not change.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Denied {
    /// `syscall`, `host`, `connections`, `client`, `skill`, `file` for a host path that a failed program wanted, or
    /// `path` for a protected path.
    pub kind: String,
    /// The name of what was refused. Escape it before showing it.
    pub name: String,
    /// The flag that would allow it, if there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flag: Option<String>,
}

/// A regular file that a skill made.
// Stored, so its JSON names must not change.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct OutputFile {
    /// The file's path within the output folder.
    pub name: String,
    /// The file's size in bytes.
    pub size: u64,
    /// SHA-256 of the file's content, in hex.
    pub sha256: String,
    /// Whether the file has the execute bit.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub executable: bool,
    /// The file's content, unless it has a `path`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base64: Option<String>,
    /// Where the file was written on the host.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// Whether a secret in it was replaced with `*`s.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub masked: bool,
    /// Whether it took the place of a file that was at `path`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub replaced: bool,
}

impl OutputFile {
    pub(crate) fn new(name: String, content: &[u8], executable: bool) -> Self {
        Self {
            name,
            size: content.len() as u64,
            sha256: sha256(content),
            executable,
            base64: Some(BASE64_STANDARD.encode(content)),
            path: None,
            masked: false,
            replaced: false,
        }
    }

    /// The content, if the result has it.
    pub(crate) fn content(&self) -> Option<Vec<u8>> {
        BASE64_STANDARD.decode(self.base64.as_ref()?).ok()
    }
}

impl CallResult {
    /// A result with new ids and no outcome yet. [`Self::conclude`] gives it one.
    pub(crate) fn begin() -> Self {
        Self {
            status: Status::TempFailure,
            payload: None,
            error: None,
            skill_id: None,
            version: None,
            health: None,
            time: clock::timestamp(clock::now()),
            execution_id: Uuid::now_v7().to_string(),
            trace_id: Uuid::new_v4().simple().to_string(),
            attempts: 0,
            duration_ms: 0.0,
            usage: None,
            isolation: None,
            denied: Vec::new(),
            files: Vec::new(),
            changes: None,
            steps: Vec::new(),
            precheck: None,
            fallback: None,
            deduplicated: false,
            duplicate_of: None,
            standby_for: None,
            metadata: None,
            warnings: Vec::new(),
            input_hash: None,
            output_hash: None,
            stderr: String::new(),
            limits: Limits::default(),
            effect: Effect::NotStarted,
            must_not_repeat: false,
        }
    }

    /// The result for a failure that happened outside any call.
    pub(crate) fn from_failure(failure: Failure) -> Self {
        let mut result = Self::begin();
        result.conclude(Err(failure));
        result
    }

    pub(crate) fn conclude(&mut self, answer: Result<Json, Failure>) {
        self.status = Status::of(answer.as_ref().err());
        self.output_hash = answer.as_ref().ok().map(Json::hash);
        (self.payload, self.error) = match answer {
            Ok(payload) => (Some(payload), None),
            Err(failure) => (None, Some(failure)),
        };
    }

    /// If this call was made within another, what the other's result says of its changes to the workspace.
    pub(crate) fn changes_warning(&self) -> Option<String> {
        self.changes
            .as_ref()
            .filter(|changes| changes.applied && !self.deduplicated)?;
        let skill = self.skill_id.as_deref().unwrap_or_default();
        Some(format!(
            "{skill} changed the workspace, in the call {}",
            self.execution_id
        ))
    }

    /// Whether the sandbox failed the call with one of `codes`.
    pub(crate) fn is_any(&self, codes: &[Code]) -> bool {
        self.error
            .as_ref()
            .is_some_and(|failure| codes.iter().any(|code| failure.is(*code)))
    }
}

impl Usage {
    /// What two attempts, or two steps of a flow, used together.
    pub(crate) fn sum(one: Option<Self>, other: Option<Self>) -> Option<Self> {
        let add = |one: Option<u64>, other: Option<u64>| {
            one.into_iter().chain(other).reduce(u64::saturating_add)
        };
        one.into_iter().chain(other).reduce(|one, other| Self {
            cpu_ms: ((one.cpu_ms + other.cpu_ms) * 1000.0).round() / 1000.0,
            peak_memory_bytes: one.peak_memory_bytes.max(other.peak_memory_bytes),
            bytes_sent: add(one.bytes_sent, other.bytes_sent),
            bytes_received: add(one.bytes_received, other.bytes_received),
        })
    }

    pub(crate) fn new(usage: sandbox_runner::Usage) -> Self {
        Self {
            cpu_ms: precise_millis(usage.cpu),
            peak_memory_bytes: usage.peak_memory,
            bytes_sent: None,
            bytes_received: None,
        }
    }
}

impl Isolation {
    pub(crate) fn new(isolation: &sandbox_runner::Isolation) -> Self {
        let layers = [
            ("namespaces", isolation.level == sandbox_runner::Level::Full),
            ("landlock", isolation.landlock),
            ("seccomp", true),
            ("rlimits", true),
            ("cgroup", isolation.cgroup),
        ];
        let layers = layers
            .into_iter()
            .filter(|(_, on)| *on)
            .map(|(name, _)| name.into());
        let missing = isolation.gaps.iter().map(|gap| match gap {
            Gap::Proc => "proc",
            Gap::Listener => "seccomp_listener",
            Gap::UnprivilegedUser => "unprivileged_user",
            Gap::FileModes => "file_modes",
        });
        Self {
            level: isolation.level.name().into(),
            layers: layers.collect(),
            memory: if isolation.memory_cgroup {
                "cgroup"
            } else {
                "watchdog"
            }
            .into(),
            missing: missing.map(Into::into).collect(),
        }
    }
}
