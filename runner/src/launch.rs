//! The last steps, taken by the process that becomes the program.
//!
//! It gives up everything first and then waits for the call, so that a caller does not wait for
//! the slow steps. Until `execve` it shares init's memory and descriptor table, with init
//! suspended. That is how init gets the seccomp listener, the call, and the reason for a failure,
//! with no message that a filter could block.

use std::ffi::OsStr;
use std::fs::File;
use std::hint::black_box;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::Path;

use landlock::RulesetCreated;
use nix::sched::CloneFlags;
use nix::sys::signal::SigSet;
use nix::unistd::Pid;
use rustix::fs::{CWD, OFlags, openat};

use crate::cgroup::Member;
use crate::device::Held;
use crate::error::{Error, Fault, Step};
use crate::init::Cell;
use crate::keeper::Plan;
use crate::program::{Program, Unstartable};
use crate::wire::Start;
use crate::{Call, Gap, bare, rlimits, sys, wire};

/// A program that is running.
pub struct Launched {
    pub pid: Pid,
    pub listener: Option<OwnedFd>,
    pub call: Call,
    pub held: bool,
    pub cgroup: Option<Member>,
    pub devices: Vec<Held>,
    /// Keeps the rules on its own files in `/proc` alive.
    _own_files: Vec<OwnedFd>,
}

/// What the new process leaves for init. It also owns all that the process allocates, because a
/// successful `execve` runs no destructors.
#[derive(Default)]
struct Shared {
    own_files: Vec<OwnedFd>,
    listener: Option<OwnedFd>,
    call: Option<Call>,
    held: bool,
    cgroup: Option<Member>,
    devices: Vec<Held>,
    program: Option<Program>,
    failure: Option<Failure>,
}

enum Failure {
    SetUp(Error),
    Exec(io::Error),
}

/// Returns once the program runs, or with `None` if the supervisor closed the slot instead.
pub fn launch(
    plan: &Plan,
    cell: &mut Cell,
    stack: &mut sys::Stack,
) -> Result<Option<Launched>, Error> {
    let mut shared = Shared::default();
    let pid = sys::vfork(stack, CloneFlags::CLONE_FILES, || {
        shared.failure = become_program(plan, cell.ruleset.take(), &mut shared).err();
    });
    let pid = pid.step("fork the program").map_err(Error::Internal)?;
    match (shared.failure, shared.call, shared.program) {
        (Some(Failure::SetUp(error)), ..) => Err(error),
        (Some(Failure::Exec(error)), Some(call), Some(program)) => {
            let shown = |path: &Path| cell.reach.as_ref().is_none_or(|reach| reach.shows(path));
            let cause = program.explain(&error, call.cwd.as_ref(), shown);
            Err(Error::Program(cause))
        }
        (None, Some(call), Some(_)) => Ok(Some(Launched {
            pid,
            call,
            held: shared.held,
            listener: shared.listener,
            cgroup: shared.cgroup,
            devices: shared.devices,
            _own_files: shared.own_files,
        })),
        _ => Ok(None),
    }
}

fn become_program(
    plan: &Plan,
    mut ruleset: Option<RulesetCreated>,
    shared: &mut Shared,
) -> Result<(), Failure> {
    let isolation = |fault| Failure::SetUp(Error::isolation(fault));
    let unstartable = |error| Failure::SetUp(Error::Program(error));

    // Init must be as free as the program that it is to watch.
    plan.cores.restore(Pid::parent());
    plan.cores.restore(Pid::this());
    if plan.site().is_some() {
        shared.own_files = bare::stand_apart(ruleset.as_mut()).map_err(isolation)?;
    }
    shared.listener = confine(plan, ruleset).map_err(isolation)?;
    // From here on, only `Syscalls::ESSENTIAL`: init cannot answer the listener yet.
    let Ok((start, fds)) = wire::receive::<Start>(&plan.socket) else {
        return Ok(());
    };
    // In a block, as a successful `execve` would leave the list allocated.
    {
        let mut fds = fds.into_iter();
        let joined = start.cgroup.map(|has| Member::join(has, &mut fds));
        let joined = joined.transpose().step("enter the call's cgroup");
        shared.cgroup = joined.map_err(isolation)?;
        shared.devices = start.devices.into_iter().zip(fds).map(Held::new).collect();
    }

    shared.held = start.held;
    let call = shared.call.insert(start.call.into_owned());
    let arranged = arrange(call).map_err(|fault| Unstartable::Other(fault.to_string()));
    arranged.map_err(unstartable)?;
    shared.program = Some(Program::new(call).map_err(unstartable)?);
    rlimits::apply(&plan.limits, start.bystanders).map_err(isolation)?;
    SigSet::empty()
        .thread_set_mask()
        .step("unblock signals")
        .map_err(isolation)?;

    // To the compiler, nobody reads `shared` before this function returns. Init does.
    let program = black_box(shared).program.as_ref();
    program.map_or(Ok(()), |program| {
        Err(Failure::Exec(program.execute(plan.filter.exec_token)))
    })
}

/// Returns the seccomp listener. `no_new_privs` came from the keeper, and keeps `execve` from adding
/// a capability.
fn confine(plan: &Plan, ruleset: Option<RulesetCreated>) -> Result<Option<OwnedFd>, Fault> {
    let dropped = if plan.isolation.gaps.contains(&Gap::FileModes) {
        bare::hand_on_override()
    } else {
        // The effective and ambient sets go with the permitted one.
        caps::clear(None, caps::CapSet::Permitted).map_err(io::Error::other)
    };
    dropped.step("drop capabilities")?;
    ruleset.map(crate::landlock::enforce).transpose()?;
    plan.filter.load().step("load the seccomp filter")
}

fn arrange(call: &Call) -> Result<(), Fault> {
    for (path, content) in &call.files {
        write_new(path, content).step(format_args!("write {}", path.display()))?;
    }
    std::env::set_current_dir(&call.cwd).step(format_args!("enter {}", call.cwd.display()))
}

/// `fs::write`, but through `openat` whatever the libc.
fn write_new(path: &OsStr, content: &[u8]) -> io::Result<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
    File::from(openat(CWD, path, flags, 0o444.into())?).write_all(content)
}
