//! `sandbox lock` and `sandbox sync`.

use std::path::PathBuf;

use clap::Args;

use super::installing::{self, ApplyFlags};
use super::output::{eprint_line, internal, print, print_line, warn};
use super::target::{self, TokenFlag};
use crate::install::{Planner, lock_file};
use crate::policy::Terms;
use crate::result::{Code, Failure};

#[derive(Args)]
#[command(
    after_help = "Examples:\n  sandbox lock > skills.lock\n\nIt holds no grant. `sandbox sync` reads it."
)]
pub struct Lock {
    #[command(flatten)]
    token: TokenFlag,
}

const SYNC_EXAMPLES: &str = "\
Examples:
  sandbox sync skills.lock
  sandbox sync skills.lock --check

An added skill that the file lacks is deprecated, and keeps its files and grants.";

#[derive(Args)]
#[command(after_help = SYNC_EXAMPLES)]
pub struct Sync {
    /// A file from `sandbox lock`
    #[arg(value_name = "FILE")]
    file: PathBuf,
    /// Change nothing: list the differences, and exit with 1 if there is one
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    apply: ApplyFlags,
    #[command(flatten)]
    token: TokenFlag,
}

impl Lock {
    pub fn main(self) -> Result<(), Failure> {
        let here = std::env::current_dir().map_err(internal)?;
        let mut warnings = Vec::new();
        let text = self
            .token
            .with_session(|session| lock_file::write(session, &here, &mut warnings))?;
        print(&text);
        for warning in warnings {
            warn(&warning);
        }
        Ok(())
    }
}

impl Sync {
    pub fn main(self) -> Result<u8, Failure> {
        let locked = lock_file::read(&self.file)?;
        self.token.with_session(|session| {
            let planner = Planner::new(session, &eprint_line)?;
            let extra = planner.extra(&locked);
            if self.check {
                let mut differences = Vec::from_iter(locked.iter().filter_map(|skill| planner.difference(skill)));
                differences.extend(extra.iter().map(|name| format!("{name} is not in the lock file")));
                for difference in &differences {
                    print_line(difference);
                }
                if differences.is_empty() {
                    print_line(&format!("The added skills match {}", self.file.display()));
                }
                return Ok(u8::from(!differences.is_empty()));
            }
            let plan = planner.sync(&locked);
            let exit = installing::carry_out(session, &planner, plan, &Terms::default(), self.apply.options(), &self.apply)?;
            for name in extra {
                let id = target::name(&name).map_err(|reason| Code::INTERNAL.because(reason))?;
                session.deprecate(&id, true)?;
                print_line(&format!("Deprecated {name}, which is not in the lock file. To have it back: sandbox deprecate --undo {name}"));
            }
            Ok(exit)
        })
    }
}
