//! The memory that requests make a server hold, counted against one budget.
//!
//! A request reserves memory before it is read, and again before its skill's output is read. It waits if there is no
//! room, so nothing that is large is ever held uncounted while it waits.

mod ledger;

use std::fmt;
use std::sync::{Arc, Mutex};

use tokio::sync::oneshot;

use super::sync::lock;
use ledger::{Id, Ledger, Need};

/// What every request reserves: for its task, a call's report, and the end of its log.
pub const REQUEST_BYTES: usize = 64 << 10;
const SMALL: usize = 32 << 10;

pub struct Budget(Mutex<Ledger<oneshot::Sender<()>>>);

/// A part of one request's memory, which is given back when the last clone is dropped. The default is outside any budget,
/// and never waits.
#[derive(Clone, Default)]
pub struct Reservation(Option<Arc<Part>>);

struct Part {
    budget: Arc<Budget>,
    id: Id,
}

/// Leaves the queue when it is dropped.
struct Waiting<'a> {
    budget: &'a Budget,
    ticket: Id,
}

impl Budget {
    pub fn new(capacity: u64) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Ledger::new(capacity))))
    }

    /// An empty reservation for a new request.
    pub fn open(self: &Arc<Self>, caller: &str) -> Reservation {
        let id = lock(&self.0).open(caller);
        let budget = Arc::clone(self);
        Reservation(Some(Arc::new(Part { budget, id })))
    }

    /// Whether another caller waits for memory, of which `caller` holds the most or more than its share.
    pub fn is_hogged_by(&self, caller: &str) -> bool {
        lock(&self.0).is_hogged_by(caller)
    }

    /// Makes a change that may free memory, and wakes those who then get theirs.
    fn change(&self, change: impl FnOnce(&mut Ledger<oneshot::Sender<()>>)) {
        let mut ledger = lock(&self.0);
        change(&mut ledger);
        for wake in ledger.settle() {
            let _ = wake.send(());
        }
    }
}

impl Reservation {
    /// Whether this counts against a budget.
    pub fn is_counted(&self) -> bool {
        self.0.is_some()
    }

    /// Waits for `bytes` more for a request that has not begun any work.
    pub async fn grow_for_request(&self, bytes: usize) {
        self.grow(bytes, Need::Request).await;
    }

    async fn grow(&self, bytes: usize, need: Need) {
        let Some(part) = &self.0 else { return };
        let (wake, woken) = oneshot::channel();
        let queued = lock(&part.budget.0).ask(part.id, bytes as u64, need, wake);
        if let Some(ticket) = queued {
            let _waiting = Waiting {
                budget: &part.budget,
                ticket,
            };
            let _ = woken.await;
        }
    }

    /// Waits for `bytes` more for a call that is under way. A small amount is counted at once, so a call with small
    /// inputs and outputs never waits.
    pub async fn grow_for_work(&self, bytes: usize) {
        if !self.try_grow_for_work(bytes) {
            self.grow(bytes, Need::Work).await;
        }
    }

    /// Like [`Self::grow_for_work`], but returns false where that would wait.
    pub fn try_grow_for_work(&self, bytes: usize) -> bool {
        match &self.0 {
            Some(part) if bytes > SMALL => {
                lock(&part.budget.0).take(part.id, bytes as u64, Need::Work)
            }
            _ => {
                self.add(bytes);
                true
            }
        }
    }

    /// Counts `bytes` more that are held already, whether or not there is room.
    pub fn add(&self, bytes: usize) {
        if let Some(part) = &self.0
            && bytes > 0
        {
            lock(&part.budget.0).add(part.id, bytes as u64);
        }
    }

    /// Counts exactly `bytes`, once it is known what is really held.
    pub fn set(&self, bytes: usize) {
        if let Some(part) = &self.0 {
            let resize = |ledger: &mut Ledger<_>| ledger.resize(part.id, bytes as u64);
            part.budget.change(resize);
        }
    }

    /// Gives back all but `bytes`.
    pub fn shrink_to(&self, bytes: usize) {
        if let Some(part) = &self.0 {
            let shrink = |ledger: &mut Ledger<_>| ledger.shrink(part.id, bytes as u64);
            part.budget.change(shrink);
        }
    }

    /// An empty reservation for the same request, with a lifetime of its own.
    pub fn part(&self) -> Self {
        Self(self.0.as_ref().map(|part| {
            let id = lock(&part.budget.0).open_beside(part.id);
            let budget = Arc::clone(&part.budget);
            Arc::new(Part { budget, id })
        }))
    }
}

impl fmt::Debug for Reservation {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("Reservation")
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        self.budget.change(|ledger| ledger.close(self.id));
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        lock(&self.budget.0).leave_queue(self.ticket);
    }
}
