//! Init: the first process of one call. It builds the sandbox before the call arrives, starts the
//! program, runs the watchdog, and reports the outcome. Processes that are left at the end are
//! killed: by the kernel in a PID namespace, and otherwise by init itself.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;
use std::{io, thread};

use nix::unistd;
use rustix::pipe::{PipeFlags, pipe_with};

use crate::call_sandbox::CallSandbox;
use crate::device::ReceivedDevice;
use crate::egress::PortForwarder;
use crate::error::{Error, Step, internal};
use crate::level::Gap;
use crate::no_namespaces::kill::kill_descendants;
use crate::outcome::Ending;
use crate::slot_config::{Backend, SlotConfig};
use crate::spec::Stream;
use crate::wire::{self, Report};
use crate::{launch, namespaces, no_namespaces, sys, view, watchdog};

/// Tearing a sandbox down and building the next one interrupts every core. This pause lets a server
/// send its response first.
const PAUSE_AFTER_CALL: Duration = Duration::from_millis(1);

/// What init returns to the keeper.
#[derive(Default)]
pub struct InitResult {
    /// A report to send once the call's processes are all gone.
    pub report: Option<Report>,
    /// Whether the supervisor may want another call.
    pub keep_slot: bool,
    pub used_network: bool,
}

pub fn run(config: &SlotConfig, stack: &mut sys::Stack) -> InitResult {
    serve(config, stack).unwrap_or_else(|error| InitResult {
        report: Some(Report::Failed(error)),
        ..InitResult::default()
    })
}

fn serve(config: &SlotConfig, stack: &mut sys::Stack) -> Result<InitResult, Error> {
    // A signal to "my process group" would otherwise reach the keepers, which have the same uid.
    unistd::setsid()
        .step("start a session")
        .map_err(Error::isolation)?;
    let mut sandbox = match &config.backend {
        Backend::Namespaces { stage, keeper } => namespaces::build_sandbox(config, stage, keeper)?,
        Backend::NoNamespaces(slot_folder) => no_namespaces::build_sandbox(config, slot_folder)?,
    };
    let mut forwarder = internal(send_ready(config, &sandbox), "set up pipes")?;

    if config.view.takes_inputs() {
        let received = view::inputs::receive(&config.socket, &config.view, &sandbox.root);
        if !received
            .step("write the input files")
            .map_err(Error::view)?
        {
            return Ok(InitResult::default());
        }
    }
    let Some(program) = launch::launch(config, &mut sandbox, stack)? else {
        return Ok(InitResult::default());
    };
    // The pipes must reach end-of-file when the program's processes close them, so init replaces
    // its own copies.
    internal(set_stdio([sandbox.helper_pidfd.as_fd(); 3]), "close pipes")?;
    let mut watched =
        watchdog::run(config, &sandbox, &program, forwarder.as_mut()).map_err(Error::Internal)?;
    // This also drops the forwarder, which closes the egress ports.
    if let Some(forwarder) = forwarder {
        forwarder.forward_pending();
    }
    if !watched.all_reaped {
        if let Some(cgroup) = &program.cgroup {
            internal(cgroup.kill(), "kill the cgroup")?;
        }
        if config.slot_folder().is_some() {
            internal(kill_descendants(), "end the processes")?;
            watched.all_reaped = true;
        }
    }
    program.devices.iter().for_each(ReceivedDevice::release);

    // If a prestarted program ended early, its `Activate` may be on the way, and must not reach the
    // next init.
    let keep_slot = watched.outcome.ending != Ending::Cancelled && !watched.prestarted;
    let mut report = Some(Report::Ended(watched.outcome));
    // Tearing the namespaces down is slow. With no process left, the report need not wait for that.
    if watched.all_reaped
        && let Some(report) = report.take()
    {
        internal(wire::send(&config.socket, &report, &[]), "report")?;
        if config.pauses_after_call {
            drop(program);
            thread::sleep(PAUSE_AFTER_CALL);
        }
    }
    Ok(InitResult {
        report,
        keep_slot,
        used_network: watched.used_network
            || config.egress_ports > 0
            || !config.filter.has_listener,
    })
}

/// Sets up the program's stdio and egress ports, and sends `Report::Ready` with the supervisor's
/// ends of them. Pipes created here belong to the program's uid, so that it can reopen them as
/// `/dev/stdout`.
fn send_ready(config: &SlotConfig, sandbox: &CallSandbox) -> io::Result<Option<PortForwarder>> {
    let mut ours = Vec::<OwnedFd>::new();
    let mut theirs = Vec::new();
    let mut terminals = config.terminals.iter();
    for (number, stream) in config.stdio.iter().enumerate() {
        let shared = match stream {
            Stream::Terminal => terminals.next(),
            Stream::Stdout => ours.get(1),
            Stream::Pipe => {
                let (read, write) = pipe_with(PipeFlags::CLOEXEC)?;
                let (inner, outer) = if number == 0 {
                    (read, write)
                } else {
                    (write, read)
                };
                ours.push(inner);
                theirs.push(outer);
                continue;
            }
        };
        ours.push(shared.ok_or(io::ErrorKind::InvalidInput)?.try_clone()?);
    }
    set_stdio([0, 1, 2].map(|number| ours[number].as_fd()))?;
    let mut forwarder = None;
    if config.egress_ports > 0 {
        let (mut port_forwarder, egress_channel) = PortForwarder::new(config.egress_ports)?;
        if config.slot_folder().is_none() {
            port_forwarder.listen()?;
        }
        theirs.push(egress_channel);
        forwarder = Some(port_forwarder);
    }
    let fds = [sandbox.helper_pidfd.as_fd(), sandbox.scratch.as_fd()]
        .into_iter()
        .chain(theirs.iter().map(AsFd::as_fd));
    let root = sandbox.root.clone();
    let mut isolation = config.isolation.clone();
    if config.slot_folder().is_none() && sandbox.procfs.is_some() {
        isolation.gaps.push(Gap::Proc);
    }
    let ready = Report::Ready { root, isolation };
    wire::send(&config.socket, &ready, &fds.collect::<Vec<_>>())?;
    Ok(forwarder)
}

fn set_stdio([stdin, stdout, stderr]: [BorrowedFd; 3]) -> io::Result<()> {
    unistd::dup2_stdin(stdin)?;
    unistd::dup2_stdout(stdout)?;
    Ok(unistd::dup2_stderr(stderr)?)
}
