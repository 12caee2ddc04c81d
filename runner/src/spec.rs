//! The runner's input: the confinement that a slot keeps, and the program that one call starts.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::capture::Capture;
use crate::cgroup::Cgroup;
use crate::host::AllowedHost;
use crate::level::Level;
use crate::limits::Limits;
use crate::seccomp::policy::Syscalls;
use crate::view::View;

/// So that a few stand-ins with high limits do not take a whole budget.
const MAX_STAND_IN_MEMORY: u64 = 256 << 20;

/// Everything that a slot's calls have in common.
#[derive(Clone, Debug)]
pub struct Spec {
    /// The files that the program sees.
    pub view: View,
    /// The system calls that the program may make.
    pub syscalls: Syscalls,
    /// What the program's whole process tree may use.
    pub limits: Limits,
    /// Where the program's stdin, stdout and stderr lead.
    pub stdio: [Stream; 3],
    /// Whether its calls may have a [`Call::capture`]. Their programs then cannot use `splice` or
    /// `sendfile`.
    pub allows_capture: bool,
    /// Device files by their absolute paths, and CAN interfaces as `can:NAME`. Each is looked up for
    /// each call.
    pub devices: Vec<PathBuf>,
    /// The number of egress ports: loopback addresses that lead from the program to the supervisor.
    /// If there are any, a level that cannot confine the program to them is refused.
    pub egress_ports: u8,
    /// The hosts that the program can look up and connect to. Each connection leads to the
    /// supervisor, so this needs at least one egress port.
    pub hosts: Vec<AllowedHost>,
    /// The weakest level at which the program may run.
    pub min_level: Level,
    /// The cgroup under which each call gets a cgroup of its own.
    pub cgroup: Option<Arc<Cgroup>>,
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
    /// The folder that the program starts in.
    pub cwd: OsString,
    /// Small files to write into scratch space first, by path.
    pub files: Vec<(OsString, Vec<u8>)>,
    /// Wall time, from the program's start.
    pub timeout: Option<Duration>,
    /// The program's input, and the bounds on its output. Without this, the supervisor gets the
    /// pipes.
    pub capture: Option<Capture>,
}

/// What is started ahead of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Prestart {
    /// The call's own program.
    Program,
    /// A program that stands in for that one, and must leave no trace until the call comes. So it
    /// finds each writable bind empty until then. That takes namespaces, and binds that are folders.
    StandIn,
}

impl Prestart {
    /// The most memory that such a program may use until its call comes.
    pub(crate) fn memory(self, limits: &Limits) -> u64 {
        match self {
            Self::Program => limits.memory,
            Self::StandIn => limits.memory.min(MAX_STAND_IN_MEMORY),
        }
    }
}

/// A file or folder that comes with a call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Input {
    /// The path in the view, with no `..`.
    pub path: PathBuf,
    /// `None` for a folder.
    pub content: Option<Vec<u8>>,
    /// Whether a file has the execute bit.
    pub executable: bool,
    /// A file's modification time. `None` means the time at which it is written.
    pub modified: Option<SystemTime>,
}

/// An [`Input`] without its content.
#[derive(Serialize, Deserialize)]
pub struct InputHeader {
    pub path: OsString,
    /// `None` for a folder.
    pub size: Option<u64>,
    pub executable: bool,
    pub modified: Option<SystemTime>,
}

impl Input {
    pub(crate) fn header(&self) -> InputHeader {
        InputHeader {
            path: self.path.clone().into(),
            size: self.content.as_ref().map(|content| content.len() as u64),
            executable: self.executable,
            modified: self.modified,
        }
    }
}
