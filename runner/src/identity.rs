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
const NOBODY: u32 = 65534;

pub enum Identity {
    /// The operator's own ids.
    Operator,
    /// Nobody's, through this user namespace.
    Nobody(OwnedFd),
}

impl Identity {
    pub fn choose() -> Result<Self, Fault> {
        let uid = Uid::effective();
        let refusal = if uid.is_root() {
            let step = "make a user namespace for an unprivileged user";
            let namespace = nobody_namespace(SKILL_ID, SKILL_ID).step(step);
            let no_groups = |namespace| unistd::setgroups(&[]).map(|()| namespace);
            match namespace.and_then(|made| no_groups(made).step("leave root's groups")) {
                Ok(namespace) => return Ok(Self::Nobody(namespace)),
                Err(fault) => fault,
            }
        } else {
            let step = "leave this user, which is the host's root in disguise";
            Fault::new(step, nix::Error::EPERM)
        };
        // The kernel's own files belong to the host's root, whatever a user namespace calls it.
        // One that has no name for it shows nobody.
        let host_root = fs::metadata("/proc/self/ns/user")
            .step("inspect /proc")?
            .uid();
        if host_root == uid.as_raw() && host_root != NOBODY {
            return Err(refusal);
        }
        Ok(Self::Operator)
    }

    /// Moves this process into the user namespace, with every capability there.
    pub fn enter(&self) -> Result<(), Fault> {
        if let Self::Nobody(namespace) = self {
            return setns(namespace, CloneFlags::CLONE_NEWUSER).step("enter a user namespace");
        }
        let (uid, gid) = (Uid::effective(), Gid::effective());
        unshare(CloneFlags::CLONE_NEWUSER).step("make a user namespace")?;
        let step = "map ids in a user namespace";
        fs::write("/proc/self/setgroups", "deny").step(step)?;
        fs::write("/proc/self/uid_map", format!("{SKILL_ID} {uid} 1")).step(step)?;
        fs::write("/proc/self/gid_map", format!("{SKILL_ID} {gid} 1")).step(step)
    }

    /// Takes on the program's ids. The capabilities stay, as the namespace has no root to leave.
    pub fn assume(self) -> Result<(), Fault> {
        let (uid, gid) = (Uid::from_raw(SKILL_ID), Gid::from_raw(SKILL_ID));
        unistd::setresgid(gid, gid, gid).step("change group")?;
        unistd::setresuid(uid, uid, uid).step("change user")
    }
}

/// A new user namespace in which `uid` and `gid` are the host's nobody. Only root can map that.
pub fn nobody_namespace(uid: u32, gid: u32) -> io::Result<OwnedFd> {
    // A namespace is born with a process. This one exits at once, and until it is reaped, its
    // entry in /proc still leads to the namespace.
    let pid = sys::vfork(&mut sys::Stack::new()?, CloneFlags::CLONE_NEWUSER, || {})?;
    let namespace = fs::write(format!("/proc/{pid}/uid_map"), format!("{uid} {NOBODY} 1"))
        .and_then(|()| fs::write(format!("/proc/{pid}/gid_map"), format!("{gid} {NOBODY} 1")))
        .and_then(|()| File::open(format!("/proc/{pid}/ns/user")));
    waitpid(pid, None)?;
    Ok(namespace?.into())
}
