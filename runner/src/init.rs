//! Init: PID 1 of one call. It builds the sandbox before the call is known, starts the program,
//! watches it, and reports. When it exits, the kernel kills whatever is left in its namespace.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd;
use rustix::pipe::{PipeFlags, pipe_with};

use crate::error::{Error, Step};
use crate::keeper::Plan;
use crate::wire::{self, Report};
use crate::{Ending, Stream, landlock, launch, sys, view, watch};

/// What init leaves for the keeper.
#[derive(Default)]
pub struct Parting {
    /// A report to send once the call's processes are all gone.
    pub report: Option<Report>,
    /// Whether the supervisor may want another call.
    pub go_on: bool,
    pub used_network: bool,
}

pub fn run(plan: &Plan, stack: &mut sys::Stack) -> Parting {
    serve(plan, stack).unwrap_or_else(|error| Parting {
        report: Some(Report::Failed(error)),
        ..Parting::default()
    })
}

fn serve(plan: &Plan, stack: &mut sys::Stack) -> Result<Parting, Error> {
    let tied = prctl::set_pdeathsig(Signal::SIGKILL).step("tie init to its keeper");
    tied.map_err(Error::isolation)?;
    // A signal to "my process group" would otherwise reach the keepers, which have the same uid.
    unistd::setsid()
        .step("start a session")
        .map_err(Error::isolation)?;
    let root = view::root::enter(&plan.stage, plan.limits.disk).map_err(Error::isolation)?;
    let ruleset = plan
        .landlock
        .then(|| landlock::ruleset(&plan.view, &plan.terminals));
    let ruleset = ruleset.transpose().map_err(Error::isolation)?;
    offer(plan, root.as_fd())
        .step("set up pipes")
        .map_err(Error::Internal)?;

    if let Some(folder) = plan.view.inputs() {
        let received = view::inputs::receive(&plan.socket, folder).step("write the input files");
        if !received.map_err(Error::view)? {
            return Ok(Parting::default());
        }
    }
    let Some(program) = launch::launch(plan, ruleset, stack)? else {
        return Ok(Parting::default());
    };
    // The pipes must end when the program's processes close them, so init keeps no copy.
    set_stdio([root.as_fd(); 3])
        .step("close pipes")
        .map_err(Error::Internal)?;
    let watched = watch::watch(plan, root.as_fd(), &program).map_err(Error::Internal)?;

    let go_on = watched.outcome.ending != Ending::Cancelled;
    let mut report = Some(Report::Ended(watched.outcome));
    // Taking the namespaces down is slow, and with no process left nobody need wait for that.
    if let Some(report) = report.take_if(|_| watched.all_reaped) {
        wire::send(&plan.socket, &report, &[])
            .step("report")
            .map_err(Error::Internal)?;
    }
    Ok(Parting {
        report,
        go_on,
        used_network: watched.used_network,
    })
}

/// Puts the program's stdio in place, and hands the other ends to the supervisor. Pipes made here
/// belong to the program's uid, so that it can reopen them as `/dev/stdout`.
fn offer(plan: &Plan, root: BorrowedFd) -> io::Result<()> {
    let (mut ours, mut theirs) = (Vec::<OwnedFd>::new(), Vec::new());
    let mut terminals = plan.terminals.iter();
    for (number, stream) in plan.stdio.iter().enumerate() {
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
    let fds = [plan.keeper.as_fd(), root]
        .into_iter()
        .chain(theirs.iter().map(AsFd::as_fd));
    wire::send(&plan.socket, &Report::Ready, &fds.collect::<Vec<_>>())
}

fn set_stdio([stdin, stdout, stderr]: [BorrowedFd; 3]) -> io::Result<()> {
    unistd::dup2_stdin(stdin)?;
    unistd::dup2_stdout(stdout)?;
    Ok(unistd::dup2_stderr(stderr)?)
}
