//! The keeper: the process that holds a slot's namespaces, and starts one init after another.

use std::os::fd::{AsFd, OwnedFd};
use std::{fs, io};

use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::sys::wait::{WaitStatus, waitpid};
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use crate::error::{Error, Fault, Step};
use crate::identity::Identity;
use crate::init::{self, Parting};
use crate::seccomp::Filter;
use crate::view::stage::{self, Sources, Stage};
use crate::wire::{self, Lifetime, Order, Report};
use crate::{Limits, Stream, View, landlock, sys};

/// Everything that is settled before a slot's first call.
pub struct Plan {
    pub view: View,
    pub limits: Limits,
    pub stdio: [Stream; 3],
    pub stage: Stage,
    pub filter: Filter,
    /// Whether this kernel's Landlock is of use.
    pub landlock: bool,
    /// The slot's socket to the supervisor.
    pub socket: OwnedFd,
    /// A pidfd of the keeper, whose death takes the rest with it.
    pub keeper: OwnedFd,
    /// One for each `Stream::Terminal`, in order.
    pub terminals: Vec<OwnedFd>,
}

/// The keeper's whole life. Its stdin is the slot's socket.
pub fn keep(lifetime: Lifetime) {
    if let Err(error) = plan().and_then(|plan| serve(&plan, lifetime)) {
        let _ = wire::send(io::stdin(), &Report::Failed(error), &[]);
    }
}

fn plan() -> Result<Plan, Error> {
    sys::reset_signals();
    // When the host runs out of memory, everything below dies before anything else does.
    let first_to_die = fs::write("/proc/self/oom_score_adj", "1000");
    first_to_die
        .step("set oom_score_adj")
        .map_err(Error::isolation)?;
    let identity = Identity::prepare().map_err(Error::isolation)?;
    let (order, terminals) = internal(wire::receive::<Order>(io::stdin()), "receive a spec")?;
    let Order {
        view,
        limits,
        stdio,
    } = order;
    let view = view.into_owned();

    let mut sources = Sources::default();
    if let Identity::Nobody { .. } = identity {
        sources.lend(&view)?;
    }
    identity
        .enter()
        .and_then(|()| isolate())
        .map_err(Error::isolation)?;
    sources.complete(&view)?;
    identity
        .assume()
        .and_then(|()| harden())
        .map_err(Error::isolation)?;
    let stage = Stage::build(&view, sources)?;

    // The supervisor has compiled this meanwhile.
    let (filter, _) = internal(wire::receive::<Filter>(io::stdin()), "receive a filter")?;
    Ok(Plan {
        filter,
        landlock: landlock::is_usable(),
        socket: internal(io::stdin().as_fd().try_clone_to_owned(), "keep a socket")?,
        keeper: internal(pidfd_open(getpid(), PidfdFlags::empty()), "open a pidfd")?,
        view,
        limits,
        stdio,
        stage,
        terminals,
    })
}

fn isolate() -> Result<(), Fault> {
    let namespaces =
        CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWUTS | CloneFlags::CLONE_NEWCGROUP;
    unshare(namespaces).step("make mount, UTS and cgroup namespaces")?;
    nix::unistd::sethostname("sandbox").step("set the host name")?;
    stage::make_private()
}

/// What every init and program inherits. Init shares the program's uid, and its memory once held
/// the supervisor's environment, so it must not be open to inspection.
fn harden() -> Result<(), Fault> {
    prctl::set_dumpable(false).step("become undumpable")?;
    prctl::set_no_new_privs().step("set no_new_privs")?;
    let emptied = caps::clear(None, caps::CapSet::Bounding);
    emptied
        .map_err(io::Error::other)
        .step("empty the capability bounding set")
}

fn serve(plan: &Plan, lifetime: Lifetime) -> Result<(), Error> {
    let mut init_stack = internal(sys::Stack::new(), "map a stack")?;
    let mut program_stack = internal(sys::Stack::new(), "map a stack")?;
    let mut namespaces = CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWIPC;
    // Init uses the staged mounts up, so it needs a copy of them unless it is the only one.
    namespaces.set(CloneFlags::CLONE_NEWNS, lifetime == Lifetime::UntilClosed);
    loop {
        let mut parting = Parting::default();
        let init = sys::vfork(&mut init_stack, namespaces, || {
            parting = init::run(plan, &mut program_stack);
        });
        let init = init
            .step("make PID, mount and IPC namespaces")
            .map_err(Error::isolation)?;
        // The kernel lets init be reaped only after every other process in its namespace.
        if internal(waitpid(init, None), "wait for init")? != WaitStatus::Exited(init, 0) {
            // Init ran on this process's heap, which may be half-written now. The supervisor
            // sees the socket close.
            std::mem::forget(parting);
            return Ok(());
        }
        if let Some(report) = parting.report {
            internal(wire::send(&plan.socket, &report, &[]), "report")?;
        }
        if !parting.go_on || lifetime == Lifetime::OneCall {
            return Ok(());
        }
        // Connections linger in TIME_WAIT, where the next call would see them.
        if parting.used_network {
            let renewed = unshare(CloneFlags::CLONE_NEWNET).step("renew the network namespace");
            renewed.map_err(Error::isolation)?;
        }
    }
}

fn internal<T>(result: Result<T, impl Into<io::Error>>, step: &str) -> Result<T, Error> {
    result.step(step).map_err(Error::Internal)
}
