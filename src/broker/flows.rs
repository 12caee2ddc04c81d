//! A call's UDP flows. UDP has no close, so a flow that is idle gives up its place when another connection needs one.

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

use crate::base::sync::lock;

/// How long a flow keeps its place while it waits for an answer.
const ANSWER_TIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Flows(Mutex<Vec<Weak<Activity>>>);

pub struct Activity {
    idle_from: Mutex<Instant>,
    pub closed: CancellationToken,
}

impl Flows {
    /// The flow lasts until the returned value is dropped.
    pub fn add(&self) -> Arc<Activity> {
        let activity = Arc::new(Activity {
            idle_from: Mutex::new(Instant::now() + ANSWER_TIME),
            closed: CancellationToken::new(),
        });
        let mut all = lock(&self.0);
        all.retain(|flow| flow.strong_count() > 0);
        all.push(Arc::downgrade(&activity));
        activity
    }

    pub fn close_idlest(&self) {
        let all = Vec::from_iter(lock(&self.0).iter().filter_map(Weak::upgrade));
        let open = all.iter().filter(|flow| !flow.closed.is_cancelled());
        if let Some(idlest) = open.min_by_key(|flow| *lock(&flow.idle_from))
            && *lock(&idlest.idle_from) <= Instant::now()
        {
            idlest.closed.cancel();
        }
    }
}

impl Activity {
    pub fn note_sent(&self) {
        *lock(&self.idle_from) = Instant::now() + ANSWER_TIME;
    }

    pub fn note_answered(&self) {
        *lock(&self.idle_from) = Instant::now();
    }
}
