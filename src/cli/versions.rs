//! `sandbox promote`, `rollback`, `canary`, `deprecate` and `remove`.

use std::time::Duration;

use clap::Args;

use super::output::{eprint_line, print_line};
use super::target::{self, TokenFlag};
use crate::admin::AdminSession;
use crate::base::id::{SkillId, SkillName};
use crate::base::units::Unit;
use crate::install;
use crate::result::{Code, Failure};

#[derive(Args)]
#[command(
    after_help = "Examples:\n  sandbox promote weather.forecast\n  sandbox promote weather.forecast 1.3.0"
)]
pub struct Promote {
    /// A published skill
    #[arg(value_parser = target::name)]
    id: SkillName,
    /// [default: the canary, or else the latest version]
    version: Option<String>,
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
        change(&self.token, |session| {
            session.promote(&with_version(self.id, self.version)?)
        })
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
