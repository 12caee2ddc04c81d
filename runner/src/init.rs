//! Init: the first process of one call. It builds the sandbox before the call is known, starts the
//! program, watches it, and reports. Whatever is left when it exits is killed: by the kernel in a
//! PID namespace, and otherwise by init itself.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;
use std::{io, thread};

use landlock::RulesetCreated;
use nix::unistd;
use rustix::pipe::{PipeFlags, pipe_with};

use crate::bare::Reach;
use crate::device::Held;
use crate::doors::Porter;
use crate::error::{Error, Step};
use crate::keeper::{Ground, Plan, internal};
use crate::watch::procfs::Procfs;
use crate::wire::{self, Report};
use crate::{Ending, Gap, Stream, bare, launch, namespaces, sys, view, watch};

/// Taking a sandbox down and building the next interrupts every core. In this time a server has sent its answer.
const LINGER: Duration = Duration::from_millis(1);

/// One call's sandbox.
pub struct Cell {
    /// The path that the view's private folders lie under. Empty if they are at their own.
    pub root: String,
    /// That folder.
    pub scratch: OwnedFd,
    /// A pidfd of the helper whose death ends the call.
    pub lifeline: OwnedFd,
    pub ruleset: Option<RulesetCreated>,
    /// Without namespaces, the host paths that the program may use.
    pub reach: Option<Reach>,
    /// The host's `/proc`, if the call has none of its own.
    pub procfs: Option<Procfs>,
}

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
    // A signal to "my process group" would otherwise reach the keepers, which have the same uid.
    unistd::setsid()
        .step("start a session")
        .map_err(Error::isolation)?;
    let mut cell = match &plan.ground {
        Ground::Namespaces { stage, keeper } => namespaces::build(plan, stage, keeper)?,
        Ground::Bare(site) => bare::build(plan, site)?,
    };
    let mut porter = internal(offer(plan, &cell), "set up pipes")?;

    if plan.view.takes_inputs() {
        let received = view::inputs::receive(&plan.socket, &plan.view, &cell.root);
        if !received
            .step("write the input files")
            .map_err(Error::view)?
        {
            return Ok(Parting::default());
        }
    }
    let Some(program) = launch::launch(plan, &mut cell, stack)? else {
        return Ok(Parting::default());
    };
    // The pipes must end when the program's processes close them, so init keeps no copy.
    internal(set_stdio([cell.lifeline.as_fd(); 3]), "close pipes")?;
    let mut watched =
        watch::watch(plan, &cell, &program, porter.as_mut()).map_err(Error::Internal)?;
    porter.inspect(Porter::admit);
    if !watched.all_reaped {
        if let Some(cgroup) = &program.cgroup {
            internal(cgroup.kill(), "kill the cgroup")?;
        }
        if plan.site().is_some() {
            internal(bare::sweep(), "end the processes")?;
            watched.all_reaped = true;
        }
    }
    program.devices.iter().for_each(Held::release);

    // A `Go` that is on its way must not reach the next init.
    let go_on = watched.outcome.ending != Ending::Cancelled && !watched.held;
    let mut report = Some(Report::Ended(watched.outcome));
    // Taking the namespaces down is slow, and with no process left nobody need wait for that.
    if let Some(report) = report.take_if(|_| watched.all_reaped) {
        internal(wire::send(&plan.socket, &report, &[]), "report")?;
        if plan.lingers {
            drop(program);
            thread::sleep(LINGER);
        }
    }
    Ok(Parting {
        report,
        go_on,
        used_network: watched.used_network || plan.doors > 0 || !plan.filter.has_listener,
    })
}

/// Puts the program's stdio in place, and hands the other ends to the supervisor. Pipes made here
/// belong to the program's uid, so that it can reopen them as `/dev/stdout`.
fn offer(plan: &Plan, cell: &Cell) -> io::Result<Option<Porter>> {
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
    let (mut porter, doors) = (plan.doors > 0)
        .then(|| Porter::new(plan.doors))
        .transpose()?
        .unzip();
    porter
        .as_mut()
        .filter(|_| plan.site().is_none())
        .map(Porter::listen)
        .transpose()?;
    theirs.extend(doors);
    let fds = [cell.lifeline.as_fd(), cell.scratch.as_fd()]
        .into_iter()
        .chain(theirs.iter().map(AsFd::as_fd));
    let (root, mut isolation) = (cell.root.clone(), plan.isolation.clone());
    if plan.site().is_none() && cell.procfs.is_some() {
        isolation.gaps.push(Gap::Proc);
    }
    let ready = Report::Ready { root, isolation };
    wire::send(&plan.socket, &ready, &fds.collect::<Vec<_>>())?;
    Ok(porter)
}

fn set_stdio([stdin, stdout, stderr]: [BorrowedFd; 3]) -> io::Result<()> {
    unistd::dup2_stdin(stdin)?;
    unistd::dup2_stdout(stdout)?;
    Ok(unistd::dup2_stderr(stderr)?)
}
