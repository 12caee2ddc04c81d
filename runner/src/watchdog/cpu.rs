//! Counts the CPU time of a process tree, without a cgroup.
//!
//! The kernel adds a child's time to its parent's only if the parent waits for it. So there are two
//! counts, each of which can only be too low: the kernel's, and the sum of the last samples of
//! every process seen. The larger one is used.

use std::collections::BTreeMap;
use std::time::Duration;

/// The CPU time of one running process.
#[derive(Clone, Copy, Debug)]
pub struct CpuSample {
    pub pid: i32,
    pub own: Duration,
    /// The time of the descendants that the process has waited for.
    pub children: Duration,
}

#[derive(Default)]
pub struct CpuCounter {
    running: BTreeMap<i32, Duration>,
    /// The sum of the last samples of processes that have exited.
    retired: Duration,
    total: Duration,
}

impl CpuCounter {
    /// `reaped` is the time of all the processes that init has waited for. Parents must come before
    /// their children in `samples`, or a child that is reaped in between would count twice.
    pub fn record(&mut self, reaped: Duration, samples: impl IntoIterator<Item = CpuSample>) {
        let mut before = std::mem::take(&mut self.running);
        let mut by_kernel = reaped;
        for CpuSample { pid, own, children } in samples {
            // A CPU time that has decreased belongs to a new process that reuses the pid.
            self.retired += before
                .remove(&pid)
                .filter(|last| *last > own)
                .unwrap_or_default();
            self.running.insert(pid, own);
            by_kernel += own + children;
        }
        self.retired += before.values().sum();
        let by_samples = self.retired + self.running.values().sum();
        self.total = self.total.max(by_kernel).max(by_samples);
    }

    /// Records a cgroup's total, which misses nothing.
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
                let mut counter = CpuCounter::default();
    let mut running = BTreeMap::new();
                let mut truth = Duration::ZERO;
    let mut reaped = Duration::ZERO;
                for (pid, millis, exit) in steps {
                    let mut sample = |running: &BTreeMap<i32, Duration>, reaped| {
                        let children = Duration::ZERO;
                        counter.record(reaped, running.iter().map(|(&pid, &own)| CpuSample { pid, own, children }));
                    };
                    *running.entry(pid).or_default() += Duration::from_millis(millis);
                    truth += Duration::from_millis(millis);
                    sample(&running, reaped);
                    if let Some(waited_for) = exit {
                        let own = running.remove(&pid).unwrap();
                        reaped += own * u32::from(waited_for);
                        sample(&running, reaped);
                    }
                    prop_assert_eq!(counter.total(), truth);
                }
            }
        }
}
