//! The kernel's own limits. Those on memory, CPU and disk are per process or per file, so they sit
//! a little above the call's limits, as a backstop: the watchdog gives the verdict.

use rlimit::Resource;

use crate::Limits;
use crate::error::{Fault, Step};

/// The keeper and init have the program's uid, and so count against its processes. Nothing else
/// does: the kernel counts per user namespace.
const HELPERS: u64 = 2;
/// Without a user namespace, the count is that of all the user's tasks, which come and go. This is
/// the room left for them, and all that a fork bomb gets before the watchdog's next look.
const BYSTANDER_SLACK: u64 = 1024;
/// With the limit itself as the bound, a full file would not measure as over it.
const FILE_SLACK: u64 = 1;
const STACK: u64 = 8 << 20;

/// The most address space that one process may have writable.
pub fn data(limits: &Limits) -> u64 {
    limits.memory.saturating_add(limits.memory_slack)
}

/// `bystanders` is the most tasks that the program's user has outside the call, if they count.
pub fn apply(limits: &Limits, bystanders: Option<u64>) -> Result<(), Fault> {
    let others = bystanders.map_or(HELPERS, |tasks| tasks + BYSTANDER_SLACK);
    let cpu = limits
        .cpu
        .map_or(rlimit::INFINITY, |cpu| cpu.as_secs().saturating_add(2));
    let wanted = [
        (Resource::CORE, 0),
        (Resource::CPU, cpu),
        (Resource::DATA, data(limits)),
        (Resource::FSIZE, limits.disk.saturating_add(FILE_SLACK)),
        (Resource::NOFILE, limits.open_files),
        (Resource::NPROC, limits.processes.saturating_add(others)),
        // No priority above the watchdog's.
        (Resource::NICE, 0),
        (Resource::RTPRIO, 0),
        // These come out of allowances that the operator's other processes share.
        (Resource::MSGQUEUE, 0),
        (Resource::SIGPENDING, 1024),
    ];
    for (resource, value) in wanted {
        set(resource, value, value)?;
    }
    // libc sizes every thread's stack by this, so it should not depend on the operator's shell.
    set(Resource::STACK, STACK, rlimit::INFINITY)
}

/// A limit that the operator has set lower still holds: only privilege could raise it.
fn set(resource: Resource, soft: u64, hard: u64) -> Result<(), Fault> {
    let (mut old_soft, mut ceiling) = (0, 0);
    rlimit::prlimit(0, resource, None, Some((&mut old_soft, &mut ceiling)))
        .and_then(|()| {
            let new = (soft.min(ceiling), hard.min(ceiling));
            rlimit::prlimit(0, resource, Some(new), None)
        })
        .step(format_args!("set {}", resource.as_name()))
}
