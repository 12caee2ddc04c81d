//! The user that a program runs as: a single id in a user namespace. On the host that id is the
//! operator's own, or `nobody` if the operator is root.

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
pub const PROGRAM_UID: u32 = 1000;
pub const NOBODY: u32 = 65534;

/// A slot's user namespace, and the network namespace that belongs to it.
pub enum Identity {
    /// The program has the operator's own ids. This process is already in both namespaces.
    Operator,
    /// The program has the ids of `nobody`. This process is still root, and outside the namespaces.
    Nobody {
        user: OwnedFd,
        network: OwnedFd,
        maps: IdMaps,
    },
}

impl Identity {
    /// Creates the two namespaces. This is the slowest step and needs no spec, so it comes first.
    pub fn prepare() -> Result<Self, Fault> {
        let uid = Uid::effective();
        let gid = Gid::effective();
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
        fs::write("/proc/self/uid_map", format!("{PROGRAM_UID} {uid} 1")).step(step)?;
        fs::write("/proc/self/gid_map", format!("{PROGRAM_UID} {gid} 1")).step(step)?;
        unshare(CloneFlags::CLONE_NEWNET).step("make a network namespace")?;
        Ok(Self::Operator)
    }

    fn nobody() -> Result<Self, Fault> {
        let mut network = Err(io::ErrorKind::NotFound.into());
        let flags = CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_FILES;
        let user = namespace_with(PROGRAM_UID, PROGRAM_UID, flags, || {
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

    /// Switches to the program's ids. The capabilities stay: the kernel drops them only on a switch
    /// away from uid 0, which this namespace does not map.
    pub fn assume(self) -> Result<(), Fault> {
        let uid = Uid::from_raw(PROGRAM_UID);
        let gid = Gid::from_raw(PROGRAM_UID);
        unistd::setresgid(gid, gid, gid).step("change group")?;
        unistd::setresuid(uid, uid, uid).step("change user")
    }
}

/// Whether this process is the host's root, under any uid. The kernel's own files belong to the
/// host's root, so their owner shows its uid in this user namespace, or `nobody` if it is not
/// mapped.
pub fn is_hosts_root() -> Result<bool, Fault> {
    let owner = fs::metadata("/proc/self/ns/mnt")
        .step("inspect /proc")?
        .uid();
    Ok(owner == Uid::effective().as_raw() && owner != NOBODY)
}

/// User namespaces for idmapped mounts. The usual one, for files that root owns, is created in
/// advance.
pub struct IdMaps(Option<OwnedFd>);

impl IdMaps {
    fn new() -> Self {
        Self(Self(None).get(0, 0).ok())
    }

    /// A user namespace in which `uid` and `gid` map to the host's `nobody`. Only root can write
    /// that mapping.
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
    // Creating a user namespace takes a process. This one exits at once, and until it is reaped,
    // its entry in /proc still leads to the namespace.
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
