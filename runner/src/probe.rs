//! Finds the best isolation level of this host by trying it. A host may let a namespace be made and
//! then refuse any later step, so the first real set-up is the probe.

use crate::error::Fault;
use crate::landlock::landlock_abi;
use crate::level::Level;

/// What a runner has found out about its host's isolation level.
#[derive(Default)]
pub(crate) struct LevelProbe {
    /// The level at which to build new slots.
    pub level: Level,
    /// Why `level` is not `Full`.
    pub refusal: Option<String>,
    /// Whether a sandbox has been built at `level`. After that a failure is an error, and does not
    /// lower the level: using up the host's namespaces must not be a way to get a weaker sandbox.
    confirmed: bool,
}

impl LevelProbe {
    pub fn succeeded(&mut self, level: Level) {
        self.confirmed |= level == self.level;
    }

    /// Records that the host refused `level`. Returns whether there is a lower level to try.
    pub fn fall_back(&mut self, level: Level, fault: &Fault) -> bool {
        if !self.confirmed && self.level == Level::Full {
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
        let mut fresh = LevelProbe::default();
        let mut proven = LevelProbe::default();
        proven.succeeded(Level::Full);
        assert!(!proven.fall_back(Level::Full, &fault));
        assert_eq!(proven.level, Level::Full);

        assert!(fresh.fall_back(Level::Full, &fault));
        let lower = fresh.level;
        assert!(!fresh.fall_back(lower, &fault));
        assert_eq!(fresh.level, lower);
    }
}
