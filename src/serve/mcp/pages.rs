//! Lists in pages. Some clients read only the first page, so a page holds all that fits.

use std::sync::Arc;

use rmcp::ErrorData;
use rmcp::model::PaginatedRequestParams;
use serde::Serialize;

use super::context::{Context, internal_error, memory};
use crate::admin::AdminSession;
use crate::admin::catalog::Listing;
use crate::base::digest::sha256;
use crate::base::json;
use crate::policy::access::Caller;
use crate::result::Failure;
use crate::serve::memory::LISTING_BYTES;
use crate::serve::server::Server;

/// Several times what a model's context holds.
const PAGE_BYTES: usize = 4 << 20;
/// A page is held as a tree, and then as text.
const MEMORY_FACTOR: usize = 8;

pub struct Page<T> {
    pub items: Vec<T>,
    pub next_cursor: Option<String>,
    bytes: usize,
}

/// Which page is asked for.
pub struct Cursor {
    /// The last skill of the page before. It is empty for the first page.
    after: String,
}

impl Cursor {
    pub fn is_first(&self) -> bool {
        self.after.is_empty()
    }

    /// The items that `describe` gives for those of `listings` that belong on this page.
    pub fn page<T: Serialize>(
        &self,
        listings: &[Listing],
        max_items: usize,
        describe: impl Fn(&Listing) -> Option<T>,
    ) -> Page<T> {
        let mut page = Page {
            items: Vec::new(),
            next_cursor: None,
            bytes: 0,
        };
        let mut last = &self.after;
        for listing in listings
            .iter()
            .filter(|listing| listing.skill_id > self.after)
        {
            if page.bytes >= PAGE_BYTES || page.items.len() >= max_items {
                page.next_cursor = Some(written(last));
                break;
            }
            if let Some(item) = describe(listing) {
                page.bytes += json::to_string(&item).len();
                page.items.push(item);
            }
            last = &listing.skill_id;
        }
        page
    }
}

/// A cursor has a checksum, so that one which no server gave is known as such.
fn written(after: &str) -> String {
    format!("{after}:{}", &sha256(after)[..8])
}

fn parse(cursor: Option<String>) -> Result<Cursor, ErrorData> {
    let cursor = cursor.unwrap_or_default();
    let (after, _) = cursor.split_once(':').unwrap_or_default();
    if !cursor.is_empty() && cursor != written(after) {
        let message = "that cursor did not come from this server; list again without one";
        return Err(ErrorData::invalid_params(message, None));
    }
    Ok(Cursor {
        after: after.into(),
    })
}

/// Has `fill` make the page that `params` asks for, from the skills that the caller sees.
pub async fn list<T: Send + 'static>(
    server: &Arc<Server>,
    caller: Caller,
    params: Option<PaginatedRequestParams>,
    context: &Context,
    fill: impl FnOnce(&AdminSession, &[Listing], Cursor) -> Page<T> + Send + 'static,
) -> Result<Page<T>, ErrorData> {
    let cursor = parse(params.and_then(|params| params.cursor))?;
    memory(context).grow_for_work(LISTING_BYTES).await;
    let page = server.with_session(caller, move |session| {
        Ok::<_, Failure>(fill(session, &session.list(false)?, cursor))
    });
    let page = page.await.map_err(internal_error)?;
    memory(context).add((page.bytes * MEMORY_FACTOR).saturating_sub(LISTING_BYTES));
    Ok(page)
}
