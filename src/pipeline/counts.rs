//! With `audit.record = "failures"`, successes are counted in memory and written now and then.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::base::clock;
use crate::base::sync::lock;
use crate::config::retention::Audit;
use crate::result::{CallResult, Failure};
use crate::store::Tx;

#[derive(Default)]
pub struct SuccessCounts(Mutex<Unsaved>);

/// By skill id and version.
#[derive(Default)]
pub struct Unsaved(BTreeMap<(String, String), Count>);

struct Count {
    began: Instant,
    successes: u32,
}

impl SuccessCounts {
    /// Returns for how long that version's successes have been counted without being saved.
    pub fn add(&self, result: &CallResult) -> Duration {
        let key = (
            result.skill_id.clone().unwrap_or_default(),
            result.version.clone().unwrap_or_default(),
        );
        let mut unsaved = lock(&self.0);
        let count = unsaved.0.entry(key).or_insert(Count {
            began: Instant::now(),
            successes: 0,
        });
        count.successes += 1;
        count.began.elapsed()
    }

    /// `None` if nothing has been counted since the last time.
    pub fn take(&self) -> Option<Unsaved> {
        let unsaved = std::mem::take(&mut *lock(&self.0));
        (!unsaved.0.is_empty()).then_some(unsaved)
    }
}

impl Unsaved {
    pub fn save(&self, tx: &Tx, audit: &Audit) -> Result<(), Failure> {
        for ((id, version), count) in &self.0 {
            let since = clock::now() - clock::millis(count.began.elapsed());
            tx.add_successes(id, version, since, count.successes)?;
        }
        tx.record_counts(audit)?;
        tx.prune(audit)
    }
}
