//! Measures the memory that a process tree uses, without a cgroup: anonymous pages, swap, page
//! tables, shared anonymous mappings and scratch files. Pages of host files do not count, because
//! the kernel can drop them at any time.
//!
//! The kernel's high-water mark of a process includes those pages, and nothing says how many. So
//! no verdict uses it.

use std::collections::HashSet;
use std::time::Duration;

use nix::time::ClockId;

use super::process::Process;
use crate::limits::Limits;
use crate::procfs::Procfs;
use crate::rlimits;

/// The most shared mappings whose sizes are kept. Further ones are charged at the smallest kept.
const KEPT_SIZES: usize = 4096;
/// No address space has room for a mapping of this size.
const IMPOSSIBLE: u64 = 1 << 47;
/// A program controls how long its mappings take to read, so each sample has two budgets: bytes of
/// `maps` files, and CPU time for each GiB of the memory limit. Memory that is not examined within
/// them counts in full.
const MAPS_BUDGET: u64 = 4 << 20;
const EXACT_BUDGET: Duration = Duration::from_millis(250);

pub struct Memory {
    limit: u64,
    /// The program's `RLIMIT_DATA`.
    backstop: u64,
    /// Whether init is notified of mappings. If not, shared memory counts only while it is mapped.
    has_listener: bool,
    /// The most that any sample has found.
    pub peak: u64,
    /// The sizes of the shared anonymous mappings that may still exist, largest first.
    shared_sizes: Vec<u64>,
    /// The largest allocation that the backstop was sure to refuse.
    pub refused: Option<u64>,
}

impl Memory {
    pub fn new(limits: &Limits, has_listener: bool) -> Self {
        Self {
            has_listener,
            limit: limits.memory,
            backstop: rlimits::data(limits),
            peak: 0,
            shared_sizes: Vec::new(),
            refused: None,
        }
    }

    pub fn note_used(&mut self, bytes: u64) {
        self.peak = self.peak.max(bytes);
    }

    /// Records an anonymous `mmap` that is about to run.
    pub fn note_mapping(&mut self, size: u64, protection: i32, flags: i32) {
        if flags & libc::MAP_SHARED != 0 && size < IMPOSSIBLE {
            let place = self.shared_sizes.partition_point(|larger| *larger > size);
            self.shared_sizes.insert(place, size);
            self.shared_sizes.truncate(KEPT_SIZES);
        } else if protection & libc::PROT_WRITE != 0 && size > self.backstop {
            self.refused = self.refused.max(Some(size));
        }
    }

    /// Whether a new shared mapping of `size` bytes could be taken for a far larger one.
    pub fn could_overcharge(&self, size: u64) -> bool {
        let largest = self.shared_sizes.first();
        largest.is_some_and(|largest| largest.saturating_sub(size) > self.limit / 16)
    }

    /// Forgets the sizes of earlier shared mappings if none is left. `process` must be the call's
    /// only one, with one thread that waits for init, so that no mapping can be made or moved.
    pub fn forget_unmapped(&mut self, procfs: &Procfs, process: &Process) {
        let mut budget = MAPS_BUDGET;
        let alive = procfs.shared_mappings(process, &mut budget);
        if alive.is_some_and(|inodes| inodes.is_empty()) {
            self.shared_sizes.clear();
        }
    }

    /// Measures `processes`, and returns the bytes that they use now, including `scratch` bytes in
    /// files.
    pub fn sample(&mut self, procfs: &Procfs, processes: &[Process], scratch: u64) -> u64 {
        let common = scratch.saturating_add(self.shared(procfs, processes));
        let sum = |own: &dyn Fn(&Process) -> u64| {
            processes.iter().map(own).fold(common, u64::saturating_add)
        };
        let mut used = sum(&|process| process.memory.anonymous + process.memory.other);
        // That sum counts the pages that forked processes share more than once. The exact figure is
        // slow to get, so it is read only when it could be a new peak.
        if processes.len() > 1 && used > self.peak {
            let until = cpu_time() + EXACT_BUDGET * self.limit.div_ceil(1 << 30) as u32;
            let own = |process: &Process| {
                if cpu_time() < until {
                    procfs.proportional(process)
                } else {
                    process.memory.anonymous
                }
            };
            let exact = || sum(&|process| own(process) + process.memory.other);
            used = exact();
            // If a process exits during the sum, its share of the pages is counted again in the
            // processes read after it. So measure once more.
            if used > self.limit {
                used = used.min(exact());
            }
        }
        self.note_used(used);
        used
    }

    /// The bytes in shared anonymous mappings. Such a mapping keeps all its pages for as long as
    /// any part of it is mapped, and no figure in /proc shows the unmapped pages. So each live
    /// mapping counts in full. Which `mmap` created a live mapping is not known, so the largest
    /// sizes are assumed.
    fn shared(&self, procfs: &Procfs, processes: &[Process]) -> u64 {
        if !self.has_listener {
            return processes
                .iter()
                .map(|process| procfs.proportional_shared(process))
                .sum();
        }
        let Some(&smallest) = self.shared_sizes.last() else {
            return 0;
        };
        let mut budget = MAPS_BUDGET;
        let inodes: Option<Vec<_>> = processes
            .iter()
            .map(|process| procfs.shared_mappings(process, &mut budget))
            .collect();
        let distinct =
            |inodes: Vec<Vec<u64>>| inodes.into_iter().flatten().collect::<HashSet<_>>().len();
        let alive = inodes.map_or(self.shared_sizes.len(), distinct);
        let sizes = self
            .shared_sizes
            .iter()
            .copied()
            .chain(std::iter::repeat(smallest));
        sizes.take(alive).fold(0, u64::saturating_add)
    }
}

/// Init's own CPU time. A budget in wall time would penalize a program for a busy host.
fn cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID
        .now()
        .map_or(Duration::ZERO, Duration::from)
}
