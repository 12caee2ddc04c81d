//! Ending a process tree without a PID namespace or a cgroup.

use std::{fs, io};

use rustix::io::Errno;
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, getpgid, getpgrp, kill_process, kill_process_group, waitid,
};

/// Kills and reaps every descendant of this process, which is a subreaper with one thread.
///
/// A process can fork faster than it can be found, but a signal to its group also takes the child
/// that it is making. It cannot leave the group meanwhile: that needs an answer from init. Each group
/// is in a session that the call began, and an unreaped child keeps its pid from being used again.
pub fn sweep() -> io::Result<()> {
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
