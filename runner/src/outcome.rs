//! The runner's result: how a call ended and what it used.

use std::ffi::OsString;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::host::RefusedHost;

/// A call that started and has ended. None of its processes is left.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    /// How the call ended.
    pub ending: Ending,
    /// What its process tree used.
    pub usage: Usage,
    /// System calls that were answered with an error, each named once.
    pub denied: Vec<String>,
    /// The hosts that the program looked up or tried to reach, and that the spec does not allow.
    pub refused_hosts: Vec<RefusedHost>,
    /// If the program failed, the last paths outside its view that it tried to open, latest first.
    /// Init sees them without namespaces, and when the program's stderr is a terminal.
    pub opened: Vec<Opened>,
    /// The size of the largest allocation that `RLIMIT_DATA` was certain to refuse. A program may
    /// recover from that, so it does not end the call.
    pub refused_allocation: Option<u64>,
    /// The time in which the program could not get on through no fault of its own: other processes
    /// had the cores, or its init or its supervisor did not run.
    pub starved: Duration,
}

/// An absolute path that a program tried to open. Escape it before showing it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Opened {
    /// The path as the program wrote it.
    pub path: OsString,
    /// Whether the program wanted to write or create it.
    pub is_for_writing: bool,
}

impl Outcome {
    /// Whether the state of the host, and not the program, explains the ending: a disk was nearly
    /// full, or the program was starved for more than a third of its `timeout`.
    pub fn is_due_to_host(&self, timeout: Duration) -> bool {
        match self.ending {
            Ending::TimedOut => self.starved > timeout / 3,
            Ending::Exceeded(Resource::HostDisk) => true,
            _ => false,
        }
    }
}

/// The reason for a call's end, recorded when it happened.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    /// The program exited with this code.
    Exited(i32),
    /// A signal that the runner did not send ended the program.
    Signaled(i32),
    /// The call's wall time ran out.
    TimedOut,
    /// The supervisor asked for the call to stop.
    Cancelled,
    /// The call was measured over a limit, even if the program then finished.
    Exceeded(Resource),
    /// The program made a system call that only serves to escape the sandbox. The name is known
    /// only if the filter had a listener.
    Forbidden(Option<String>),
}

/// Something that a call can use too much of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Resource {
    /// [`Limits::memory`](crate::limits::Limits::memory).
    Memory,
    /// [`Limits::cpu`](crate::limits::Limits::cpu).
    Cpu,
    /// [`Limits::disk`](crate::limits::Limits::disk).
    Disk,
    /// [`Limits::disk_growth`](crate::limits::Limits::disk_growth).
    DiskGrowth,
    /// The last of the free space on a disk of the host.
    HostDisk,
    /// [`Limits::processes`](crate::limits::Limits::processes), where the kernel cannot refuse one more.
    Processes,
    /// [`Capture::stdout`](crate::capture::Capture::stdout).
    Output,
}

/// What a call's process tree used.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    /// User and system time.
    pub cpu: Duration,
    /// The most bytes of memory that the tree used at once.
    pub peak_memory: u64,
}
