//! The limit on concurrent searches.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::base::sync::lock;

/// A search takes a thread, and with a model every core that it can get.
const MAX_SEARCHES: usize = 8;
const MAX_SEARCHES_PER_CALLER: usize = MAX_SEARCHES / 2;

pub struct SearchLimiter {
    total: Arc<Semaphore>,
    by_caller: Mutex<HashMap<String, Weak<Semaphore>>>,
}

impl Default for SearchLimiter {
    fn default() -> Self {
        Self {
            total: Arc::new(Semaphore::new(MAX_SEARCHES)),
            by_caller: Mutex::default(),
        }
    }
}

impl SearchLimiter {
    /// Waits for one of the caller's permits, and then for one of the server's. Neither semaphore is ever closed.
    pub async fn acquire(&self, caller: &str) -> [Option<OwnedSemaphorePermit>; 2] {
        let callers = self.semaphore_of(caller).acquire_owned().await.ok();
        let servers = Arc::clone(&self.total).acquire_owned().await.ok();
        [callers, servers]
    }

    fn semaphore_of(&self, caller: &str) -> Arc<Semaphore> {
        let mut by_caller = lock(&self.by_caller);
        by_caller.retain(|_, semaphore| semaphore.strong_count() > 0);
        if let Some(semaphore) = by_caller.get(caller).and_then(Weak::upgrade) {
            return semaphore;
        }
        let semaphore = Arc::new(Semaphore::new(MAX_SEARCHES_PER_CALLER));
        by_caller.insert(caller.into(), Arc::downgrade(&semaphore));
        semaphore
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn one_caller_cannot_take_every_permit() {
        let limiter = SearchLimiter::default();
        let fill = |caller| {
            Vec::from_iter(std::iter::from_fn(|| {
                limiter.acquire(caller).now_or_never()
            }))
        };
        let held = ["a", "b", "c"].map(fill);
        assert_eq!(held.each_ref().map(Vec::len), [4, 4, 0]);
        drop(held);
        assert_eq!(fill("c").len(), 4);
        assert_eq!(lock(&limiter.by_caller).len(), 1);
    }
}
