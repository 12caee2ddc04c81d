//! Landlock: a second wall around the files behind the mounts, or without namespaces the only one.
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

/// The first ABI that guards each of these.
pub const GUARDS_TRUNCATION: u32 = 3;
pub const GUARDS_SIGNALS: u32 = 6;
pub const GUARDS_SOCKETS: u32 = 9;
/// The rights that we handle. An older kernel enforces those that it knows.
const RIGHTS: ABI = ABI::V9;

/// The version of Landlock that this kernel offers, if any.
pub fn landlock_abi() -> Option<u32> {
    sys::landlock_version().ok()
}

/// Under ABI 1 no file can move between folders, which is too dear for a second wall.
pub fn allows_moves() -> bool {
    landlock_abi() >= Some(2)
}

/// The rules for `view`, which must be this process's root by now.
pub fn for_view(view: &View, terminals: &[OwnedFd]) -> Result<RulesetCreated, Fault> {
    build(terminals, |ruleset| {
        allow_listing(ruleset, locate(Path::new("/"))?)?;
        add(
            ruleset,
            locate(Path::new("/proc"))?,
            AccessFs::ReadFile.into(),
        )?;
        for (path, node, enclosing) in view.nested() {
            if let Some(access) = access(node, enclosing) {
                allow(ruleset, locate(path)?, access)?;
            }
        }
        Ok(())
    })
}

/// A ruleset that allows `terminals`, and what `fill` adds.
pub fn build(
    terminals: &[OwnedFd],
    fill: impl FnOnce(&mut RulesetCreated) -> io::Result<()>,
) -> Result<RulesetCreated, Fault> {
    let build = || -> io::Result<_> {
        let mut ruleset = Ruleset::default()
            .handle_access(AccessFs::from_all(RIGHTS))
            .and_then(|ruleset| ruleset.scope(Scope::from_all(RIGHTS)))
            .and_then(Ruleset::create)
            .map_err(io::Error::other)?;
        for terminal in terminals {
            allow(&mut ruleset, terminal, Access::Device)?;
        }
        fill(&mut ruleset)?;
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
fn access(node: &Node, enclosing: Option<&Node>) -> Option<Access> {
    match (node, enclosing) {
        (Node::Bind { access, .. }, _) if *access != Access::Read => Some(*access),
        (Node::Scratch | Node::Seeded, None) => Some(Access::Write),
        (Node::Terminals, _) => Some(Access::Device),
        (Node::Bind { .. } | Node::Shelf | Node::Inputs | Node::Text(_), None) => {
            Some(Access::Read)
        }
        _ => None,
    }
}

pub fn allow(ruleset: &mut RulesetCreated, on: impl AsFd, access: Access) -> io::Result<()> {
    // Sockets that the program makes itself are in reach without `ResolveUnix`.
    let never =
        AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::IoctlDev | AccessFs::ResolveUnix;
    let rights = match access {
        Access::Read => AccessFs::from_read(RIGHTS),
        Access::Write => AccessFs::from_all(RIGHTS) & !never,
        // Seccomp decides which ioctls.
        Access::ReadDevice => AccessFs::ReadFile | AccessFs::IoctlDev,
        Access::Device => AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::IoctlDev,
    };
    add(ruleset, on, rights)
}

pub fn allow_listing(ruleset: &mut RulesetCreated, on: impl AsFd) -> io::Result<()> {
    add(ruleset, on, AccessFs::ReadDir.into())
}

/// On a file, the crate leaves out the rights that only a folder can have.
fn add(ruleset: &mut RulesetCreated, on: impl AsFd, rights: BitFlags<AccessFs>) -> io::Result<()> {
    ruleset
        .add_rule(PathBeneath::new(on, rights))
        .map(drop)
        .map_err(io::Error::other)
}
