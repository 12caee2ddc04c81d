//! `sandbox promote`, `rollback`, `canary`, `deprecate` and `remove`.

use std::time::Duration;

use clap::Args;

use super::output::{eprint_line, print_line};
use super::period::period;
use super::runtime::runtime;
use super::signals::Signals;
use super::target::{self, TokenFlag};
use crate::admin::AdminSession;
use crate::base::id::{SkillId, SkillName};
use crate::base::units::Unit;
use crate::install;
use crate::manifest::Source;
use crate::pipeline::{Request, Target, run_until};
use crate::result::{Code, Failure};

const PROMOTE_EXAMPLES: &str = "\
Examples:
  sandbox promote weather.forecast
  sandbox promote weather.forecast 1.3.0
  sandbox promote meter.rtu 1.1.0 --trial 10m";

#[derive(Args)]
#[command(after_help = PROMOTE_EXAMPLES)]
pub struct Promote {
    /// A published skill
    #[arg(value_parser = target::name)]
    id: SkillName,
    /// [default: the canary, or else the latest version]
    version: Option<String>,
    /// Run its probe first, and go back to the version before it if it proves worse within this time
    #[arg(long, value_name = "TIME", value_parser = period)]
    trial: Option<Duration>,
    #[command(flatten)]
    token: TokenFlag,
}

#[derive(Args)]
#[command(after_help = "Examples:\n  sandbox rollback weather.forecast")]
pub struct Rollback {
    /// A published skill
    #[arg(value_parser = |id: &str| SkillId::try_from(id.to_owned()))]
    id: SkillId,
    #[command(flatten)]
    token: TokenFlag,
}

const CANARY_EXAMPLES: &str = "\
Examples:
  sandbox canary weather.forecast 1.4.0 --percent 10
  sandbox canary weather.forecast 1.4.0 --percent 5 --ramp=30m

It is withdrawn if it turns unhealthy, or is clearly worse than stable. `promote` and `rollback` end it too.";

#[derive(Args)]
#[command(after_help = CANARY_EXAMPLES)]
pub struct Canary {
    /// A published skill
    #[arg(value_parser = target::name)]
    id: SkillName,
    /// One of its versions
    version: Option<String>,
    /// Its share of the users; with 0, only those who ask for ID@canary
    #[arg(long, value_name = "N", value_parser = percent)]
    percent: u8,
    /// Double its share after each 40 good calls, and at least this time
    #[arg(long, value_name = "TIME", num_args = 0..=1, default_missing_value = "0s", value_parser = |time: &str| Unit::Time.parse(time))]
    ramp: Option<u64>,
    #[command(flatten)]
    token: TokenFlag,
}

#[derive(Args)]
#[command(
    after_help = "Examples:\n  sandbox deprecate weather.forecast@1.2.0\n  sandbox deprecate --undo weather.forecast"
)]
pub struct Deprecate {
    /// ID@VERSION, or ID for every version
    #[arg(value_parser = target::name)]
    skill: SkillName,
    /// Take it back
    #[arg(long)]
    undo: bool,
    #[command(flatten)]
    token: TokenFlag,
}

#[derive(Args)]
#[command(
    after_help = "Examples:\n  sandbox remove weather.forecast@1.2.0\n  sandbox remove weather.forecast --all"
)]
pub struct Remove {
    /// ID@VERSION, or ID with --all
    #[arg(value_parser = target::name)]
    skill: SkillName,
    /// Remove every version
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    token: TokenFlag,
}

impl Promote {
    pub fn main(self) -> Result<(), Failure> {
        let name = with_version(self.id, self.version)?;
        change(&self.token, |session| match self.trial {
            None => session.promote(&name),
            Some(time) => session.promote_on_trial(&name, time, |name, source| {
                pass_probe(session, name, source)
            }),
        })
    }
}

fn pass_probe(session: &AdminSession, name: &SkillName, source: &Source) -> Result<(), Failure> {
    let Some(request) = Request::probe(&source.manifest, session.caller.clone()) else {
        eprint_line(&format!(
            "{name} has no probe under [health], so only its calls will try it."
        ));
        return Ok(());
    };
    let runtime = runtime()?;
    let _entered = runtime.enter();
    let signals = Signals::catch().map_err(|error| Code::INTERNAL.because(error.to_string()))?;
    let target = Target::name(name.to_string());
    let result = runtime.block_on(run_until(
        session.supervisor,
        target,
        &request.force(),
        signals.wait(),
    ));
    match result.error {
        None => Ok(()),
        Some(failure) => Err(Code::CHANGE_REFUSED
            .because(format!(
                "{name} failed its probe, and was not promoted: {failure}"
            ))
            .suggest(format!("For its log: sandbox logs {}", result.execution_id))),
    }
}

impl Rollback {
    pub fn main(self) -> Result<(), Failure> {
        change(&self.token, |session| session.rollback(&self.id))
    }
}

impl Canary {
    pub fn main(self) -> Result<(), Failure> {
        let name = with_version(self.id, self.version)?;
        if name.is_unversioned() {
            return Err(Code::INVALID_CONFIG.because(format!(
                "name the canary's version too, as in: sandbox canary {name} latest"
            )));
        }
        change(&self.token, |session| {
            session.start_canary(&name, self.percent, self.ramp.map(Duration::from_millis))
        })
    }
}

impl Deprecate {
    pub fn main(self) -> Result<(), Failure> {
        change(&self.token, |session| {
            session.deprecate(&self.skill, !self.undo)
        })
    }
}

impl Remove {
    pub fn main(self) -> Result<(), Failure> {
        if self.skill.is_unversioned() != self.all {
            let id = &self.skill.id;
            return Err(Code::INVALID_CONFIG.because(format!(
                "write {id}@VERSION for one version, or {id} --all for every one"
            )));
        }
        let on_wait =
            || eprint_line("New calls are refused. Waiting for the running calls to end.");
        change(&self.token, |session| {
            let message = session.remove(&self.skill, on_wait)?;
            install::remove_unused_packages(session)?;
            Ok(message)
        })
    }
}

fn change(
    token: &TokenFlag,
    work: impl FnOnce(&AdminSession) -> Result<String, Failure>,
) -> Result<(), Failure> {
    token.with_session(work).map(|message| print_line(&message))
}

/// `ID VERSION` and `ID@VERSION` are the same.
fn with_version(id: SkillName, version: Option<String>) -> Result<SkillName, Failure> {
    let name = version.map_or(Ok(id.clone()), |version| {
        target::name(&format!("{id}@{version}"))
    });
    name.map_err(|reason| Code::INVALID_CONFIG.because(reason))
}

fn percent(written: &str) -> Result<u8, &'static str> {
    let number = written.trim().trim_end_matches('%').parse().ok();
    number
        .filter(|number| *number <= 100)
        .ok_or("it must be a whole number from 0 to 100")
}
