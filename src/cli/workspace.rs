//! `--workspace` and `--dry-run`, and `sandbox diff`, `apply` and `undo`.

use std::env;
use std::io::{BufWriter, Write};
use std::path::PathBuf;

use clap::Args;

use super::output::{self, Stdout, eprint_line, internal, print_json, print_line};
use crate::config::home::Home;
use crate::result::{Changes, Failure};
use crate::store;
use crate::workspace::{Concluded, Recorded, Wanted, Workspace, recover_all};

/// How many changed paths `run` names.
const MAX_NAMED: usize = 5;

#[derive(Args)]
pub struct WorkspaceFlags {
    /// Start programs in this folder. A call's changes reach it only if the call succeeds
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// Keep the changes to the workspace aside, for `sandbox diff` and `sandbox apply`
    #[arg(long, requires = "workspace")]
    dry_run: bool,
}

impl WorkspaceFlags {
    pub fn open(&self) -> Result<Option<Workspace>, Failure> {
        let Some(folder) = &self.workspace else {
            return Ok(None);
        };
        let workspace = Workspace::new(folder)?;
        Ok(Some(if self.dry_run {
            workspace.dry_run()
        } else {
            workspace
        }))
    }
}

#[derive(Args)]
struct Which {
    /// The call's execution id [default: the last call in the workspace that you are in, or else in any]
    execution_id: Option<String>,
    /// Look only among the calls in this workspace
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// Print the list of changes as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
#[command(
    after_help = "Examples:\n  sandbox run --workspace . --dry-run -- ./format.sh\n  sandbox diff"
)]
pub struct Diff {
    #[command(flatten)]
    which: Which,
}

#[derive(Args)]
#[command(
    after_help = "Examples:\n  sandbox apply\n  sandbox apply 01a2d617-6df9-72a7-9deb-50651b7a40a3\n\nNothing is applied if one of the files has been changed since."
)]
pub struct Apply {
    #[command(flatten)]
    which: Which,
}

#[derive(Args)]
#[command(
    after_help = "Examples:\n  sandbox undo\n\nEach undo goes one call further back. Nothing is undone if one of the files has been changed since."
)]
pub struct Undo {
    #[command(flatten)]
    which: Which,
}

impl Diff {
    pub fn main(self) -> Result<(), Failure> {
        let recorded = self.which.find(Wanted::Last)?;
        let changes = recorded.changes()?;
        if self.which.json {
            print_as_json(&recorded, &changes);
            return Ok(());
        }
        let state = if changes.applied {
            "applied to"
        } else {
            "not applied to"
        };
        print_line(&format!(
            "The call {}, {state} {}:",
            recorded.execution_id(),
            recorded.workspace().display()
        ));
        let mut out = BufWriter::new(Stdout);
        match recorded.diff(&mut out).and_then(|()| out.flush()) {
            Err(error) if !output::is_lost() => Err(internal(error)),
            _ => Ok(()),
        }
    }
}

impl Apply {
    pub fn main(self) -> Result<(), Failure> {
        let recorded = self.which.find(Wanted::Last)?;
        self.which.print("Applied", &recorded, &recorded.apply()?);
        Ok(())
    }
}

impl Undo {
    pub fn main(self) -> Result<(), Failure> {
        let recorded = self.which.find(Wanted::LastApplied)?;
        self.which.print("Undid", &recorded, &recorded.undo()?);
        Ok(())
    }
}

impl Which {
    fn find(&self, default: Wanted) -> Result<Recorded, Failure> {
        let home = Home::find().ok_or_else(store::no_state_folder)?;
        let workspace = self.workspace.as_ref().map(Workspace::new).transpose()?;
        let wanted = self.execution_id.as_deref().map_or(default, Wanted::Call);
        Recorded::find(
            &home.state,
            workspace.as_ref(),
            env::current_dir().ok().as_deref(),
            wanted,
        )
    }

    fn print(&self, verb: &str, recorded: &Recorded, changes: &Changes) {
        if self.json {
            return print_as_json(recorded, changes);
        }
        print_line(&format!(
            "{verb} the call {} in {}:",
            recorded.execution_id(),
            recorded.workspace().display()
        ));
        for file in &changes.files {
            print_line(&format!("  {:8} {}", file.change.name(), file.path));
        }
        if changes.more > 0 {
            print_line(&format!("  and {} more", changes.more));
        }
    }
}

fn print_as_json(recorded: &Recorded, changes: &Changes) {
    let json = serde_json::json!({
        "execution_id": recorded.execution_id(),
        "workspace": recorded.workspace().to_string_lossy(),
        "changes": changes,
    });
    print_json(&json, false);
}

/// Rolls back what a killed process left half applied. Every command begins with this.
pub fn recover() {
    for line in Home::find()
        .iter()
        .flat_map(|home| recover_all(&home.state))
    {
        eprint_line(&format!("sandbox: {line}"));
    }
}

/// Says on stderr what `run` changed. Fails if that could not be applied.
pub fn report(concluded: Concluded, execution_id: &str) -> Result<(), Failure> {
    for warning in &concluded.warnings {
        eprint_line(&format!("sandbox: {warning}"));
    }
    if let Some(changes) = &concluded.changes {
        let named = changes.files.iter().take(MAX_NAMED);
        let mut list =
            Vec::from_iter(named.map(|file| format!("{} {}", file.change.name(), file.path)));
        if let more @ 1.. = changes.files.len() + changes.more - list.len() {
            list.push(format!("and {more} more"));
        }
        let (state, command) = if changes.applied {
            ("applied", "undo")
        } else {
            ("not applied", "apply")
        };
        eprint_line(&format!(
            "sandbox: {state}: {} (sandbox {command} {execution_id})",
            list.join(", ")
        ));
    }
    concluded.failure.map_or(Ok(()), Err)
}
