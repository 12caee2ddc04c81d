//! The part of a sandbox that init builds anew for each call.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use landlock::RulesetCreated;

use crate::no_namespaces::allowed_paths::AllowedPaths;
use crate::procfs::Procfs;
use crate::view::cover::Covers;

/// One call's sandbox.
pub struct CallSandbox {
    /// The path that the view's private folders lie under. Empty with a mount namespace, where each
    /// is at its path in the view.
    pub root: String,
    /// The root folder of scratch space.
    pub scratch: OwnedFd,
    /// What lies over the writable binds, if the program is a stand-in.
    pub covers: Covers,
    pub ruleset: Option<RulesetCreated>,
    /// Without namespaces, the host paths that the program may use.
    pub allowed_paths: Option<AllowedPaths>,
    /// The host's `/proc`, if the call has no `/proc` of its own.
    pub procfs: Option<Procfs>,
}

impl CallSandbox {
    /// Whether init may change the open `file` for the program. With namespaces the mounts decide,
    /// for init as for the program.
    pub fn can_write(&self, procfs: &Procfs, file: BorrowedFd) -> io::Result<bool> {
        match &self.allowed_paths {
            Some(allowed_paths) => Ok(allowed_paths.can_write(&procfs.path_of(file)?)),
            None => Ok(true),
        }
    }
}
