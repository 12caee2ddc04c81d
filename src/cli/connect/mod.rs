//! `sandbox connect`.

mod flags;

use std::borrow::Cow;
use std::fs;

use clap::Args;

use super::output::{print, print_line, warn};
use crate::base::text::shorten;
use crate::config::connect::{self, Agent, Settings};
use crate::result::{Code, Failure};
use flags::{McpFlags, TOKEN, WORKSPACE};

const EXAMPLES: &str = "\
Examples:
  sandbox connect claude
  sandbox connect codex -- --timeout 20m --deny secrets
  sandbox connect cursor --print

Run it in the project's folder. It changes only the entry \"sandbox\", and keeps what you have added to that.";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Connect {
    agent: Agent,
    /// Print the settings, and change no file
    #[arg(long)]
    print: bool,
    /// More arguments for `sandbox mcp`
    #[arg(last = true, value_name = "ARG")]
    flags: Vec<String>,
}

impl Connect {
    pub fn main(self) -> Result<(), Failure> {
        self.run()
            .map_err(|message| Code::INVALID_CONFIG.because(message))
    }

    fn run(self) -> Result<(), String> {
        let mcp = McpFlags::new();
        if mcp.has(&self.flags, TOKEN) {
            return Err(format!(
                "{TOKEN} would put the token in a file; set SANDBOX_TOKEN here and for the agent, and only its name is written"
            ));
        }
        let workspace = [WORKSPACE.into(), self.agent.workspace().into()];
        let asked = mcp.merge(&workspace, &self.flags);
        mcp.check(&asked)
            .map_err(|reason| format!("`sandbox mcp` would not start: {reason}"))?;
        if self.print {
            print(&connect::sample(self.agent, &asked)?);
            return Ok(());
        }

        let project = fs::canonicalize(".")
            .map_err(|error| format!("cannot find the current folder: {error}"))?;
        let settings = Settings::read(self.agent, &project)?;
        let new = if mcp.has(&settings.flags, WORKSPACE) {
            &self.flags
        } else {
            &asked
        };
        let flags = mcp.merge(&settings.flags, new);
        let saved = settings.save(&flags)?;
        let verb = if saved.has_changed {
            "now starts"
        } else {
            "already starts"
        };
        let shown = each_shortened(&mcp.beyond(&flags, &[])).join(" ");
        print_line(&format!(
            "{} {verb}: sandbox mcp {shown}",
            self.agent.file()
        ));
        print_line(self.agent.next_step());

        // An entry that came with a downloaded project could grant anything, and the user is about to approve it.
        let kept =
            each_shortened(&[mcp.beyond(&flags, &asked), saved.foreign_keys].concat()).join(", ");
        if !kept.is_empty() {
            warn(&format!(
                "the entry keeps what it had: {kept}. If you did not write that, read the file first"
            ));
        }
        if let Err(reason) = mcp.check(&flags) {
            warn(&format!(
                "`sandbox mcp` will not start until you mend the entry: {reason}"
            ));
        }
        for warning in &saved.warnings {
            warn(warning);
        }
        Ok(())
    }
}

/// No item is left out, however long those before it are.
fn each_shortened(items: &[String]) -> Vec<Cow<'_, str>> {
    items.iter().map(|item| shorten(item, 300)).collect()
}
