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

use landlock::RulesetCreated;
use nix::sched::CloneFlags;
use nix::sys::signal::SigSet;
use nix::unistd::Pid;
use rustix::fs::{CWD, OFlags, openat};

use crate::error::{Error, Fault, Step};
use crate::keeper::Plan;
use crate::program::{Program, Unstartable};
use crate::{Call, rlimits, sys, wire};

/// A program that is running.
pub struct Launched {
    pub pid: Pid,
    pub listener: OwnedFd,
    pub call: Call,
}

/// What the new process leaves for init. It also owns all that the process allocates, because a
/// successful `execve` runs no destructors.
#[derive(Default)]
struct Shared {
    listener: Option<OwnedFd>,
    call: Option<Call>,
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
    mut ruleset: Option<RulesetCreated>,
    stack: &mut sys::Stack,
) -> Result<Option<Launched>, Error> {
    let mut shared = Shared::default();
    let pid = sys::vfork(stack, CloneFlags::CLONE_FILES, || {
        shared.failure = become_program(plan, ruleset.take(), &mut shared).err();
    });
    let pid = pid.step("fork the program").map_err(Error::Internal)?;
    let Shared {
        listener,
        call,
        program,
        failure,
    } = shared;
    match (failure, listener, call, program) {
        (Some(Failure::SetUp(error)), ..) => Err(error),
        (Some(Failure::Exec(error)), _, Some(call), Some(program)) => {
            Err(Error::Program(program.explain(&error, call.cwd.as_ref())))
        }
        (None, Some(listener), Some(call), Some(_)) => Ok(Some(Launched {
            pid,
            listener,
            call,
        })),
        _ => Ok(None),
    }
}

fn become_program(
    plan: &Plan,
    ruleset: Option<RulesetCreated>,
    shared: &mut Shared,
) -> Result<(), Failure> {
    let isolation = |fault| Failure::SetUp(Error::isolation(fault));
    let unstartable = |error| Failure::SetUp(Error::Program(error));

    shared.listener = Some(confine(plan, ruleset).map_err(isolation)?);
    // From here on, only `Syscalls::ESSENTIAL`: init cannot answer the listener yet.
    let Ok((call, _)) = wire::receive::<Call>(&plan.socket) else {
        return Ok(());
    };
    let call = shared.call.insert(call);
    let arranged = arrange(call).map_err(|fault| Unstartable::Other(fault.to_string()));
    arranged.map_err(unstartable)?;
    shared.program = Some(Program::new(call).map_err(unstartable)?);
    rlimits::apply(&plan.limits).map_err(isolation)?;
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

/// Returns the seccomp listener. `no_new_privs` and the empty bounding set came from the keeper.
fn confine(plan: &Plan, ruleset: Option<RulesetCreated>) -> Result<OwnedFd, Fault> {
    // The effective set goes with the permitted one. A new user namespace emptied the others.
    let dropped = caps::clear(None, caps::CapSet::Permitted);
    dropped
        .map_err(io::Error::other)
        .step("drop capabilities")?;
    ruleset.map(crate::landlock::enforce).transpose()?;
    sys::load_filter(&plan.filter.program).step("load the seccomp filter")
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
