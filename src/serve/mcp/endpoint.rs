//! What all the clients of one MCP server share.

use std::path::PathBuf;
use std::sync::Arc;

use super::kept::Kept;
use crate::admin::catalog::Listing;
use crate::policy::access::{Caller, RUN_CODE};
use crate::serve::server::Server;

/// How a client is shown the skills that were not added.
#[derive(Clone, Copy, PartialEq)]
pub enum ToolMode {
    PerSkill,
    /// They are found with one tool, and called with another.
    Search,
}

pub struct Endpoint {
    pub server: Arc<Server>,
    pub tool_mode: ToolMode,
    /// The folder of `--out`.
    pub out: Option<PathBuf>,
    pub kept: Kept,
}

impl Endpoint {
    pub fn new(server: &Arc<Server>, tool_mode: ToolMode, out: Option<PathBuf>) -> Arc<Self> {
        Arc::new(Self {
            kept: Kept::new(server.state_folder.clone()),
            server: Arc::clone(server),
            tool_mode,
            out,
        })
    }

    /// Whether a caller who sees `listings` is offered the tools that added skills share.
    pub fn shares_tools(&self, listings: &[Listing]) -> bool {
        self.server.workspace().is_some()
            || listings.iter().any(|listing| listing.added().is_some())
    }

    pub fn runs_commands(&self, caller: &Caller) -> bool {
        self.server.workspace().is_some() && caller.holds(RUN_CODE)
    }
}
