//! Which tools a caller is offered: the shared ones, and then each other skill's own.

use rmcp::model::Tool;

use super::context::Client;
use super::endpoint::{Endpoint, ToolMode};
use super::pages::{Cursor, Page};
use super::{shared_tools, tools};
use crate::admin::AdminSession;
use crate::admin::catalog::Listing;
use crate::workspace::Workspace;

/// This blocks.
pub fn page(
    endpoint: &Endpoint,
    session: &AdminSession,
    listings: &[Listing],
    cursor: &Cursor,
    client: Client,
) -> Page<Tool> {
    let shared = shared_tools::definitions(endpoint, &session.caller, listings);
    let mut page = cursor.page(listings, usize::MAX, |listing| {
        let is_reserved = !shared.is_empty() && shared_tools::NAMES.contains(&&*listing.skill_id);
        if endpoint.tool_mode == ToolMode::Search || listing.added().is_some() || is_reserved {
            return None;
        }
        let mut card = session.card(listing).ok()?;
        card.read_only &= endpoint
            .server
            .workspace()
            .is_none_or(Workspace::is_dry_run);
        let mut tool = tools::tool(listing, &card);
        // A tool with an output schema must always give structured content.
        if client == Client::Agent {
            tool.output_schema = None;
        }
        Some(tool)
    });
    if cursor.is_first() {
        page.items.splice(..0, shared);
    }
    page
}
