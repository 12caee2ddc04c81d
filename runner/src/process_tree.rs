//! A running call's processes as the supervisor sees them: how many cores they want, and their priority.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::{fs, io};

use rustix::process::{Pid, getpriority_process, setpriority_process};

use crate::procfs::{Procfs, line_after, stat_text, unless_gone};

/// A handle on a call's processes, which does not keep the call alive. Its methods read `/proc`,
/// and so block.
#[derive(Clone)]
pub struct ProcessTree {
    init: Weak<OwnedFd>,
}

struct Thread {
    process: i32,
    id: i32,
    is_runnable: bool,
}

impl ProcessTree {
    /// `init` is a pidfd.
    pub(crate) fn new(init: &Arc<OwnedFd>) -> Self {
        Self {
            init: Arc::downgrade(init),
        }
    }

    /// How many threads are on a core or waiting for one. `None` if the call has ended, or `/proc`
    /// hides it.
    pub fn runnable_threads(&self) -> Option<usize> {
        let threads = self.threads().ok()?;
        Some(threads.iter().filter(|thread| thread.is_runnable).count())
    }

    /// Raises the niceness of the call's threads to `nice`, as far as the kernel allows. The program
    /// cannot undo that.
    pub fn lower_priority(&self, nice: u8) {
        // The ids in the `/proc` of another PID namespace would name other processes here.
        if Procfs::check_host().is_err() {
            return;
        }
        for thread in self.threads().unwrap_or_default() {
            let Some(id) = Pid::from_raw(thread.id) else {
                continue;
            };
            if getpriority_process(Some(id)).is_ok_and(|now| now < nice.into()) {
                let _ = setpriority_process(Some(id), nice.into());
            }
            // Where the kernel shares the cores between sessions, only a session's niceness counts.
            // Init begins a session, so this one holds no process but the call's.
            if thread.is_runnable {
                let session = format!("/proc/{}/autogroup", thread.process);
                let wanted = format!(" nice {nice}\n");
                if fs::read_to_string(&session).is_ok_and(|now| !now.ends_with(&wanted)) {
                    let _ = fs::write(session, nice.to_string());
                }
            }
        }
    }

    /// The threads of init's descendants.
    fn threads(&self) -> io::Result<Vec<Thread>> {
        let init = self.init.upgrade().ok_or(io::ErrorKind::NotFound)?;
        let procfs = Procfs::host()?;
        let info = procfs.read(&format!("self/fdinfo/{}", init.as_raw_fd()))?;
        // The pid is -1 once the process has been reaped.
        let pid = line_after(&info, "Pid:")
            .and_then(|pid| str::from_utf8(pid).ok()?.trim().parse().ok())
            .filter(|pid| *pid > 0)
            .ok_or(io::ErrorKind::NotFound)?;
        let mut threads = Vec::new();
        for process in procfs.descendants(pid, &[])? {
            let ids = unless_gone(procfs.numeric_entries(&format!("{process}/task")))?;
            for id in ids.unwrap_or_default() {
                if let Some(stat) = unless_gone(procfs.read(&format!("{process}/task/{id}/stat")))?
                {
                    let is_runnable = stat_text(&stat, 3) == Some("R");
                    threads.push(Thread {
                        process,
                        id,
                        is_runnable,
                    });
                }
            }
        }
        Ok(threads)
    }
}
