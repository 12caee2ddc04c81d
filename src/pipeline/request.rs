//! What a caller asks for.

use std::path::PathBuf;
use std::sync::Arc;

use hyper::body::Bytes;
use serde_json::Value;

use super::nesting::Nesting;
use crate::base::json;
use crate::base::memory::Reservation;
use crate::exec::Transcript;
use crate::manifest::SkillLabel;
use crate::manifest::skill_toml::Manifest;
use crate::policy::Grants;
use crate::policy::access::{Caller, Credential};
use crate::registry::Skill;
use crate::result::Failure;
use crate::workspace::Workspace;

/// The skill that a call is for.
#[derive(Clone)]
pub enum Target {
    /// A skill that was loaded from a path, or is in a flow's folder.
    Loaded(Skill),
    /// A name for the registry to resolve, with the operator's flags for this call.
    Name(String, Grants),
    /// An added skill, for the caller's own shell command. The input is `{"command", "stdin"}`.
    Command(String, Grants),
    /// The front end refused the call. The refusal is still recorded, with the skill's name if its manifest could be
    /// read.
    Refused(Option<SkillLabel>, Failure),
}

impl Target {
    /// A name with no flags.
    pub fn name(name: impl Into<String>) -> Self {
        Self::Name(name.into(), Grants::new())
    }
}

/// One call's input, and who makes it. A [`Value`] converts into one.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub(crate) input: Bytes,
    pub(crate) files: Vec<(String, PathBuf)>,
    pub(crate) out: Option<PathBuf>,
    pub(crate) force: bool,
    pub(crate) confirm: bool,
    pub(crate) user: Option<String>,
    pub(crate) credential: Credential,
    pub(crate) key: Option<String>,
    pub(crate) session_id: Option<String>,
    /// Whether the caller asks for the canary, if there is one.
    pub(crate) canary: bool,
    /// The trace id and the span id of whatever makes the call.
    pub(crate) parent: Option<(String, String)>,
    pub(crate) purpose: Purpose,
    pub(crate) nesting: Nesting,
    /// The job's id, if a worker makes this call for a job.
    pub(crate) job: Option<String>,
    /// What caused the call, beside its caller, such as a message's topic. It goes into the call's record.
    pub(crate) cause: Value,
    /// What the call holds of a server's memory budget.
    pub(crate) memory: Reservation,
    /// Gets the streams of the call's own program. The calls that it makes have none.
    pub(crate) transcript: Option<Arc<Transcript>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Purpose {
    #[default]
    Ordinary,
    /// The call is another call's fallback, and gets no fallback of its own.
    Fallback,
    /// The call only checks the skill's health. It is not retried, and the manifest's `dedupe` does not apply.
    Probe,
}

impl Request {
    /// The maximum size of the input, in bytes.
    pub(crate) const MAX_INPUT: usize = 16 << 20;

    /// A call whose input is this JSON text. Text that is not JSON gives `INVALID_INPUT`, and empty text means `{}`.
    pub fn from_json(text: impl Into<Vec<u8>>) -> Self {
        Self {
            input: Bytes::from(text.into()),
            ..Self::default()
        }
    }

    /// A call of the manifest's probe, if it has one.
    pub(crate) fn probe(manifest: &Manifest, caller: Caller) -> Option<Self> {
        Some(Self {
            credential: Credential::Known(caller),
            purpose: Purpose::Probe,
            ..Self::from_json(manifest.health.probe.as_ref()?.0.clone())
        })
    }

    /// Adds a host file or folder to one of the skill's file fields, read-only and without a copy.
    /// This is a grant, so `path` must not come from an untrusted caller.
    pub fn file(mut self, field: impl Into<String>, path: impl Into<PathBuf>) -> Self {
        self.files.push((field.into(), path.into()));
        self
    }

    /// Saves the skill's output files under `folder`, replacing any files with the same names. The result then has each
    /// file's path instead of its content.
    pub fn out(mut self, folder: impl Into<PathBuf>) -> Self {
        self.out = Some(folder.into());
        self
    }

    /// Starts the skill in a private copy of `workspace`. The result's `changes` says what it changed there.
    pub fn workspace(mut self, workspace: &Workspace) -> Self {
        self.nesting.workspace = Some(workspace.clone());
        self
    }

    /// Runs the skill even if it is unhealthy. The call then counts as a trial.
    pub fn force(mut self) -> Self {
        self.force = true;
        self
    }

    /// Marks the call as one of a series that repeats on a timer. It runs whatever other calls have done to the skill's
    /// health, until three calls in a row with its input have failed.
    pub fn tick(mut self) -> Self {
        self.nesting.is_tick = true;
        self
    }

    /// Confirms the call, for a skill whose manifest has `confirm = true`.
    pub fn confirm(mut self) -> Self {
        self.confirm = true;
        self
    }

    /// Says on whose behalf the call is made. The skill sees it as `user_id`.
    pub fn user(mut self, id: impl Into<String>) -> Self {
        self.user = Some(id.into());
        self
    }

    /// Makes the call with a token's permissions, and not as the operator.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.credential = Credential::Token(token.into());
        self
    }

    /// Runs the skill once for all of this caller's calls with this key, and gives each the result.
    pub fn idempotency_key(mut self, key: impl Into<String>) -> Self {
        self.key = Some(key.into());
        self
    }

    /// The workspace that the call's program gets. A probe must change nothing, and has none.
    pub(super) fn program_workspace(&self) -> Option<&Workspace> {
        if self.purpose == Purpose::Probe {
            return None;
        }
        self.nesting.workspace.as_ref()
    }
}

impl From<Value> for Request {
    fn from(input: Value) -> Self {
        Self::from_json(json::to_string(&input))
    }
}
