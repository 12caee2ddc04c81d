//! `sandbox verify`.

use clap::Args;

use super::output::eprint_line;
use super::table;
use super::target::TokenFlag;
use crate::admin::verify::Heads;
use crate::result::Failure;

const EXAMPLES: &str = "\
Examples:
  sandbox verify
  sandbox verify --head \"$(cat saved-head)\"

It exits with 1 if a check fails.";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Verify {
    /// What `sandbox audit verify` printed earlier, to find a cut tail or a rewritten log
    #[arg(long, value_name = "NUMBER:HASH")]
    head: Option<Heads>,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    token: TokenFlag,
}

impl Verify {
    pub fn main(self) -> Result<u8, Failure> {
        let saved = self.head.unwrap_or_default();
        let findings = self.token.with_session(|session| session.inspect(&saved))?;
        table::list(
            self.json,
            &findings,
            ["CHECKED", "RESULT", "DETAILS"],
            |finding| {
                let result = if finding.ok { "ok" } else { "FAILED" };
                [
                    finding.subject.clone(),
                    result.into(),
                    finding.details.clone(),
                ]
            },
        )?;
        for finding in &findings {
            if let Some(remedy) = &finding.remedy
                && !self.json
            {
                eprint_line(&format!("{}: {remedy}", finding.subject));
            }
        }
        Ok(findings.iter().any(|finding| !finding.ok).into())
    }
}
