//! Measures the memory that a process tree uses, without a cgroup: anonymous pages, swap, page
//! tables, shared anonymous mappings and scratch files. Pages of host files do not count, because
//! the kernel can drop them at any time.
//!
//! A spike between two samples shows in the kernel's high-water mark, but so do those pages. So the
//! mark counts only beyond the files that init knows of, and only as far as a large anonymous
//! mapping that init has seen could account for it.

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
    sampled_peak: u64,
    /// What the last sample found.
    used: u64,
    /// The kernel's high-water mark for any one process.
    resident_peak: u64,
    /// The most bytes of resident file pages that any one process was seen with.
    files_seen: u64,
    /// The sum of all large file mappings, whose pages could have been resident between two samples.
    files_mapped: u64,
    /// The most that the call could have held by filling one large anonymous mapping.
    reachable: u64,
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
            sampled_peak: 0,
            used: 0,
            resident_peak: 0,
            files_seen: 0,
            files_mapped: 0,
            reachable: 0,
            shared_sizes: Vec::new(),
            refused: None,
        }
    }

    pub fn peak(&self) -> u64 {
        let files = self.files_seen.saturating_add(self.files_mapped);
        let spike = self.resident_peak.saturating_sub(files).min(self.reachable);
        self.sampled_peak.max(spike)
    }

    pub fn note_used(&mut self, bytes: u64) {
        self.used = bytes;
        self.sampled_peak = self.sampled_peak.max(bytes);
    }

    pub fn note_resident_peak(&mut self, bytes: u64) {
        self.resident_peak = self.resident_peak.max(bytes);
    }

    /// Records an `mmap` that is about to run.
    pub fn note_mapping(&mut self, size: u64, protection: i32, flags: i32) {
        if flags & libc::MAP_ANONYMOUS == 0 {
            self.files_mapped = self.files_mapped.saturating_add(size);
            return;
        }
        if protection & libc::PROT_WRITE != 0 && size <= self.backstop {
            self.reachable = self.reachable.max(self.used.saturating_add(size));
        }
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
        for process in processes {
            self.files_seen = self.files_seen.max(process.memory.files);
            self.note_resident_peak(process.memory.resident_peak);
        }
        let common = scratch.saturating_add(self.shared(procfs, processes));
        let sum = |own: &dyn Fn(&Process) -> u64| {
            processes.iter().map(own).fold(common, u64::saturating_add)
        };
        let mut used = sum(&|process| process.memory.anonymous + process.memory.other);
        // That sum counts the pages that forked processes share more than once. The exact figure is
        // slow to get, so it is read only when it could be a new peak.
        if processes.len() > 1 && used > self.sampled_peak {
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
