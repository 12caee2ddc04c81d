//! Keeps a command and its keeper on different cores while both prepare a call. Otherwise the
//! scheduler puts them on one core as they fork and wake each other, and they alternate there while
//! other cores are idle.
//!
//! This is only for speed, so errors are ignored.

use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

/// The cores that the supervisor may use. The default value changes nothing, and is for a keeper
/// whose affinity was never restricted.
#[derive(Clone, Copy, Default)]
pub struct CpuAffinity(Option<CpuSet>);

impl CpuAffinity {
    pub fn current() -> Self {
        Self(sched_getaffinity(Pid::this()).ok())
    }

    /// Keeps `child`, and the processes that it starts, off the core that this process is on.
    pub fn move_off_this_core(self, child: Pid) {
        if let (Some(mut others), Ok(here)) = (self.0, sched_getcpu()) {
            let _ = others
                .unset(here)
                .and_then(|()| sched_setaffinity(child, &others));
        }
    }

    /// Lets `process` run on all of the supervisor's cores again.
    pub fn restore(self, process: Pid) {
        if let Some(all) = self.0 {
            let _ = sched_setaffinity(process, &all);
        }
    }
}
