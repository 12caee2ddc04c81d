//! The library's front end.

use std::fmt;
use std::path::{Path, PathBuf};

use sandbox_runner::Runner;
use tokio_util::sync::CancellationToken;

use super::request::{Request, Target};
use super::run::run;
use super::supervisor::{Storage, Supervisor};
use crate::base::sync::offload;
use crate::config::home::Home;
use crate::manifest::Source;
use crate::policy::Grants;
use crate::registry::Skill;
use crate::result::{CallResult, Changes, Failure};
use crate::workspace::{Recorded, Wanted};

/// Loads skills and calls them. One is enough for a program, and tasks can share it.
pub struct Sandbox(Supervisor);

impl Sandbox {
    /// Uses the state folder of the `sandbox` command: `$SANDBOX_HOME`, or the XDG one. With this constructor and with
    /// [`Self::with_home`], `$SANDBOX_STORE` or `config.toml` can name a PostgreSQL store.
    pub fn new() -> Self {
        Self(Supervisor::new(
            Home::find(),
            Runner::new(),
            Storage::Everything,
        ))
    }

    /// Uses `folder` for its state and its `config.toml`, and creates it if need be.
    pub fn with_home(folder: impl Into<PathBuf>) -> Self {
        Self(Supervisor::new(
            Some(Home::at(folder.into())),
            Runner::new(),
            Storage::Everything,
        ))
    }

    /// Keeps nothing between calls: no health, no record and no `$SKILL_STATE`. It has no registry, and does not
    /// recognize duplicates.
    pub fn stateless() -> Self {
        Self(Supervisor::new(
            Home::find(),
            Runner::new(),
            Storage::Nothing,
        ))
    }

    /// Loads the skill at `path`: a manifest, a flow, or the folder that holds one. None of its code runs.
    pub fn load(&self, path: impl AsRef<Path>, grants: &Grants) -> Result<Skill, Failure> {
        Skill::load(Source::read(path.as_ref())?, grants, &self.0.host)
    }

    /// Calls `skill`. Whatever happens is in the result. Dropping the future kills the call, and leaves its outcome
    /// unknown.
    pub async fn call(&self, skill: &Skill, request: impl Into<Request>) -> CallResult {
        run(
            &self.0,
            Target::Loaded(skill.clone()),
            &request.into(),
            CancellationToken::new(),
        )
        .await
    }

    /// Calls a published skill, with the grants that it was published with. `name` is `ID`, or such as `ID@1.3.0` or
    /// `ID@latest`.
    pub async fn dispatch(&self, name: &str, request: impl Into<Request>) -> CallResult {
        run(
            &self.0,
            Target::name(name),
            &request.into(),
            CancellationToken::new(),
        )
        .await
    }

    /// Applies the changes that a dry run or a failed call left aside, as `sandbox apply` does.
    pub async fn apply(&self, execution_id: &str) -> Result<Changes, Failure> {
        self.with_changes(execution_id, Recorded::apply).await
    }

    /// Takes back what a call changed in its workspace, as `sandbox undo` does. Returns what that has changed.
    pub async fn undo(&self, execution_id: &str) -> Result<Changes, Failure> {
        self.with_changes(execution_id, Recorded::undo).await
    }

    async fn with_changes(
        &self,
        execution_id: &str,
        action: fn(&Recorded) -> Result<Changes, Failure>,
    ) -> Result<Changes, Failure> {
        let state_folder = self.0.required_store()?.folder().to_owned();
        let id = execution_id.to_owned();
        offload(move || {
            action(&Recorded::find(
                &state_folder,
                None,
                None,
                Wanted::Call(&id),
            )?)
        })
        .await
    }
}

impl Default for Sandbox {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Sandbox {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter
            .debug_struct("Sandbox")
            .field("home", &self.0.host.home)
            .finish_non_exhaustive()
    }
}
