//! `sandbox check`.

use std::path::PathBuf;

use clap::Args;
use sandbox_runner::Runner;

use super::grants::GrantFlags;
use super::target::{self, TokenFlag};
use super::{complain, say, show};
use crate::author::{asks, check};
use crate::config::Config;
use crate::failure::Failure;
use crate::home::Home;
use crate::host::Host;
use crate::skill::{Grants, Source};

const EXAMPLES: &str = "\
Examples:
  sandbox check ./report
  sandbox check ./plots/plot.skill.toml --runtime .venv --policy edge

It exits with 2 if it finds a mistake. A request that you have not granted is none.";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Check {
    /// The path of a manifest or of a folder of them, or a published id
    skill: PathBuf,
    #[command(flatten)]
    token: TokenFlag,
    #[command(flatten)]
    grants: GrantFlags,
}

impl Check {
    pub fn main(self) -> Result<u8, Failure> {
        let (grants, host) = (self.grants.into(), Host::new(Runner::new(), Home::find()));
        let config = &host.config()?;
        let sources = target::sources(&self.skill, &grants, &self.token)?.into_iter();
        let checked = sources
            .map(|opened| opened.and_then(|(source, grants)| report(&source, &grants, config)));
        Ok(checked
            .map(|checked| checked.unwrap_or_else(|failure| complain(&failure)))
            .max()
            .unwrap_or(0))
    }
}

fn report(source: &Source, grants: &Grants, config: &Config) -> Result<u8, Failure> {
    let findings = check::check(source, grants, config)?;
    show(&format!(
        "{} {}",
        source.manifest.id, source.manifest.version.0
    ));
    for sentence in asks::describe(&source.manifest, grants)? {
        show(&format!("  {sentence}"));
    }
    for warning in &findings.warnings {
        say(&format!("sandbox: warning: {warning}"));
    }
    Ok(findings.mistakes.iter().map(complain).max().unwrap_or(0))
}
