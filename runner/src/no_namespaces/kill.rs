//! Kills a process tree without a PID namespace or a cgroup.

use std::os::fd::BorrowedFd;
use std::{fs, io};

use nix::poll::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, getpgid, getpgrp, kill_process,
    kill_process_group, pidfd_open, pidfd_send_signal, waitid,
};

use crate::procfs::{Procfs, unless_gone};

/// How many times to list another process's descendants, which may fork meanwhile.
const LISTINGS: usize = 8;

/// Kills what can be found of the descendants of `init`, whose pidfd is `handle`.
pub fn kill_processes_below(init: i32, handle: BorrowedFd) {
    let (Ok(()), Ok(procfs)) = (Procfs::check_host(), Procfs::host()) else {
        return;
    };
    let is_alive = || poll(&mut [PollFd::new(handle, PollFlags::POLLIN)], 0u8) == Ok(0);
    for _ in 0..LISTINGS {
        for pid in procfs.descendants(init, &[]).unwrap_or_default() {
            // The pidfd comes first, so that the checks are of the process that gets the signal.
            if let Some(Ok(process)) =
                Pid::from_raw(pid).map(|pid| pidfd_open(pid, PidfdFlags::empty()))
                && procfs.is_descendant(pid, init)
                && is_alive()
            {
                let _ = pidfd_send_signal(process, Signal::KILL);
            }
        }
    }
}

/// Kills and reaps every descendant of this process, which must be a subreaper with one thread.
///
/// A process can fork faster than its children can be listed, but a signal to its process group
/// also reaches a child that is being forked. To leave its group, a process needs init to answer a
/// seccomp notification, so only one that has its answer already still can. No outside process is
/// hit: each group is in a session that the call started, and an unreaped child keeps its pid from
/// being reused.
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
            // A group is gone if the child, its last member, has just left it.
            unless_gone(kill_with_group(child))?;
        }
        for child in children {
            match waitid(WaitId::Pid(child), any_exit) {
                // A parent that ignores `SIGCHLD` can hand on a child that is already being reaped.
                Ok(_) | Err(Errno::CHILD) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
    }
    Ok(())
}

fn kill_with_group(child: Pid) -> io::Result<()> {
    kill_process(child, Signal::KILL)?;
    let group = getpgid(Some(child))?;
    if group != getpgrp() && !group.is_init() {
        kill_process_group(group, Signal::KILL)?;
    }
    Ok(())
}
