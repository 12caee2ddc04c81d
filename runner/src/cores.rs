//! Keeps a command and its keeper on different cores while they both get a call ready. The scheduler would bring them
//! together as they fork and wake each other, and they would take turns with other cores idle.
//!
//! This is only for speed, so an error is ignored.

use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

/// Those that the supervisor may use. The default is for a keeper that was never kept aside.
#[derive(Clone, Copy, Default)]
pub struct Cores(Option<CpuSet>);

impl Cores {
    pub fn ours() -> Self {
        Self(sched_getaffinity(Pid::this()).ok())
    }

    /// Keeps `child`, and what it starts, off the core that this process is on.
    pub fn keep_aside(self, child: Pid) {
        if let (Some(mut others), Ok(here)) = (self.0, sched_getcpu()) {
            let _ = others
                .unset(here)
                .and_then(|()| sched_setaffinity(child, &others));
        }
    }

    /// Lets `process` run on all of them again.
    pub fn restore(self, process: Pid) {
        let _ = self.0.map(|all| sched_setaffinity(process, &all));
    }
}
