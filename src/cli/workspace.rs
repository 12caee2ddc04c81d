//! `--workspace` and `--dry-run`.

use std::path::PathBuf;

use clap::Args;

use crate::result::Failure;
use crate::workspace::Workspace;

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
