//! The `full` level: the keeper's namespaces, and those of each call.

use std::os::fd::OwnedFd;
use std::{fs, io};

use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use crate::error::{Error, Fault, Step};
use crate::identity::Identity;
use crate::init::{self, Cell, Parting};
use crate::keeper::{self, Ground, Plan, internal};
use crate::view::root;
use crate::view::stage::{self, Sources, Stage};
use crate::wire::{self, Lifetime};
use crate::{Isolation, Level, landlock, sys};

pub fn plan() -> Result<Plan, Error> {
    // When the host runs out of memory, everything below dies before anything else does.
    let first_to_die = fs::write("/proc/self/oom_score_adj", "1000");
    first_to_die
        .step("set oom_score_adj")
        .map_err(Error::isolation)?;
    let identity = Identity::prepare().map_err(Error::isolation)?;
    let order = keeper::receive_order()?;
    let view = &order.0.view;

    let mut sources = Sources::default();
    if let Identity::Nobody { maps, .. } = &identity {
        sources.lend(view, maps)?;
    }
    identity
        .enter()
        .and_then(|()| isolate())
        .map_err(Error::isolation)?;
    sources.complete(view)?;
    identity
        .assume()
        .and_then(|()| harden())
        .map_err(Error::isolation)?;
    let ground = Ground::Namespaces {
        stage: Stage::build(view, sources)?,
        keeper: internal(pidfd_open(getpid(), PidfdFlags::empty()), "open a pidfd")?,
    };
    let isolation = Isolation {
        level: Level::Full,
        landlock: landlock::allows_moves(),
        ..Isolation::default()
    };
    Plan::new(order, ground, isolation)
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

pub fn serve(plan: &Plan, lifetime: Lifetime) -> Result<(), Error> {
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
        plan.cores.restore(Pid::this());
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

/// Init's part: it makes the view its root.
pub fn build(plan: &Plan, stage: &Stage, keeper: &OwnedFd) -> Result<Cell, Error> {
    prctl::set_pdeathsig(Signal::SIGKILL)
        .step("tie init to its keeper")
        .map_err(Error::isolation)?;
    let (scratch, procfs) = root::enter(stage, &plan.limits)?;
    // Nothing will tell init of the first socket.
    if !plan.filter.has_listener {
        sys::raise_loopback()
            .step("raise the loopback interface")
            .map_err(Error::isolation)?;
    }
    let rules = || landlock::for_view(&plan.view, &plan.terminals);
    Ok(Cell {
        root: String::new(),
        lifeline: internal(keeper.try_clone(), "keep a pidfd")?,
        ruleset: plan
            .isolation
            .landlock
            .then(rules)
            .transpose()
            .map_err(Error::view)?,
        reach: None,
        scratch,
        procfs,
    })
}
