//! The changes of health that a schedule's repeated failures make, which are kept in memory. A dead device has a new wait
//! every few seconds, and to write each would wear a gateway's disk out.
//!
//! Other processes go on seeing the last record that was written. Its waits are over, so their calls are trials.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crate::base::sync::lock;
use crate::store::HealthRecord;

/// By a skill's key: the record in the store, and the later one that stands for it.
#[derive(Default)]
pub struct UnsavedHealth(Mutex<HashMap<PathBuf, (HealthRecord, HealthRecord)>>);

impl UnsavedHealth {
    /// The latest record, given the one in the store. What is in memory counts only until that is changed.
    pub fn latest(&self, key: &Path, stored: Option<HealthRecord>) -> Option<HealthRecord> {
        let mut unsaved = lock(&self.0);
        match unsaved.get(key) {
            Some((base, later)) if Some(base) == stored.as_ref() => Some(later.clone()),
            _ => {
                unsaved.remove(key);
                stored
            }
        }
    }

    /// Keeps what `change` makes of the latest record, and returns that. `None` if it has news, and must be written.
    pub fn keep(
        &self,
        key: &Path,
        stored: &HealthRecord,
        change: impl FnOnce(&HealthRecord) -> HealthRecord,
    ) -> Option<HealthRecord> {
        let mut unsaved = lock(&self.0);
        let later = unsaved.get(key).filter(|(base, _)| base == stored);
        let changed = change(later.map_or(stored, |(_, later)| later));
        let failing = failing_inputs(&changed);
        if failing.is_empty()
            || failing != failing_inputs(stored)
            || changed.grants_digest != stored.grants_digest
        {
            return None;
        }
        unsaved.insert(key.into(), (stored.clone(), changed.clone()));
        Some(changed)
    }
}

/// Each input that is failing, and whether it has had to wait.
fn failing_inputs(record: &HealthRecord) -> BTreeSet<(&str, bool)> {
    let failing = record
        .state
        .inputs
        .iter()
        .filter(|failed| failed.failures > 0);
    failing
        .map(|failed| (&*failed.input_hash, failed.waits > 0))
        .collect()
}
