//! The isolation levels, and the record of what confined a call.

use serde::{Deserialize, Serialize};

/// What a sandbox is built from, weakest first. Seccomp and rlimits are always in force.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Level {
    /// Only seccomp and rlimits. A program can open whatever its user can.
    Weak,
    /// Landlock guards the files, and seccomp the processes and the network.
    Landlock,
    /// Namespaces, and also Landlock if the kernel has it.
    #[default]
    Full,
}

impl Level {
    /// The level's name in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Weak => "weak",
            Self::Landlock => "landlock",
            Self::Full => "full",
        }
    }
}

/// What confined a call.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Isolation {
    /// The call's isolation level.
    pub level: Level,
    /// Whether Landlock guarded the files.
    pub landlock: bool,
    /// Whether the call had a cgroup of its own.
    pub cgroup: bool,
    /// Whether that cgroup, and not the watchdog, limited the call's memory.
    pub memory_cgroup: bool,
    /// The protections that the level usually has, but this host did not allow.
    pub gaps: Vec<Gap>,
}

/// A protection that a call ran without.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Gap {
    /// A `/proc` of its own.
    Proc,
    /// A seccomp listener. Without one, the kernel answers every system call by itself, and the
    /// outcome cannot name those that were denied.
    Listener,
    /// A user other than the host's root. Even as root, the program has no capability.
    UnprivilegedUser,
    /// The checks of file modes. The program kept `CAP_DAC_OVERRIDE` to use paths that root
    /// granted, within Landlock's rules.
    FileModes,
}
