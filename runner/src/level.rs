//! How much isolation a host gives. That is found by trying: a host may let a namespace be made,
//! and then refuse any later step.

use serde::{Deserialize, Serialize};

use crate::error::Fault;
use crate::landlock::landlock_abi;

/// What a sandbox is built from, weakest first. Seccomp and rlimits are always in force.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Level {
    /// Nothing more. A program can open whatever its user can.
    Weak,
    /// Landlock guards the files, and seccomp the processes and the network.
    Landlock,
    /// Namespaces, and Landlock where there is one.
    #[default]
    Full,
}

impl Level {
    /// Its name in lower case.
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
    /// What it was built from.
    pub level: Level,
    /// Whether Landlock guarded the files.
    pub landlock: bool,
    /// Whether it had a cgroup of its own.
    pub cgroup: bool,
    /// Whether that cgroup, and not the watchdog, limited its memory.
    pub memory_cgroup: bool,
    /// What its level usually has, and this host would not give.
    pub gaps: Vec<Gap>,
}

/// Something that a call went without.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Gap {
    /// A `/proc` of its own.
    Proc,
    /// A seccomp listener. The kernel then answers every call by itself, and names none.
    Listener,
    /// A user other than the host's root. It still has no capability.
    UnprivilegedUser,
    /// Files' modes. It kept `CAP_DAC_OVERRIDE` to use root's grants, within Landlock's rules.
    FileModes,
}

/// What a runner has learnt of its host.
#[derive(Default)]
pub(crate) struct Findings {
    /// The level to build at.
    pub level: Level,
    /// Why that is not `Full`.
    pub refusal: Option<String>,
    /// Once a level has stood, a later failure is an error: using up the host's namespaces must not
    /// be a way to a weaker sandbox.
    settled: bool,
}

impl Findings {
    pub fn stood(&mut self, level: Level) {
        self.settled |= level == self.level;
    }

    /// Notes that the host refused `level`. Returns whether there is a lower one to try.
    pub fn refused(&mut self, level: Level, fault: &Fault) -> bool {
        if !self.settled && self.level == Level::Full {
            self.level = landlock_abi().map_or(Level::Weak, |_| Level::Landlock);
            self.refusal = Some(fault.to_string());
        }
        self.level < level
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_level_that_has_stood_is_never_given_up() {
        let fault = Fault::new("make a user namespace", nix::Error::ENOSPC);
        let (mut fresh, mut proven) = (Findings::default(), Findings::default());
        proven.stood(Level::Full);
        assert!(!proven.refused(Level::Full, &fault));
        assert_eq!(proven.level, Level::Full);

        assert!(fresh.refused(Level::Full, &fault));
        let lower = fresh.level;
        assert!(!fresh.refused(lower, &fault));
        assert_eq!(fresh.level, lower);
    }
}
