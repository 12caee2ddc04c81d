//! Landlock: a second wall around the files, behind the mounts.
//!
//! It also stops what a read-only mount does not: writing to a FIFO, and from ABI 9 connecting to a
//! socket file. A rule holds for everything below its folder, across mounts, so a host folder that
//! is to be read-only must not be placed inside a scratch folder.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use landlock::{
    ABI, Access as _, AccessFs, BitFlags, PathBeneath, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, RulesetStatus, Scope,
};

use crate::error::{Fault, Step};
use crate::view::locate;
use crate::{Access, Node, View, sys};

/// The first ABI that guards socket files.
pub const GUARDS_SOCKETS: u32 = 9;
/// The rights that we handle. An older kernel enforces those that it knows.
const RIGHTS: ABI = ABI::V9;

/// The version of Landlock that this kernel offers, if any.
pub fn landlock_abi() -> Option<u32> {
    sys::landlock_version().ok()
}

/// Under ABI 1 no file can move between folders, which breaks too much.
pub fn is_usable() -> bool {
    landlock_abi() >= Some(2)
}

/// The rules for `view`, which must be this process's root by now.
pub fn ruleset(view: &View, terminals: &[OwnedFd]) -> Result<RulesetCreated, Fault> {
    let build = || -> io::Result<_> {
        let mut ruleset = Ruleset::default()
            .handle_access(AccessFs::from_all(RIGHTS))
            .and_then(|ruleset| ruleset.scope(Scope::from_all(RIGHTS)))
            .and_then(Ruleset::create)
            .map_err(io::Error::other)?;
        allow(
            &mut ruleset,
            locate(Path::new("/"))?,
            AccessFs::ReadDir.into(),
        )?;
        allow(
            &mut ruleset,
            locate(Path::new("/proc"))?,
            AccessFs::ReadFile.into(),
        )?;
        for terminal in terminals {
            allow(&mut ruleset, terminal, device())?;
        }
        for (path, node) in view.iter() {
            if let Some(rights) = rights(node, view.enclosing(path)) {
                allow(&mut ruleset, locate(path)?, rights)?;
            }
        }
        Ok(ruleset)
    };
    build().step("build the Landlock rules")
}

pub fn enforce(ruleset: RulesetCreated) -> Result<(), Fault> {
    match ruleset.restrict_self() {
        Ok(status) if status.ruleset != RulesetStatus::NotEnforced => Ok(()),
        Ok(_) => Err(io::ErrorKind::Unsupported.into()),
        Err(error) => Err(io::Error::other(error)),
    }
    .step("enforce the Landlock rules")
}

/// What `node` needs beyond what the mount around it gives.
fn rights(node: &Node, enclosing: Option<&Node>) -> Option<BitFlags<AccessFs>> {
    // Sockets that the program makes itself are in reach without `ResolveUnix`.
    let never =
        AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::IoctlDev | AccessFs::ResolveUnix;
    let (read, write) = (
        AccessFs::from_read(RIGHTS),
        AccessFs::from_all(RIGHTS) & !never,
    );
    match (node, enclosing) {
        (
            Node::Bind {
                access: Access::Write,
                ..
            },
            _,
        )
        | (Node::Scratch, None) => Some(write),
        (
            Node::Bind {
                access: Access::Device,
                ..
            }
            | Node::Terminals,
            _,
        ) => Some(device()),
        (
            Node::Bind {
                access: Access::ReadDevice,
                ..
            },
            _,
        ) => Some(device() & !AccessFs::WriteFile),
        (Node::Bind { .. } | Node::Shelf | Node::Inputs | Node::Text(_), None) => Some(read),
        _ => None,
    }
}

/// Seccomp decides which ioctls.
fn device() -> BitFlags<AccessFs> {
    AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::IoctlDev
}

/// On a file, the crate leaves out the rights that only a folder can have.
fn allow(
    ruleset: &mut RulesetCreated,
    on: impl AsFd,
    rights: BitFlags<AccessFs>,
) -> io::Result<()> {
    ruleset
        .add_rule(PathBeneath::new(on, rights))
        .map(drop)
        .map_err(io::Error::other)
}
