//! The last steps of set-up, taken by the process that becomes the program.
//!
//! That process confines itself first and then waits for the call, so that a caller does not wait
//! for the slow steps. Until `execve` it shares init's memory and descriptor table, and init is
//! suspended. That is how init gets the seccomp listener, the call, and the reason for a failure,
//! without a message that the filter could block.

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::hint::black_box;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use landlock::RulesetCreated;
use nix::sched::CloneFlags;
use nix::sys::signal::SigSet;
use nix::unistd::Pid;

use crate::call_sandbox::CallSandbox;
use crate::capture::Streams;
use crate::cgroup::CgroupHandles;
use crate::descriptors::next_fd;
use crate::device::ReceivedDevice;
use crate::error::{Error, Fault, StartError, Step};
use crate::level::Gap;
use crate::program::Program;
use crate::slot_config::SlotConfig;
use crate::spec::{Call, Prestart};
use crate::wire::{self, Start};
use crate::{no_namespaces, pipes, rlimits, sys};

/// A program that is running.
pub struct Launched {
    pub pid: Pid,
    pub listener: Option<OwnedFd>,
    pub call: Call,
    pub prestart: Option<Prestart>,
    pub cgroup: Option<CgroupHandles>,
    pub devices: Vec<ReceivedDevice>,
    /// Keeps alive the Landlock rules for the program's own files in `/proc`.
    _own_files: Vec<OwnedFd>,
}

/// Init's ends of what leads to the program.
#[derive(Default)]
pub struct Ends {
    pub egress_channel: Option<OwnedFd>,
    pub streams: Option<Streams>,
}

/// What the new process leaves for init in their shared memory. This also owns everything that the
/// process allocates, because a successful `execve` runs no destructors.
#[derive(Default)]
struct Shared {
    own_files: Vec<OwnedFd>,
    listener: Option<OwnedFd>,
    call: Option<Call>,
    prestart: Option<Prestart>,
    cgroup: Option<CgroupHandles>,
    devices: Vec<ReceivedDevice>,
    ends: Ends,
    program: Option<Program>,
    failure: Option<Failure>,
}

enum Failure {
    SetUp(Error),
    Exec(io::Error),
}

/// Returns once the program runs, or with `None` if the supervisor closed the slot instead.
pub fn launch(
    config: &SlotConfig,
    sandbox: &mut CallSandbox,
    stack: &mut sys::Stack,
) -> Result<Option<(Launched, Ends)>, Error> {
    let mut shared = Shared::default();
    let pid = sys::vfork(stack, CloneFlags::CLONE_FILES, || {
        shared.failure = become_program(config, sandbox.ruleset.take(), &mut shared).err();
    });
    let pid = pid.step("fork the program").map_err(Error::Internal)?;
    match (shared.failure, shared.call, shared.program) {
        (Some(Failure::SetUp(error)), ..) => Err(error),
        (Some(Failure::Exec(error)), Some(call), Some(program)) => {
            let is_visible = |path: &Path| {
                sandbox
                    .allowed_paths
                    .as_ref()
                    .is_none_or(|allowed_paths| allowed_paths.can_read(path))
            };
            let cause = program.explain(&error, call.cwd.as_ref(), is_visible);
            Err(Error::Program(cause))
        }
        (None, Some(call), Some(_)) => {
            let launched = Launched {
                pid,
                call,
                prestart: shared.prestart,
                listener: shared.listener,
                cgroup: shared.cgroup,
                devices: shared.devices,
                _own_files: shared.own_files,
            };
            Ok(Some((launched, shared.ends)))
        }
        _ => Ok(None),
    }
}

