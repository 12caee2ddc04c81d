//! A call's rlimits. Those on memory and CPU apply per process, so they sit a little above the
//! call's limits, as a backstop. The watchdog decides whether a limit was exceeded.

use rlimit::Resource;

use crate::error::{Fault, Step};
use crate::limits::Limits;

/// The keeper and init have the program's uid, so they count against `RLIMIT_NPROC`. No other
/// process does, because the kernel counts per user namespace.
const HELPERS: u64 = 2;
/// Without a user namespace, `RLIMIT_NPROC` counts all of the user's tasks, whose number changes.
/// This is the room left for new ones, and so also the most that a fork bomb gains before the
/// watchdog's next sample.
const OTHER_TASKS_SLACK: u64 = 1024;
const STACK: u64 = 8 << 20;

/// The most address space that one process may have writable.
pub fn data(limits: &Limits) -> u64 {
    limits.memory.saturating_add(limits.memory_slack)
}

/// Sets this process's rlimits. `other_tasks` is the most tasks that the program's user has outside
/// the call, if the kernel counts them too.
pub fn apply(limits: &Limits, other_tasks: Option<u64>) -> Result<(), Fault> {
    let others = other_tasks.map_or(HELPERS, |tasks| tasks + OTHER_TASKS_SLACK);
    let cpu = limits
        .cpu
        .map_or(rlimit::INFINITY, |cpu| cpu.as_secs().saturating_add(2));
    let wanted = [
        (Resource::CORE, 0),
        (Resource::CPU, cpu),
        (Resource::DATA, data(limits)),
        // A limit on the size of each file would cut one that is rewritten in a write grant.
        (Resource::FSIZE, rlimit::INFINITY),
        (Resource::NOFILE, limits.open_files),
        (Resource::NPROC, limits.processes.saturating_add(others)),
        // The program must not get a higher priority than the watchdog.
        (Resource::NICE, 0),
        (Resource::RTPRIO, 0),
        // These two come out of per-user quotas that the operator's other processes share.
        (Resource::MSGQUEUE, 0),
        (Resource::SIGPENDING, 1024),
    ];
    for (resource, value) in wanted {
        set(resource, value, value)?;
    }
    // libc sizes every thread's stack by this, so it should not depend on the operator's shell.
    set(Resource::STACK, STACK, rlimit::INFINITY)
}

/// Sets one rlimit, but never above the current hard limit, which this process has no capability
/// to raise.
fn set(resource: Resource, soft: u64, hard: u64) -> Result<(), Fault> {
    let set = |soft, hard| rlimit::prlimit(0, resource, Some((soft, hard)), None);
    let set_below_ceiling = |_| {
        let mut old_soft = 0;
        let mut ceiling = 0;
        rlimit::prlimit(0, resource, None, Some((&mut old_soft, &mut ceiling)))?;
        set(soft.min(ceiling), hard.min(ceiling))
    };
    set(soft, hard)
        .or_else(set_below_ceiling)
        .step(format_args!("set {}", resource.as_name()))
}
