//! What goes in: the confinement that a slot keeps, and the program that one call starts.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::{Cgroup, Level, Syscalls, View};

/// Everything that a slot's calls have in common.
#[derive(Clone, Debug)]
pub struct Spec {
    /// The files that the program sees.
    pub view: View,
    /// The system calls that it may make.
    pub syscalls: Syscalls,
    /// What its whole process tree may use.
    pub limits: Limits,
    /// What its stdin, stdout and stderr are.
    pub stdio: [Stream; 3],
    /// Serial ports and GPIO chips, by absolute paths that are resolved for each call.
    pub devices: Vec<PathBuf>,
    /// How many loopback addresses lead from the program to the supervisor. With any, a level that
    /// cannot keep it to them is refused.
    pub doors: u8,
    /// The weakest level at which it may run.
    pub least: Level,
    /// Where each call gets a cgroup of its own.
    pub cgroup: Option<Arc<Cgroup>>,
}

/// Limits on a call's whole process tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// User and system time.
    pub cpu: Option<Duration>,
    /// Bytes really held, scratch files included.
    pub memory: u64,
    /// How far beyond `memory` one process may reserve address space that it could write to.
    pub memory_slack: u64,
    /// Bytes in scratch space, and in any one file elsewhere.
    pub disk: u64,
    /// Open descriptors of each process.
    pub open_files: u64,
    /// Processes and threads.
    pub processes: u64,
}

impl Limits {
    /// The most files and folders in scratch space. An empty one takes no block, but is not free.
    pub(crate) fn files(&self) -> u64 {
        const BYTES_PER_FILE: u64 = 4096;
        const SPARE: u64 = 1024;
        self.disk / BYTES_PER_FILE + SPARE
    }
}

/// Where one of the program's standard descriptors leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    /// A pipe of its own.
    Pipe,
    /// The same pipe as stdout, so that the two keep their order. For stderr.
    Stdout,
    /// The supervisor's descriptor of the same number, which must be a terminal: through any other
    /// kind, a program could change the mode and times of a host file.
    Terminal,
}

/// One run of one program. Paths are as the program sees them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Call {
    /// The program and its arguments. A program without a `/` is looked up on `env`'s `PATH`.
    pub argv: Vec<OsString>,
    /// The whole environment.
    pub env: Vec<(OsString, OsString)>,
    /// The folder that it starts in.
    pub cwd: OsString,
    /// Small files to write into scratch space first, by path.
    pub files: Vec<(OsString, Vec<u8>)>,
    /// Wall time, from the program's start.
    pub timeout: Option<Duration>,
}

/// A file or folder that comes with a call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Input {
    /// Its path in the view, with no `..`.
    pub path: PathBuf,
    /// `None` for a folder.
    pub content: Option<Vec<u8>>,
    /// Whether a file has the execute bit.
    pub executable: bool,
    /// When a file was last changed, if not now.
    pub modified: Option<SystemTime>,
}
