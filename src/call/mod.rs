//! The pipeline that every call goes through, whatever its door.

mod admission;
mod attempt;
pub(crate) mod command;
mod contract;
mod files;
pub(crate) mod health;
mod hints;
mod invocation;
mod request;
mod result;
pub(crate) mod verdict;

use std::fmt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::Instant;

use sandbox_runner::Runner;

use crate::broker::Broker;
use crate::failure::{Code, Failure};
use crate::home::Home;
use crate::host::Host;
use crate::json::Json;
use crate::skill::{Grants, Skill, Source};
use crate::store::Store;
use admission::Ledger;
use attempt::Attempt;
use files::inputs::Files;
use files::out_folder::OutFolder;
use files::state::State;
use invocation::Invocation;
pub use request::Request;
pub use result::{CallResult, Denied, Health, Isolation, OutputFile, Status, Usage};

/// Loads skills and calls them. One is enough for a program, and tasks can share it.
pub struct Sandbox {
    host: Host,
    broker: Broker,
    ledger: Ledger,
}

impl Sandbox {
    /// Keeps health where the `sandbox` command does: in `$SANDBOX_HOME`, or the XDG state folder.
    pub fn new() -> Self {
        Self::with_state(Home::find())
    }

    /// Keeps health in `folder`, which is created if need be.
    pub fn with_home(folder: impl Into<PathBuf>) -> Self {
        Self::with_state(Some(Home::at(folder.into())))
    }

    /// Keeps nothing between calls, so no skill is ever unhealthy, and `$SKILL_STATE` starts empty.
    pub fn stateless() -> Self {
        Self {
            host: Host::new(Runner::new(), Home::find()),
            broker: Broker::default(),
            ledger: Ledger::None,
        }
    }

    fn with_state(home: Option<Home>) -> Self {
        let ledger = home.as_ref().map_or(Ledger::Homeless, |home| {
            Ledger::Store(Store::new(home.state.clone()))
        });
        Self {
            host: Host::new(Runner::new(), home),
            broker: Broker::default(),
            ledger,
        }
    }

    pub(crate) fn with_runner(mut self, runner: Runner) -> Self {
        self.host.runner = runner;
        self
    }

    /// Loads the skill at `path`: a manifest, or the folder that holds one. None of its code runs.
    pub fn load(&self, path: impl AsRef<Path>, grants: &Grants) -> Result<Skill, Failure> {
        self.grant(Source::read(path.as_ref())?, grants)
    }

    pub(crate) fn grant(&self, source: Source, grants: &Grants) -> Result<Skill, Failure> {
        Skill::load(source, grants, &self.host)
    }

    /// Calls `skill` once. Whatever happens is in the result. Dropping the future kills the call.
    pub async fn call(&self, skill: &Skill, request: impl Into<Request>) -> CallResult {
        self.call_until(skill, &request.into(), std::future::pending())
            .await
    }

    /// As `call`, but if `cancel` completes first, the result is `CANCELLED`.
    pub(crate) async fn call_until(
        &self,
        skill: &Skill,
        request: &Request,
        cancel: impl Future<Output = ()>,
    ) -> CallResult {
        let began = Instant::now();
        let mut result = CallResult::begin(Some(&skill.source.manifest));
        let answer = self.pipeline(skill, request, cancel, &mut result).await;
        result.conclude(answer, began.elapsed())
    }

    async fn pipeline(
        &self,
        skill: &Skill,
        request: &Request,
        cancel: impl Future<Output = ()>,
        result: &mut CallResult,
    ) -> Result<Json, Failure> {
        let mut cancel = pin!(cancel);
        authorize(skill, request)?;

        let (input, mut files) = contract::input(skill, request)?;
        let invocation = Invocation::new(skill, &input, "")?;
        result.input_hash = Some(unless(&mut cancel, files.hash(skill, &input)).await?);
        let out = request
            .out
            .as_ref()
            .map(|path| OutFolder::open(path, skill))
            .transpose()?;

        let provision = self.broker.provide(
            self.host.config()?,
            &skill.granted,
            &skill.source.path.to_string_lossy(),
        )?;

        let _turn = admission::take_turn(skill)?;
        let ticket = self.ledger.admit(skill, request.force, result)?;

        let state = unless(&mut cancel, self.take_state(skill, &mut files)).await?;

        let attempt = Attempt {
            skill,
            request,
            input,
            state,
            provision: &provision,
            invocation,
            files,
            out,
        };
        let exit = attempt.run(cancel, result).await;
        let answer = exit
            .and_then(|exit| contract::output(skill, &exit, &provision.mask, &mut result.warnings));

        ticket.record(answer.as_ref().err(), result);
        answer
    }

    /// Adds the skill's kept files to `files`. Without a store, it starts with none and keeps none.
    async fn take_state(&self, skill: &Skill, files: &mut Files) -> Result<Option<State>, Failure> {
        let (true, Ledger::Store(store)) = (skill.granted.state, &self.ledger) else {
            return Ok(None);
        };
        let (state, kept) = State::take(store.folder(), skill).await?;
        files.inline.extend(kept);
        Ok(Some(state))
    }
}

/// A step before the skill starts, unless `cancel` completes first.
async fn unless<T>(
    cancel: impl Future<Output = ()>,
    step: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    tokio::select! {
        biased;
        () = cancel => Err(verdict::cancelled_early()),
        done = step => done,
    }
}

fn authorize(skill: &Skill, request: &Request) -> Result<(), Failure> {
    if skill.source.manifest.confirm && !request.confirm {
        let failure = Code::CONFIRMATION_REQUIRED
            .because(format!("{} must be confirmed for each call", skill.id()));
        return Err(
            failure.suggest("If this call is what the user wants, repeat it with --confirm.")
        );
    }
    Ok(())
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
            .field("home", &self.host.home)
            .finish_non_exhaustive()
    }
}
