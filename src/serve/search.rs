//! A server's searches.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use serde_json::json;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use uuid::Uuid;

use super::Gateway;
use crate::base::sync::lock;
use crate::policy::access::Caller;
use crate::result::Failure;
use crate::search::Found;

/// Each takes a thread, and with a model every core that it can.
const AT_ONCE: usize = 8;

/// Places for searches, of which one caller gets at most half.
pub struct Places {
    all: Arc<Semaphore>,
    shares: Mutex<HashMap<String, Weak<Semaphore>>>,
}

impl Default for Places {
    fn default() -> Self {
        Self {
            all: Arc::new(Semaphore::new(AT_ONCE)),
            shares: Mutex::default(),
        }
    }
}

impl Places {
    /// Neither semaphore is ever closed.
    async fn take(&self, caller: &str) -> [Option<OwnedSemaphorePermit>; 2] {
        [
            self.share(caller).acquire_owned().await.ok(),
            Arc::clone(&self.all).acquire_owned().await.ok(),
        ]
    }

    fn share(&self, caller: &str) -> Arc<Semaphore> {
        let mut shares = lock(&self.shares);
        shares.retain(|_, share| share.strong_count() > 0);
        shares
            .get(caller)
            .and_then(Weak::upgrade)
            .unwrap_or_else(|| {
                let share = Arc::new(Semaphore::new(AT_ONCE / 2));
                shares.insert(caller.into(), Arc::downgrade(&share));
                share
            })
    }
}

impl Gateway {
    /// `parent` is the caller's trace and span. The query may be a user's own words, so it is not logged.
    pub(super) async fn search(
        self: &Arc<Self>,
        caller: Caller,
        query: String,
        top: Option<usize>,
        parent: Option<(String, String)>,
    ) -> Result<Found, Failure> {
        let began = Instant::now();
        let name = caller.name.clone();
        let gateway = Arc::clone(self);
        let turn = self.searches.take(&name).await;
        let folders = *self.changes.borrow();
        let found = self
            .look(caller, move |session| {
                (gateway.searcher.search(session, folders, &query, top), turn).0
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

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn one_caller_cannot_take_every_place() {
        let places = Places::default();
        let fill =
            |caller| Vec::from_iter(std::iter::from_fn(|| places.take(caller).now_or_never()));
        let held = ["a", "b", "c"].map(fill);
        assert_eq!(held.each_ref().map(Vec::len), [4, 4, 0]);
        drop(held);
        assert_eq!(fill("c").len(), 4);
        assert_eq!(lock(&places.shares).len(), 1);
    }
}
