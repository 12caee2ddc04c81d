//! Slots for one spec, kept between calls.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{Call, Error, Pipes, Runner, Running, Slot, Spec, View};

/// An idle slot holds three small processes. Slots beyond this many close after their call.
const MAX_IDLE: usize = 8;

/// As many slots for one [`Spec`] as there are calls at once.
pub struct Pool {
    idle: Mutex<Vec<Slot>>,
    spec: Spec,
    runner: Runner,
}

impl Pool {
    /// A pool with no slot yet.
    pub fn new(runner: Runner, spec: Spec) -> Self {
        Self {
            idle: Mutex::default(),
            spec,
            runner,
        }
    }

    /// Sends `call` to a new slot that has another view, and is not to be released here.
    pub async fn start_apart(&self, view: View, call: &Call) -> Result<(Running, Pipes), Error> {
        let spec = Spec {
            view,
            ..self.spec.clone()
        };
        self.runner.open(&spec)?.start(call).await
    }

    /// Starts building a slot if none is idle, so that the caller's own work overlaps with that.
    /// An error is left for the call to find.
    pub fn warm(&self) {
        let mut idle = self.idle();
        if idle.is_empty() {
            idle.extend(self.runner.open(&self.spec).ok());
        }
    }

    /// Sends `call` to an idle slot, or to a new one.
    pub async fn start(&self, call: &Call) -> Result<(Running, Pipes), Error> {
        let idle = self.idle().pop();
        if let Some(slot) = idle {
            match slot.start(call).await {
                // It was killed while it waited, as it is first to be when memory runs out.
                Err(Error::Internal(_)) => {}
                started => return started,
            }
        }
        self.runner.open(&self.spec)?.start(call).await
    }

    /// Keeps the slot that a finished call gave back.
    pub fn release(&self, slot: Slot) {
        let mut idle = self.idle();
        // The oldest has had the longest to get ready, so it goes out first.
        if idle.len() < MAX_IDLE {
            idle.insert(0, slot);
        }
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Slot>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
