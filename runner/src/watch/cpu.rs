//! CPU time for a whole tree, without a cgroup.
//!
//! The kernel adds a child's time to its parent's only if the parent waits for it. So there are two
//! counts, each of which can only fall short: the kernel's, and a ledger of every process seen.

use std::collections::BTreeMap;
use std::time::Duration;

/// One running process's figures.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub pid: i32,
    pub own: Duration,
    /// The time of the descendants that it has waited for.
    pub children: Duration,
}

#[derive(Default)]
pub struct Ledger {
    running: BTreeMap<i32, Duration>,
    /// The last readings of processes that have gone.
    retired: Duration,
    total: Duration,
}

impl Ledger {
    /// `reaped` is the time of all that init has waited for. Parents come before their children in
    /// `readings`, or a child that is reaped in between would count twice.
    pub fn record(&mut self, reaped: Duration, readings: impl IntoIterator<Item = Reading>) {
        let mut before = std::mem::take(&mut self.running);
        let mut by_kernel = reaped;
        for Reading { pid, own, children } in readings {
            // A clock that went back belongs to a new process with an old pid.
            self.retired += before
                .remove(&pid)
                .filter(|last| *last > own)
                .unwrap_or_default();
            self.running.insert(pid, own);
            by_kernel += own + children;
        }
        self.retired += before.values().sum();
        let by_ledger = self.retired + self.running.values().sum();
        self.total = self.total.max(by_kernel).max(by_ledger);
    }

    /// Takes in a cgroup's count, which misses nothing.
    pub fn record_exact(&mut self, total: Duration) {
        self.total = total;
    }

    pub fn total(&self) -> Duration {
        self.total
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        /// Each step: which process, how long it runs, and whether it then exits, waited for or not.
        #[test]
        fn time_that_was_seen_counts_exactly_once(
            steps in prop::collection::vec((2..6, 1..50u64, any::<Option<bool>>()), 0..40),
        ) {
            let (mut ledger, mut running) = (Ledger::default(), BTreeMap::new());
            let (mut truth, mut reaped) = (Duration::ZERO, Duration::ZERO);
            for (pid, millis, exit) in steps {
                let mut look = |running: &BTreeMap<i32, Duration>, reaped| {
                    let children = Duration::ZERO;
                    ledger.record(reaped, running.iter().map(|(&pid, &own)| Reading { pid, own, children }));
                };
                *running.entry(pid).or_default() += Duration::from_millis(millis);
                truth += Duration::from_millis(millis);
                look(&running, reaped);
                if let Some(waited_for) = exit {
                    let own = running.remove(&pid).unwrap();
                    reaped += own * u32::from(waited_for);
                    look(&running, reaped);
                }
                prop_assert_eq!(ledger.total(), truth);
            }
        }
    }
}
