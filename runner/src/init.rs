//! Init: the first process of one call. It builds the sandbox before the call arrives, starts the
//! program, runs the watchdog, and reports the outcome. Processes that are left at the end are
//! killed: by the kernel in a PID namespace, and otherwise by init itself.

use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;
use std::{io, thread};

use nix::unistd;

use crate::call_sandbox::CallSandbox;
use crate::capture::Streams;
use crate::device::ReceivedDevice;
use crate::error::{Error, Step, internal};
use crate::level::Gap;
use crate::no_namespaces::kill::kill_descendants;
use crate::outcome::Ending;
use crate::slot_config::{Backend, SlotConfig};
use crate::sockets::{self, Sockets};
use crate::view::cover::Covers;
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
    /// Whether init sent the keeper the pipe of the program's stdin.
    pub left_stdin: bool,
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
        Backend::Namespaces { stage, .. } => namespaces::build_sandbox(config, stage)?,
        Backend::NoNamespaces(slot_folder) => no_namespaces::build_sandbox(config, slot_folder)?,
    };
    let listeners = internal(send_ready(config, &sandbox), "get ready for a call")?;

    if config.view.takes_inputs() {
        let received = view::inputs::receive(config, &mut sandbox);
        if !received
            .step("write the input files")
            .map_err(Error::view)?
        {
            return Ok(InitResult::default());
        }
    }
    // The grants are measured when the call arrives, which may be long after now.
    let mut covers = false;
    if config.view.writable_binds().next().is_some() {
        match wire::receive(&config.socket) {
            Ok((wanted, _)) => covers = wanted,
            Err(_) => return Ok(InitResult::default()),
        }
    }
    let baseline = internal(
        watchdog::Baseline::new(config, &sandbox),
        "measure the inputs",
    )?;
    if covers {
        assert!(
            sandbox.root.is_empty(),
            "only a mount namespace of its own can be covered"
        );
        sandbox.covers = internal(Covers::new(&config.view), "cover the writable folders")?;
    }
    let Some((program, ends)) = launch::launch(config, &mut sandbox, stack)? else {
        return Ok(InitResult::default());
    };
    // The pipes must reach end-of-file when the program's processes close them, so init replaces
    // its own copies.
    internal(set_stdio(sandbox.scratch.as_fd()), "close pipes")?;
    let sockets = Sockets::new(
        config,
        &sandbox,
        &program.devices,
        ends.egress_channel,
        listeners,
    );
    let mut sockets = internal(sockets, "open the egress ports")?;
    let mut streams = ends.streams;
    let mut watched = watchdog::run(
        config,
        &sandbox,
        &program,
        baseline,
        streams.as_mut(),
        &mut sockets,
    )
    .map_err(Error::Internal)?;
    if !watched.all_reaped {
        if let Some(cgroup) = &program.cgroup {
            internal(cgroup.kill(), "kill the cgroup")?;
        }
        if config.slot_folder().is_some() {
            internal(kill_descendants(), "end the processes")?;
            watched.all_reaped = true;
        }
    }
    let has_exited = matches!(watched.outcome.ending, Ending::Exited(_));
    internal(sockets.close(has_exited), "close the egress ports")?;
    let mut left_stdin = false;
    if !watched.all_reaped
        && let Backend::Namespaces { to_keeper, .. } = &config.backend
        && let Some(stdin) = streams.as_ref().and_then(Streams::unfinished_stdin)
    {
        left_stdin = wire::send(&to_keeper.0, &(), &[stdin]).is_ok();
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
        left_stdin,
        used_network: watched.used_network
            || config.egress_ports > 0
            || !config.filter.has_listener,
    })
}

/// Sends `Report::Ready`. Returns the listeners of the egress ports, if the call has a network
/// namespace for them.
fn send_ready(config: &SlotConfig, sandbox: &CallSandbox) -> io::Result<Vec<TcpListener>> {
    let mut listeners = Vec::new();
    if config.egress_ports > 0 && config.slot_folder().is_none() {
        listeners = sockets::listen_on_egress_ports(config.egress_ports)?;
    }
    let root = sandbox.root.clone();
    let mut isolation = config.isolation.clone();
    if config.slot_folder().is_none() && sandbox.procfs.is_some() {
        isolation.gaps.push(Gap::Proc);
    }
    let ready = Report::Ready { root, isolation };
    wire::send(&config.socket, &ready, &[])?;
    Ok(listeners)
}

fn set_stdio(all: BorrowedFd) -> io::Result<()> {
    unistd::dup2_stdin(all)?;
    unistd::dup2_stdout(all)?;
    Ok(unistd::dup2_stderr(all)?)
}
