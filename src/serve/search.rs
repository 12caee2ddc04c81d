//! A server's searches.

use std::sync::Arc;
use std::time::Instant;

use serde_json::json;
use uuid::Uuid;

use super::Gateway;
use crate::access::Caller;
use crate::failure::Failure;
use crate::search::Found;

/// Each takes a thread, and with a model every core that it can.
pub const AT_ONCE: usize = 8;

impl Gateway {
    /// `parent` is the caller's trace and span. The query may be a user's own words, so it is not logged.
    pub(super) async fn search(
        self: &Arc<Self>,
        caller: Caller,
        query: String,
        top: Option<usize>,
        parent: Option<(String, String)>,
    ) -> Result<Found, Failure> {
        let (began, name) = (Instant::now(), caller.name.clone());
        let (gateway, turn, folders) = (
            Arc::clone(self),
            Arc::clone(&self.searches).acquire_owned().await,
            *self.changes.borrow(),
        );
        let found = self
            .look(caller, move |desk| {
                (gateway.searcher.search(desk, folders, &query, top), turn).0
            })
            .await?;
        let millis = |time: std::time::Duration| time.as_micros() as f64 / 1000.0;
        let facts = json!({
            "trace_id": parent.map_or_else(|| Uuid::new_v4().simple().to_string(), |(trace, _)| trace),
            "caller": name,
            "ranking": found.ranking,
            "model": found.model,
            "hits": Vec::from_iter(found.hits.iter().map(|hit| &hit.skill_id)),
            "duration_ms": millis(began.elapsed()),
            "embedding_ms": found.embedding.map(millis),
        });
        match &found.warning {
            Some(warning) => self.log.warn("search", warning, facts),
            None => self.log.info("search", found.ranking, facts),
        }
        Ok(found)
    }
}
