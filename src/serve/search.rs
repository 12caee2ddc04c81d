//! A search, as the HTTP and MCP front ends make it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::Value;
use tracing::Level;
use uuid::Uuid;

use super::server::Server;
use crate::policy::access::Caller;
use crate::result::Failure;
use crate::search::Found;

/// `parent` is the caller's trace id and span id. The query may be a user's own words, so it is not logged.
pub async fn search(
    server: &Arc<Server>,
    caller: Caller,
    query: String,
    top: Option<usize>,
    parent: Option<(String, String)>,
) -> Result<Found, Failure> {
    let began = Instant::now();
    let caller_name = caller.name.clone();
    let permits = server.search_limiter.acquire(&caller_name).await;
    let generation = *server.skills_generation.borrow();
    let shared = Arc::clone(server);
    let found = server.with_session(caller, move |session| {
        // The search goes on if its client leaves, so its own thread holds the permits.
        let _permits = permits;
        shared.searcher.search(session, generation, &query, top)
    });
    let found = found.await?;
    let trace_id = parent.map_or_else(|| Uuid::new_v4().simple().to_string(), |(trace, _)| trace);
    log_search(&found, &trace_id, &caller_name, began.elapsed());
    Ok(found)
}

fn log_search(found: &Found, trace_id: &str, caller: &str, duration: Duration) {
    let millis = |time: Duration| time.as_micros() as f64 / 1000.0;
    let hits = Value::from_iter(found.hits.iter().map(|hit| hit.skill_id.as_str()));
    // An event's level must be a constant.
    macro_rules! log {
        ($level:expr, $message:expr) => {
            tracing::event!(
                $level,
                event = "search",
                trace_id,
                caller,
                ranking = found.ranking,
                model = found.model,
                hits.json = %hits,
                duration_ms = millis(duration),
                embedding_ms = found.embedding_time.map(millis),
                "{}",
                $message
            )
        };
    }
    match &found.warning {
        Some(warning) => log!(Level::WARN, warning),
        None => log!(Level::INFO, found.ranking),
    }
}
