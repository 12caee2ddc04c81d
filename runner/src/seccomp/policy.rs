//! The system call part of a policy: an action for each system call, by name.

use super::table::{self, Arch};

/// What a policy says of one system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// The system call runs, unless its arguments are dangerous.
    Allow,
    /// The system call gets `ENOSYS`, as on a kernel without it. For system calls that runtimes
    /// probe.
    Absent,
    /// The system call gets `EPERM`, and is named in the outcome. This is the default.
    Deny,
    /// The system call ends the whole call.
    Kill,
}

/// An action for each system call, by name, for all supported architectures at once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Syscalls([Action; table::TABLE_SIZE]);

impl Default for Syscalls {
    fn default() -> Self {
        Self([Action::Deny; table::TABLE_SIZE])
    }
}

impl Syscalls {
    /// The system calls that the runner makes between loading the filter and starting the program.
    /// A policy that does not allow all of them can start no program.
    pub const ESSENTIAL: &[&str] = &[
        "brk",
        "chdir",
        "close",
        "exit",
        "exit_group",
        "fcntl",
        "madvise",
        "mmap",
        "mprotect",
        "mremap",
        "munmap",
        "openat",
        "prlimit64",
        "recvmsg",
        "rt_sigprocmask",
        "write",
    ];

    /// Whether any supported architecture has a system call of this name.
    pub fn is_known(name: &str) -> bool {
        table::index(name).is_some()
    }

    /// Every known name, some more than once.
    pub fn known() -> impl Iterator<Item = &'static str> {
        Arch::ALL
            .into_iter()
            .flat_map(|arch| arch.calls().map(|(_, name)| name))
    }

    /// Sets the action for a system call. This has no effect on an architecture that lacks the
    /// name.
    pub fn set(&mut self, name: &str, action: Action) {
        if let Some(index) = table::index(name) {
            self.0[index] = action;
        }
    }

    /// The action for a system call.
    pub fn get(&self, name: &str) -> Action {
        table::index(name).map_or(Action::Deny, |index| self.0[index])
    }

    /// The action for each system call, in order of its number on x86-64.
    pub fn by_number(&self) -> &[Action] {
        &self.0
    }

    /// The first essential system call that is not allowed, if any.
    pub fn missing_essential(&self) -> Option<&'static str> {
        let mut essential = Self::ESSENTIAL.iter().copied();
        essential.find(|name| self.get(name) != Action::Allow)
    }
}
