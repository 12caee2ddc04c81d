//! Landlock: a second layer of file protection behind the mounts, or the only layer without
//! namespaces.
//!
//! It also stops what a read-only mount does not: writing to a FIFO, and from ABI 9 connecting to a
//! socket file. A rule applies to everything below its folder, across mounts, so a host folder that
//! is to be read-only must not be placed inside a scratch folder.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use landlock::{
    ABI, Access as _, AccessFs, BitFlags, PathBeneath, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, RulesetStatus, Scope,
};

use crate::error::{Fault, Step};
use crate::sys;
use crate::view::{Access, Node, View, open_path};

/// The first Landlock ABI versions that guard truncation, signals and socket files.
pub const GUARDS_TRUNCATION: u32 = 3;
pub const GUARDS_SIGNALS: u32 = 6;
pub const GUARDS_SOCKETS: u32 = 9;
/// The ABI version whose access rights the ruleset handles. An older kernel enforces those that it
/// knows.
const RIGHTS: ABI = ABI::V9;

/// The version of Landlock that this kernel offers, if any.
pub fn landlock_abi() -> Option<u32> {
    sys::landlock_version().ok()
}

/// Whether Landlock can let files move between folders. ABI 1 cannot, which breaks too many
/// programs to be worth it where Landlock is only a second layer.
pub fn allows_moves() -> bool {
    landlock_abi() >= Some(2)
}

/// The rules for `view`, which must be this process's root by now.
pub fn for_view(view: &View, terminals: &[OwnedFd]) -> Result<RulesetCreated, Fault> {
    build(terminals, |ruleset| {
        allow_listing(ruleset, open_path(Path::new("/"))?)?;
        add(
            ruleset,
            open_path(Path::new("/proc"))?,
            AccessFs::ReadFile.into(),
        )?;
        for (path, node, enclosing) in view.nested() {
            if let Some(access) = access(node, enclosing) {
                allow(ruleset, open_path(path)?, access)?;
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

/// The access that `node` needs a rule for, beyond what the rule for its enclosing mount gives.
fn access(node: &Node, enclosing: Option<&Node>) -> Option<Access> {
    match (node, enclosing) {
        (Node::Bind { access, .. }, _) if *access != Access::Read => Some(*access),
        (Node::Scratch | Node::Seeded, None) => Some(Access::Write),
        (Node::Terminals, _) => Some(Access::Device),
        (
            Node::Bind { .. }
            | Node::Copy { .. }
            | Node::ReadOnlyFolder
            | Node::Inputs { .. }
            | Node::Text(_),
            None,
        ) => Some(Access::Read),
        _ => None,
    }
}

pub fn allow(ruleset: &mut RulesetCreated, on: impl AsFd, access: Access) -> io::Result<()> {
    // The program can connect to sockets that it creates itself without `ResolveUnix`.
    let never =
        AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::IoctlDev | AccessFs::ResolveUnix;
    let rights = match access {
        Access::Read => AccessFs::from_read(RIGHTS),
        Access::Write => AccessFs::from_all(RIGHTS) & !never,
        // Seccomp decides which ioctls are allowed.
        Access::ReadDevice => AccessFs::ReadFile | AccessFs::IoctlDev,
        Access::Device => AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::IoctlDev,
    };
    add(ruleset, on, rights)
}

pub fn allow_listing(ruleset: &mut RulesetCreated, on: impl AsFd) -> io::Result<()> {
    add(ruleset, on, AccessFs::ReadDir.into())
}

/// For a file, the `landlock` crate leaves out the rights that only a folder can have.
fn add(ruleset: &mut RulesetCreated, on: impl AsFd, rights: BitFlags<AccessFs>) -> io::Result<()> {
    ruleset
        .add_rule(PathBeneath::new(on, rights))
        .map(drop)
        .map_err(io::Error::other)
}
