//! Makes a job's call, for a worker or for the server itself.

use std::sync::Arc;
use std::time::Duration;

use crate::pipeline::{Request, job};
use crate::policy::access::Caller;
use crate::serve::server::Server;

/// How soon to ask a store that has failed again.
const STORE_RETRY_DELAY: Duration = Duration::from_millis(500);

/// Makes the job's call once. Returns whether the job has ended.
pub async fn attempt(server: &Arc<Server>, id: &str) -> bool {
    let mut call = open(server, id).await;
    if let Some(Some((name, request))) = call {
        server.call(name, request, &server.abort).await;
        call = open(server, id).await;
    }
    matches!(call, Some(None))
}

/// The job's call, or `Some(None)` if the job is not open. Retries until the store answers, and returns `None` if the
/// server closes first.
async fn open(server: &Arc<Server>, id: &str) -> Option<Option<(String, Request)>> {
    loop {
        let id = id.to_owned();
        let open = server.with_session(Caller::ourselves(), move |session| {
            session.store.read(|tx| job::open(tx, &id))
        });
        if let Ok(open) = open.await {
            return Some(open);
        }
        let delay = tokio::time::sleep(STORE_RETRY_DELAY);
        server.closing.run_until_cancelled(delay).await?;
    }
}
