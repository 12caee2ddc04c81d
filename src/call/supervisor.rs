//! What a program holds in order to make calls.

use std::fmt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::{Mutex, OnceLock};

use sandbox_runner::Runner;
use tokio_util::sync::CancellationToken;

use super::gate::Gate;
use super::head_start::Guess;
use super::progress::Call;
use super::record::Tallies;
use super::resolve::Loaded;
use super::{CallResult, Request, Service, Target};
use crate::broker::Broker;
use crate::failure::Failure;
use crate::home::Home;
use crate::host::Host;
use crate::skill::{Grants, Skill, Source};
use crate::store::Store;

/// Loads skills and calls them. One is enough for a program, and tasks can share it.
pub struct Sandbox {
    pub(crate) host: Host,
    pub(super) broker: Broker,
    /// `None` by the operator's choice. An error if there should be one, and there is no place for it.
    store: OnceLock<Result<Option<Store>, Failure>>,
    /// Whether a skill that is not published leaves no trace but its records.
    for_tests: bool,
    pub(super) loaded: Loaded,
    pub(super) guess: Mutex<Option<Guess>>,
    pub(super) tallies: Tallies,
    pub(super) gate: Gate,
    pub(crate) service: OnceLock<Service>,
}

impl Sandbox {
    /// Uses the state folder of the `sandbox` command: `$SANDBOX_HOME`, or the XDG one. With either
    /// constructor, `$SANDBOX_STORE` or `config.toml` can name a PostgreSQL store.
    pub fn new() -> Self {
        Self::assemble(Home::find(), OnceLock::new())
    }

    /// Uses `folder` for its state and its `config.toml`, and creates it if need be.
    pub fn with_home(folder: impl Into<PathBuf>) -> Self {
        Self::assemble(Some(Home::at(folder.into())), OnceLock::new())
    }

    /// Keeps nothing between calls: no health, no record and no `$SKILL_STATE`. It has no registry,
    /// and knows no duplicate.
    pub fn stateless() -> Self {
        Self::assemble(Home::find(), Ok(None).into())
    }

    fn assemble(home: Option<Home>, store: OnceLock<Result<Option<Store>, Failure>>) -> Self {
        Self {
            host: Host::new(Runner::new(), home),
            broker: Broker::default(),
            store,
            for_tests: false,
            loaded: Loaded::default(),
            guess: Mutex::default(),
            tallies: Tallies::default(),
            gate: Gate::default(),
            service: OnceLock::new(),
        }
    }

    /// For the test cases of a skill that calls published ones.
    pub(crate) fn for_tests() -> Self {
        let mut sandbox = Self::new();
        sandbox.for_tests = true;
        sandbox
    }

    pub(crate) fn with_runner(mut self, runner: Runner) -> Self {
        self.host.runner = runner;
        self
    }

    /// How many calls are running, and how many wait for their turn.
    pub(crate) fn load_now(&self) -> (usize, usize) {
        self.gate.load()
    }

    pub(crate) fn store(&self) -> Result<Option<&Store>, Failure> {
        self.store
            .get_or_init(|| self.host.store().map(Some))
            .as_ref()
            .map(Option::as_ref)
            .map_err(Failure::clone)
    }

    /// Where its health, its claims and its state are kept.
    pub(super) fn store_of(&self, skill: &Skill) -> Result<Option<&Store>, Failure> {
        Ok(self
            .store()?
            .filter(|_| !self.for_tests || skill.published.is_some()))
    }

    /// Loads the skill at `path`: a manifest, a flow, or the folder that holds one. None of its code runs.
    pub fn load(&self, path: impl AsRef<Path>, grants: &Grants) -> Result<Skill, Failure> {
        Skill::load(Source::read(path.as_ref())?, grants, &self.host)
    }

    /// Calls `skill`. Whatever happens is in the result. Dropping the future kills the call, and
    /// leaves its outcome unknown.
    pub async fn call(&self, skill: &Skill, request: impl Into<Request>) -> CallResult {
        self.call_until(
            Target::Loaded(skill),
            &request.into(),
            std::future::pending(),
        )
        .await
    }

    /// Calls a published skill, with the grants that it was published with. `name` is `ID`, or such as
    /// `ID@1.3.0` or `ID@latest`.
    pub async fn dispatch(&self, name: &str, request: impl Into<Request>) -> CallResult {
        self.call_until(
            Target::Published(name, &Grants::new()),
            &request.into(),
            std::future::pending(),
        )
        .await
    }

    /// If `cancel` completes first, the result is `CANCELLED`.
    pub(crate) async fn call_until(
        &self,
        target: Target<'_>,
        request: &Request,
        cancel: impl Future<Output = ()>,
    ) -> CallResult {
        let cancelled = CancellationToken::new();
        let mut call = pin!(self.pipeline(target, Call::new(request, cancelled.clone())));
        tokio::select! {
            biased;
            () = cancel => cancelled.cancel(),
            result = &mut call => return result,
        }
        call.await
    }
}

impl Default for Sandbox {
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        self.save_tallies();
    }
}

impl fmt::Debug for Sandbox {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter
            .debug_struct("Sandbox")
            .field("home", &self.host.home)
            .finish_non_exhaustive()
    }
}
