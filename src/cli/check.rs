//! `sandbox check`.

use std::path::PathBuf;

use clap::Args;
use sandbox_runner::Runner;

use super::explain;
use super::grants::GrantFlags;
use super::output::{print_line, warn};
use super::target::{self, TokenFlag};
use crate::author::asks;
use crate::author::check::{self, Findings};
use crate::base::id::SkillName;
use crate::config::home::Home;
use crate::exec::Host;
use crate::flow::mermaid;
use crate::manifest::Source;
use crate::policy::Grants;
use crate::result::Failure;

const EXAMPLES: &str = "\
Examples:
  sandbox check ./report
  sandbox check ./plots/plot.skill.toml --runtime .venv --policy edge
  sandbox check skills/refund --mermaid > refund.mmd

It exits with 2 if it finds a mistake. A request that you have not granted is none.";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Check {
    /// The path of a manifest, a flow or a folder of them, or a published id
    skill: PathBuf,
    /// Print a flow as a Mermaid graph, in place of what it asks for
    #[arg(long)]
    mermaid: bool,
    #[command(flatten)]
    token: TokenFlag,
    #[command(flatten)]
    grants: GrantFlags,
}

impl Check {
    pub fn main(self) -> Result<u8, Failure> {
        let grants = self.grants.into();
        let host = Host::new(Runner::new(), Home::find());
        let config = &host.config()?;
        let sources = target::sources(&self.skill, &grants, &self.token)?.into_iter();
        let lookup = |name: &SkillName| {
            self.token
                .with_session(|session| session.source(&session.release(name)?))
        };
        let checked = sources.map(|opened| {
            let (source, flags) = opened?;
            if target::is_path(&self.skill)
                && let Some(warning) = config.unapplied_settings(&source)
            {
                warn(&warning);
            }
            let grants = config.grants_at_path(&source, &flags);
            report(
                &source,
                &grants,
                check::check(&source, &grants, config, &lookup)?,
                self.mermaid,
            )
        });
        Ok(checked
            .map(|checked| checked.unwrap_or_else(|failure| explain::fail(&failure)))
            .max()
            .unwrap_or(0))
    }
}

fn report(
    source: &Source,
    grants: &Grants,
    findings: Findings,
    as_graph: bool,
) -> Result<u8, Failure> {
    let id = &source.manifest.id;
    let version = &source.manifest.version.0;
    match &source.plan {
        Some(plan) if as_graph => mermaid::draw(plan).iter().for_each(|line| print_line(line)),
        None if as_graph => warn(&format!("{id} is no flow, and has no graph")),
        _ => {
            print_line(&format!("{id} {version}"));
            asks::describe(&source.manifest, grants)?
                .iter()
                .for_each(|sentence| print_line(&format!("  {sentence}")));
        }
    }
    for warning in &findings.warnings {
        warn(warning);
    }
    Ok(findings
        .mistakes
        .iter()
        .map(explain::fail)
        .max()
        .unwrap_or(0))
}
