//! Who a program is: one id in a user namespace, which on the host is the operator's own or, if
//! the operator is root, nobody's.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;

use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::wait::waitpid;
use nix::unistd::{self, Gid, Uid};

use crate::error::{Fault, Step};
use crate::sys;

/// The uid and gid that a program sees as its own.
pub const SKILL_ID: u32 = 1000;
pub const NOBODY: u32 = 65534;

/// A slot's user namespace, and the network namespace that belongs to it.
pub enum Identity {
    /// With the operator's own ids. This process is in both already.
    Operator,
    /// With nobody's. This process is still root, and outside them.
    Nobody {
        user: OwnedFd,
        network: OwnedFd,
        maps: IdMaps,
    },
}

impl Identity {
    /// Makes the two namespaces. They take longer than any other step, and need no spec.
    pub fn prepare() -> Result<Self, Fault> {
        let (uid, gid) = (Uid::effective(), Gid::effective());
        let refusal = if uid.is_root() {
            match Self::nobody() {
                Ok(identity) => return Ok(identity),
                Err(fault) => fault,
            }
        } else {
            let step = "leave this user, which is the host's root in disguise";
            Fault::new(step, nix::Error::EPERM)
        };
        if is_hosts_root()? {
            return Err(refusal);
        }
        unshare(CloneFlags::CLONE_NEWUSER).step("make a user namespace")?;
        let step = "map ids in a user namespace";
        fs::write("/proc/self/setgroups", "deny").step(step)?;
        fs::write("/proc/self/uid_map", format!("{SKILL_ID} {uid} 1")).step(step)?;
        fs::write("/proc/self/gid_map", format!("{SKILL_ID} {gid} 1")).step(step)?;
        unshare(CloneFlags::CLONE_NEWNET).step("make a network namespace")?;
        Ok(Self::Operator)
    }

    fn nobody() -> Result<Self, Fault> {
        let mut network = Err(io::ErrorKind::NotFound.into());
        let flags = CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_FILES;
        let user = namespace_with(SKILL_ID, SKILL_ID, flags, || {
            network = File::open("/proc/self/ns/net")
        });
        let user = user.step("make user and network namespaces for an unprivileged user")?;
        let network = network.step("open a network namespace")?.into();
        unistd::setgroups(&[]).step("leave root's groups")?;
        Ok(Self::Nobody {
            user,
            network,
            maps: IdMaps::new(),
        })
    }

    /// Moves this process into the namespaces, with every capability there.
    pub fn enter(&self) -> Result<(), Fault> {
        if let Self::Nobody { user, network, .. } = self {
            setns(user, CloneFlags::CLONE_NEWUSER).step("enter a user namespace")?;
            setns(network, CloneFlags::CLONE_NEWNET).step("enter a network namespace")?;
        }
        Ok(())
    }

    /// Takes on the program's ids. The capabilities stay, as the namespace has no root to leave.
    pub fn assume(self) -> Result<(), Fault> {
        let (uid, gid) = (Uid::from_raw(SKILL_ID), Gid::from_raw(SKILL_ID));
        unistd::setresgid(gid, gid, gid).step("change group")?;
        unistd::setresuid(uid, uid, uid).step("change user")
    }
}

/// The kernel's own files belong to the host's root, whatever a user namespace calls it. One that has
/// no name for it shows nobody.
pub fn is_hosts_root() -> Result<bool, Fault> {
    let owner = fs::metadata("/proc/self/ns/mnt")
        .step("inspect /proc")?
        .uid();
    Ok(owner == Uid::effective().as_raw() && owner != NOBODY)
}

/// User namespaces for idmapped mounts. The one for root's own files, which is the usual one, is made ahead.
pub struct IdMaps(Option<OwnedFd>);

impl IdMaps {
    fn new() -> Self {
        Self(Self(None).get(0, 0).ok())
    }

    /// One in which `uid` and `gid` are the host's nobody. Only root can map that.
    pub fn get(&self, uid: u32, gid: u32) -> io::Result<OwnedFd> {
        match &self.0 {
            Some(roots) if (uid, gid) == (0, 0) => roots.try_clone(),
            _ => namespace_with(uid, gid, CloneFlags::empty(), || {}),
        }
    }
}

fn namespace_with(
    uid: u32,
    gid: u32,
    flags: CloneFlags,
    inside: impl FnMut(),
) -> io::Result<OwnedFd> {
    // A namespace is born with a process. This one exits at once, and until it is reaped, its
    // entry in /proc still leads to the namespace.
    let pid = sys::vfork(
        &mut sys::Stack::new()?,
        flags | CloneFlags::CLONE_NEWUSER,
        inside,
    )?;
    let namespace = fs::write(format!("/proc/{pid}/uid_map"), format!("{uid} {NOBODY} 1"))
        .and_then(|()| fs::write(format!("/proc/{pid}/gid_map"), format!("{gid} {NOBODY} 1")))
        .and_then(|()| File::open(format!("/proc/{pid}/ns/user")));
    waitpid(pid, None)?;
    Ok(namespace?.into())
}
