//! `sandbox check`.

use std::path::PathBuf;

use clap::Args;

use super::exec::as_path;
use super::grants::GrantFlags;
use super::{complain, say, show};
use crate::author::{asks, check};
use crate::failure::Failure;
use crate::skill::folder::find_manifests;
use crate::skill::{Grants, Source};

const EXAMPLES: &str = "\
Examples:
  sandbox check ./report
  sandbox check ./plots/plot.skill.toml --runtime .venv --policy edge

It exits with 2 if it finds a mistake. A request that you have not granted is none.";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Check {
    /// The path of a manifest, or of a folder of them
    skill: PathBuf,
    #[command(flatten)]
    grants: GrantFlags,
}

impl Check {
    pub fn main(self) -> Result<u8, Failure> {
        let grants = self.grants.into();
        let manifests = find_manifests(as_path(&self.skill)?)?;
        let checked = manifests
            .iter()
            .map(|path| Source::read(path).and_then(|source| report(&source, &grants)));
        Ok(checked
            .map(|checked| checked.unwrap_or_else(|failure| complain(&failure)))
            .max()
            .unwrap_or(0))
    }
}

fn report(source: &Source, grants: &Grants) -> Result<u8, Failure> {
    let findings = check::check(source, grants)?;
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
