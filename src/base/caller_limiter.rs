//! A limit on concurrent work of one kind, of which one caller gets only a part.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::sync::lock;

pub struct CallerLimiter {
    total: Arc<Semaphore>,
    per_caller: usize,
    by_caller: Mutex<HashMap<String, Weak<Semaphore>>>,
}

/// The work may go on until this is dropped.
pub type Permits = [Option<OwnedSemaphorePermit>; 2];

impl CallerLimiter {
    pub fn new(total: usize, per_caller: usize) -> Self {
        Self {
            total: Arc::new(Semaphore::new(total)),
            per_caller,
            by_caller: Mutex::default(),
        }
    }

    /// Waits for one of the caller's permits, and then for one of the server's. Neither semaphore is ever closed.
    pub async fn acquire(&self, caller: &str) -> Permits {
        let callers = self.semaphore_of(caller).acquire_owned().await.ok();
        let servers = Arc::clone(&self.total).acquire_owned().await.ok();
        [callers, servers]
    }

    fn semaphore_of(&self, caller: &str) -> Arc<Semaphore> {
        let mut by_caller = lock(&self.by_caller);
        if let Some(semaphore) = by_caller.get(caller).and_then(Weak::upgrade) {
            return semaphore;
        }
        by_caller.retain(|_, semaphore| semaphore.strong_count() > 0);
        let semaphore = Arc::new(Semaphore::new(self.per_caller));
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
        let limiter = CallerLimiter::new(8, 4);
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