fn become_program(
    config: &SlotConfig,
    mut ruleset: Option<RulesetCreated>,
    shared: &mut Shared,
) -> Result<(), Failure> {
    let isolation = |fault| Failure::SetUp(Error::isolation(fault));
    let unstartable = |error| Failure::SetUp(Error::Program(error));

    // Init must be able to run on every core that the program can, in order to watch it.
    config.affinity.restore(Pid::parent());
    config.affinity.restore(Pid::this());
    if config.slot_folder().is_some() {
        let mut own_rules = ruleset.as_mut();
        if config.filter.has_listener {
            own_rules = None;
        }
        shared.own_files = no_namespaces::prepare_program(own_rules).map_err(isolation)?;
    }
    shared.listener = confine(config, ruleset).map_err(isolation)?;
    // From here on, make only the system calls in `Syscalls::ESSENTIAL`: init is suspended, and
    // cannot answer the listener.
    let Ok((start, fds)) = wire::receive::<Start>(&config.socket) else {
        return Ok(());
    };
    // The block frees the list of descriptors, which a successful `execve` would leak in init's
    // memory.
    {
        let mut fds = fds.into_iter();
        let connected = connect(config, &start, &mut fds).step("set up pipes");
        shared.ends = connected.map_err(|fault| Failure::SetUp(Error::Internal(fault)))?;
        let joined = start
            .cgroup
            .map(|controllers| CgroupHandles::join(controllers, &mut fds));
        let joined = joined.transpose().step("enter the call's cgroup");
        shared.cgroup = joined.map_err(isolation)?;
        shared.devices = start
            .devices
            .into_iter()
            .zip(fds)
            .map(ReceivedDevice::new)
            .collect();
    }

    shared.prestart = start.prestart;
    let call = shared.call.insert(start.call.into_owned());
    let prepared = write_files_and_chdir(call, config.filter.exec_token)
        .map_err(|fault| StartError::Other(fault.to_string()));
    prepared.map_err(unstartable)?;
    shared.program = Some(Program::new(call).map_err(unstartable)?);
    rlimits::apply(&config.limits, start.other_tasks).map_err(isolation)?;
    SigSet::empty()
        .thread_set_mask()
        .step("unblock signals")
        .map_err(isolation)?;

    // The compiler cannot see that init reads `shared` after a successful `execve`. `black_box`
    // makes it complete the writes first.
    let program = black_box(shared).program.as_ref();
    program.map_or(Ok(()), |program| {
        Err(Failure::Exec(program.execute(config.filter.exec_token)))
    })
}

/// Sets up the program's stdio with the pipes that come first in `fds`, and takes init's ends.
fn connect(
    config: &SlotConfig,
    start: &Start,
    fds: &mut impl Iterator<Item = OwnedFd>,
) -> io::Result<Ends> {
    pipes::install(config.stdio, &config.terminals, fds)?;
    let egress_channel = (config.egress_ports > 0).then(|| next_fd(fds));
    let capture = start.call.capture.as_ref().zip(start.delivery);
    let streams = capture.map(|(capture, delivery)| Streams::new(capture, delivery, fds));
    Ok(Ends {
        egress_channel: egress_channel.transpose()?,
        streams: streams.transpose()?,
    })
}

/// Drops capabilities, enforces Landlock and loads the filter. Returns the seccomp listener.
/// `no_new_privs`, inherited from the keeper, keeps `execve` from adding a capability.
fn confine(config: &SlotConfig, ruleset: Option<RulesetCreated>) -> Result<Option<OwnedFd>, Fault> {
    let dropped = if config.isolation.gaps.contains(&Gap::FileModes) {
        no_namespaces::user::keep_only_dac_override()
    } else {
        // Clearing the permitted set also clears the effective and ambient sets.
        caps::clear(None, caps::CapSet::Permitted).map_err(io::Error::other)
    };
    dropped.step("drop capabilities")?;
    if let Some(ruleset) = ruleset {
        crate::landlock::enforce(ruleset)?;
    }
    config.filter.load().step("load the seccomp filter")
}

fn write_files_and_chdir(call: &Call, token: u64) -> Result<(), Fault> {
    for (path, content) in &call.files {
        write_new(path, content, token).step(format_args!("write {}", path.display()))?;
    }
    std::env::set_current_dir(&call.cwd).step(format_args!("enter {}", call.cwd.display()))
}

/// Like `fs::write` for a new file, in a way that the filter always allows.
fn write_new(path: &OsStr, content: &[u8], token: u64) -> io::Result<()> {
    let path = CString::new(path.as_bytes())?;
    File::from(sys::create_file(&path, token)?).write_all(content)
}
