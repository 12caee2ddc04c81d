//! The resource limits of a call, and the bounds that follow from them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Limits on a call's whole process tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// User and system time.
    pub cpu: Option<Duration>,
    /// Bytes of memory in use, as opposed to reserved. Scratch files count too.
    pub memory: u64,
    /// How far beyond `memory` one process may reserve address space that it could write to.
    pub memory_slack: u64,
    /// Bytes in scratch space.
    pub disk: u64,
    /// Bytes that the call may add to its writable host paths, over all files together.
    pub disk_growth: u64,
    /// Open descriptors of each process.
    pub open_files: u64,
    /// Processes and threads.
    pub processes: u64,
}

impl Limits {
    /// The most files and folders in scratch space. An empty file takes no block, but still costs
    /// an inode.
    pub(crate) fn files(&self) -> u64 {
        const BYTES_PER_FILE: u64 = 4096;
        const SPARE: u64 = 1024;
        self.disk / BYTES_PER_FILE + SPARE
    }

    /// The bytes and the files that the tmpfs of scratch space has room for. That is far above the
    /// limits, so that the watchdog ends a call long before a write fails. A program could ignore
    /// that failure, free the space before the next sample, and succeed with a cut file.
    pub(crate) fn scratch_capacity(&self) -> (u64, u64) {
        let roomy = Self {
            disk: self.disk.saturating_add(self.memory),
            ..*self
        };
        (roomy.disk, roomy.files())
    }

    /// The size from which init is notified of any mapping. The minimum is
    /// above anything that the runner itself maps under the filter, when init cannot answer.
    pub(crate) fn large_mapping(&self) -> u32 {
        (self.memory / 4).clamp(8 << 20, 1 << 30) as u32
    }
}
