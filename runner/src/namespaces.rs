//! The `full` level: the keeper's namespaces, and those of each call.

use std::{fs, io};

use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::sys::signal::Signal;

use crate::call_sandbox::CallSandbox;
use crate::error::{Error, Fault, Step, internal};
use crate::identity::Identity;
use crate::level::{Isolation, Level};
use crate::slot_config::{self, Backend, SlotConfig};
use crate::view::root;
use crate::view::stage::{self, DetachedMounts, Stage};
use crate::{landlock, sys, wire};

/// Runs once in the keeper: receives the slot's request, enters the namespaces and stages the
/// mounts.
pub fn set_up_keeper() -> Result<SlotConfig, Error> {
    // When the host runs out of memory, the keeper and its descendants are killed first.
    let adjusted = fs::write("/proc/self/oom_score_adj", "1000");
    adjusted
        .step("set oom_score_adj")
        .map_err(Error::isolation)?;
    let identity = Identity::prepare().map_err(Error::isolation)?;
    let request = slot_config::receive_request()?;
    let view = &request.0.view;

    let mut mounts = DetachedMounts::default();
    if let Identity::Nobody { maps, .. } = &identity {
        mounts.clone_idmapped(view, maps)?;
    }
    identity
        .enter()
        .and_then(|()| isolate())
        .map_err(Error::isolation)?;
    mounts.clone_remaining(view)?;
    identity
        .assume()
        .and_then(|()| harden())
        .map_err(Error::isolation)?;
    let backend = Backend::Namespaces {
        stage: Stage::build(view, mounts)?,
        to_keeper: internal(wire::pair(), "make a socket pair")?,
    };
    let isolation = Isolation {
        level: Level::Full,
        landlock: landlock::allows_moves(),
        ..Isolation::default()
    };
    SlotConfig::new(request, backend, isolation)
}

fn isolate() -> Result<(), Fault> {
    let namespaces =
        CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWUTS | CloneFlags::CLONE_NEWCGROUP;
    unshare(namespaces).step("make mount, UTS and cgroup namespaces")?;
    nix::unistd::sethostname("sandbox").step("set the host name")?;
    stage::make_private()
}

/// Sets the restrictions that every init and program inherits. Init has the program's uid, and its
/// memory once held the supervisor's environment, so the program must not be able to inspect it.
fn harden() -> Result<(), Fault> {
    prctl::set_dumpable(false).step("become undumpable")?;
    prctl::set_no_new_privs().step("set no_new_privs")?;
    let emptied = caps::clear(None, caps::CapSet::Bounding);
    emptied
        .map_err(io::Error::other)
        .step("empty the capability bounding set")
}

/// Runs in init: makes the view its root folder, and builds the call's Landlock rules.
pub fn build_sandbox(config: &SlotConfig, stage: &Stage) -> Result<CallSandbox, Error> {
    prctl::set_pdeathsig(Signal::SIGKILL)
        .step("tie init to its keeper")
        .map_err(Error::isolation)?;
    let (scratch, procfs) = root::enter(stage, &config.limits)?;
    // Init usually brings loopback up when the program opens its first socket, but without a
    // listener it is not notified of that.
    if !config.filter.has_listener {
        sys::bring_up_loopback()
            .step("raise the loopback interface")
            .map_err(Error::isolation)?;
    }
    let rules = || landlock::for_view(&config.view, &config.terminals);
    Ok(CallSandbox {
        root: String::new(),
        ruleset: config
            .isolation
            .landlock
            .then(rules)
            .transpose()
            .map_err(Error::view)?,
        covers: Default::default(),
        allowed_paths: None,
        scratch,
        procfs,
    })
}
