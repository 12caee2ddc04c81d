//! The one result that every door gives.

use sandbox_runner::{Finished, Gap};
use serde::Serialize;
use uuid::Uuid;

use crate::broker::Traffic;
use crate::failure::{Failure, Level};
use crate::json::Json;
use crate::skill::manifest::Manifest;

/// How a call went. It serializes to the JSON that `sandbox exec` prints, where a key with nothing
/// to say is left out.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CallResult {
    /// The outcome in one word.
    pub status: Status,
    /// The skill's answer. There exactly on success.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub payload: Option<Json>,
    /// There exactly on failure.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Failure>,
    /// From the manifest, if that could be read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub skill_id: Option<String>,
    /// From the manifest, if that could be read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// The skill's health after this call, if the call got as far as asking.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub health: Option<Health>,
    /// This call's own id.
    pub execution_id: String,
    /// The id of the piece of work that it belongs to, as in W3C Trace Context.
    pub trace_id: String,
    /// How often the skill's program was started.
    pub attempts: u32,
    /// Wall time, checks included.
    pub duration_ms: f64,
    /// What the program used, if it ran.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    /// What confined it, if it ran.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub isolation: Option<Isolation>,
    /// What it tried and was refused, without being ended for it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub denied: Vec<Denied>,
    /// What it left in `$SKILL_OUT`, if it ended by itself and did not crash.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<OutputFile>,
    /// The object that it wrote to `$SKILL_METADATA`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<Json>,
    /// What went wrong around the call without changing its outcome.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// SHA-256 of the input, with defaults filled in and files by their content.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input_hash: Option<String>,
    /// SHA-256 of the payload.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_hash: Option<String>,
    /// The last 8 KiB of the skill's log. Escape it to show it.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub stderr: String,
}

/// A call's outcome in one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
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

/// Whether a skill takes calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Health {
    /// It does.
    Healthy,
    /// It is refused until its next trial.
    Unhealthy,
}

/// What a skill's whole process tree used.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Usage {
    /// User and system time.
    pub cpu_ms: f64,
    /// The most that it held at once.
    pub peak_memory_bytes: u64,
    /// What it sent to its proxy and its clients, if it had any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes_sent: Option<u64>,
    /// What they sent to it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes_received: Option<u64>,
}

/// What confined a call.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Isolation {
    /// `full`, `landlock` or `weak`.
    pub level: String,
    /// Those of `namespaces`, `landlock`, `seccomp`, `rlimits` and `cgroup` that were in force.
    pub layers: Vec<String>,
    /// What enforced the memory limit: `cgroup` or `watchdog`.
    pub memory: String,
    /// What its level usually has, and this host would not give: `proc`, `seccomp_listener`,
    /// `unprivileged_user` or `file_modes`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub missing: Vec<String>,
}

/// Something that a skill was refused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Denied {
    /// `syscall`, `host`, `connections` or `client`.
    pub kind: String,
    /// Which one. Escape it to show it.
    pub name: String,
    /// The flag that would allow a host, or more connections.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flag: Option<String>,
}

/// A regular file that a skill made.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OutputFile {
    /// Its path within the output folder.
    pub name: String,
    /// In bytes.
    pub size: u64,
    /// Of its content, in hex.
    pub sha256: String,
    /// Whether it has the execute bit.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub executable: bool,
    /// Its content, unless it has a `path`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base64: Option<String>,
    /// Where it was written on the host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
}

impl CallResult {
    /// A result that is still to be concluded.
    pub(crate) fn begin(manifest: Option<&Manifest>) -> Self {
        Self {
            status: Status::TempFailure,
            payload: None,
            error: None,
            skill_id: manifest.map(|manifest| manifest.id.to_string()),
            version: manifest.map(|manifest| manifest.version.0.to_string()),
            health: None,
            execution_id: Uuid::now_v7().to_string(),
            trace_id: Uuid::new_v4().simple().to_string(),
            attempts: 0,
            duration_ms: 0.0,
            usage: None,
            isolation: None,
            denied: Vec::new(),
            files: Vec::new(),
            metadata: None,
            warnings: Vec::new(),
            input_hash: None,
            output_hash: None,
            stderr: String::new(),
        }
    }

    pub(crate) fn conclude(
        mut self,
        answer: Result<Json, Failure>,
        took: std::time::Duration,
    ) -> Self {
        self.duration_ms = millis(took);
        self.status = match answer.as_ref().map_err(|failure| failure.level) {
            Ok(_) => Status::Success,
            Err(Level::Transient) => Status::TempFailure,
            Err(Level::Recoverable | Level::Unrecoverable) => Status::PermFailure,
            Err(Level::Catastrophic) => Status::Catastrophic,
        };
        self.output_hash = answer.as_ref().ok().map(Json::hash);
        match answer {
            Ok(payload) => self.payload = Some(payload),
            Err(failure) => self.error = Some(failure),
        }
        self
    }

    /// Takes in the runner's measurements.
    pub(crate) fn note(
        &mut self,
        Finished {
            outcome, isolation, ..
        }: &Finished,
    ) {
        self.usage = Some(Usage::new(outcome.usage));
        self.isolation = Some(Isolation::new(isolation));
        let denied = outcome.denied.iter().map(|name| Denied {
            kind: "syscall".into(),
            name: name.clone(),
            flag: None,
        });
        self.denied = denied.collect();
    }

    /// Takes in the broker's, after those.
    pub(crate) fn note_traffic(&mut self, traffic: Traffic) {
        if let Some(usage) = &mut self.usage {
            (usage.bytes_sent, usage.bytes_received) = (Some(traffic.sent), Some(traffic.received));
        }
        self.denied.extend(traffic.denied);
        self.warnings.extend(traffic.warnings);
    }
}

impl Usage {
    pub(crate) fn new(usage: sandbox_runner::Usage) -> Self {
        Self {
            cpu_ms: millis(usage.cpu),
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

fn millis(time: std::time::Duration) -> f64 {
    time.as_micros() as f64 / 1000.0
}
