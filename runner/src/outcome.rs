//! What comes out: how a call ended and what it used.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A call that started and has ended. None of its processes is left.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    /// How it ended.
    pub ending: Ending,
    /// What its process tree used.
    pub usage: Usage,
    /// System calls that were answered with an error, each named once.
    pub denied: Vec<String>,
    /// The size of the largest allocation that the memory backstop could only refuse. A program
    /// may well cope with that, so it is not an ending.
    pub refused_allocation: Option<u64>,
}

/// The reason for a call's end, recorded when it happened.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    /// The program exited with this code.
    Exited(i32),
    /// A signal that the runner did not send ended the program.
    Signaled(i32),
    /// Its wall time ran out.
    TimedOut,
    /// The supervisor asked for it to stop.
    Cancelled,
    /// It was measured over a limit, even if it then finished.
    Exceeded(Resource),
    /// It made a system call that only serves to break out. Only a listener can tell which.
    Forbidden(Option<String>),
}

/// Something that a call can use too much of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Resource {
    /// [`Limits::memory`](crate::Limits::memory).
    Memory,
    /// [`Limits::cpu`](crate::Limits::cpu).
    Cpu,
    /// [`Limits::disk`](crate::Limits::disk).
    Disk,
    /// [`Limits::processes`](crate::Limits::processes), where the kernel cannot refuse one more.
    Processes,
    /// [`Capture::stdout`](crate::Capture::stdout).
    Output,
}

/// What a call's process tree used.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    /// User and system time.
    pub cpu: Duration,
    /// The most bytes that it held at once.
    pub peak_memory: u64,
}
