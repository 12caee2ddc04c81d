//! What a call is doing with the cores. Its executor reports it, and admission reads it from another thread.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use sandbox_runner::ProcessTree;

use crate::base::sync::lock;

/// A call with no process to look at is taken to want a core for this long: to build its sandbox, or to check its
/// output. After that it must be waiting, for a lock or for a retry.
const PRESUMED_BUSY: Duration = Duration::from_millis(500);

#[derive(Clone, Default)]
pub struct Activity(Arc<Mutex<Phase>>);

#[derive(Clone, Default)]
struct Phase {
    processes: Option<ProcessTree>,
    busy_until: Option<Instant>,
}

impl Activity {
    /// The supervisor begins to work for the call, which has no process now.
    pub fn work_begins(&self, now: Instant) {
        *lock(&self.0) = Phase {
            processes: None,
            busy_until: Some(now + PRESUMED_BUSY),
        };
    }

    /// The supervisor now only waits for other calls on behalf of this one.
    pub fn work_ends(&self) {
        lock(&self.0).busy_until = None;
    }

    pub fn program_started(&self, processes: ProcessTree) {
        lock(&self.0).processes = Some(processes);
    }

    /// How many cores the call could use at this moment. This blocks.
    pub fn cores_wanted(&self, now: Instant) -> usize {
        let phase = lock(&self.0).clone();
        let measured = phase.processes.and_then(|tree| tree.runnable_threads());
        measured.unwrap_or(phase.busy_until.is_some_and(|until| now < until).into())
    }

    /// This blocks.
    pub fn lower_priority(&self, nice: u8) {
        let processes = lock(&self.0).processes.clone();
        if let Some(tree) = processes {
            tree.lower_priority(nice);
        }
    }
}
