//! Kills a process tree without a PID namespace or a cgroup.

use std::{fs, io};

use rustix::io::Errno;
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, getpgid, getpgrp, kill_process, kill_process_group, waitid,
};

/// Kills and reaps every descendant of this process, which must be a subreaper with one thread.
///
/// A process can fork faster than its children can be listed, but a signal to its process group
/// also reaches a child that is being forked. No process can leave its group meanwhile, because
/// that needs init to answer a seccomp notification. No outside process is hit: each group is in a
/// session that the call started, and an unreaped child keeps its pid from being reused.
pub fn kill_descendants() -> io::Result<()> {
    // `__WALL` includes a child that asked not to signal its parent.
    let any_exit = WaitIdOptions::EXITED | WaitIdOptions::from_bits_retain(libc::__WALL as u32);
    let peek = any_exit | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    while waitid(WaitId::All, peek).err() != Some(Errno::CHILD) {
        let listed = fs::read_to_string("/proc/thread-self/children")?;
        let children = listed
            .split_whitespace()
            .filter_map(|pid| Pid::from_raw(pid.parse().ok()?));
        for child in children.clone() {
            kill_process(child, Signal::KILL)?;
            let group = getpgid(Some(child))?;
            if group != getpgrp() && !group.is_init() {
                kill_process_group(group, Signal::KILL)?;
            }
        }
        for child in children {
            waitid(WaitId::Pid(child), any_exit)?;
        }
    }
    Ok(())
}
