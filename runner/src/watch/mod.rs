//! Init's main loop: it reaps, answers the seccomp listener, and measures the process tree against
//! its limits. Whatever ends the call is recorded here, as it happens.

pub(crate) mod caller;
mod cpu;
mod descendants;
mod listener;
mod memory;
mod meter;
pub(crate) mod procfs;

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::Instant;

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::io::Errno;
use rustix::process::{WaitOptions, WaitStatus, wait};

use crate::doors::Porter;
use crate::error::{Fault, Step};
use crate::init::Cell;
use crate::keeper::Plan;
use crate::launch::Launched;
use crate::wire::{self, Go, Report};
use crate::{Ending, Outcome, Resource, scratch};
use listener::Listener;
pub use memory::large_mapping;
use meter::Meter;

/// A steady stream of dying orphans must not keep init from its clock.
const REAPS_PER_TURN: usize = 256;

pub struct Watched {
    pub outcome: Outcome,
    /// Whether init is the only process left.
    pub all_reaped: bool,
    pub used_network: bool,
    /// Whether it ended before its call came.
    pub held: bool,
}

/// Returns when the program has ended, or must be ended.
pub fn watch(
    plan: &Plan,
    cell: &Cell,
    program: &Launched,
    mut porter: Option<&mut Porter>,
) -> Result<Watched, Fault> {
    let started = Instant::now();
    let from_now = || {
        program
            .call
            .timeout
            .and_then(|timeout| Instant::now().checked_add(timeout))
    };
    let (mut held, mut deadline) = (program.held, from_now().filter(|_| !program.held));
    let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
    let deaths =
        SignalFd::with_flags(&SigSet::from(Signal::SIGCHLD), flags).step("watch children")?;
    let mut listener = Listener::new(&plan.filter, cell, program);
    let mut meter = Meter::new(plan, cell, program.cgroup.as_ref(), started);
    let mut children = Children {
        program: program.pid.as_raw(),
        status: None,
        all_reaped: false,
    };

    let ending = loop {
        let until = deadline.map_or(meter.due(), |deadline| deadline.min(meter.due()));
        let sources = [
            deaths.as_fd(),
            listener.fd().unwrap_or(deaths.as_fd()),
            plan.socket.as_fd(),
        ];
        let doors = porter.iter().flat_map(|porter| porter.listeners());
        let [died, asked, stop] = wait_for(sources, doors, until).step("wait")?;
        porter.as_deref().into_iter().for_each(Porter::admit);
        if asked
            && let Some(name) = listener
                .answer(&mut meter.memory, porter.as_deref_mut())
                .step("answer a system call")?
        {
            break Ending::Forbidden(Some(name));
        }
        if died {
            deaths.read_signal().step("watch children")?;
        }
        children.reap().step("reap")?;
        if let Some(status) = children.status {
            break match status.terminating_signal() {
                Some(libc::SIGXFSZ) if !listener.sent_file_size_signal => {
                    Ending::Exceeded(Resource::Disk)
                }
                Some(libc::SIGSYS) if !plan.filter.has_listener => Ending::Forbidden(None),
                Some(signal) => Ending::Signaled(signal),
                None => Ending::Exited(status.exit_status().unwrap_or(-1)),
            };
        }
        let now = Instant::now();
        if stop && held && go(plan, cell).is_ok() {
            (held, deadline) = (false, from_now());
        } else if stop {
            break Ending::Cancelled;
        }
        if deadline.is_some_and(|deadline| now >= deadline) {
            break Ending::TimedOut;
        }
        if now >= meter.due()
            && let Some(resource) = meter.sample().step("measure the processes")?
        {
            break Ending::Exceeded(resource);
        }
    };

    let exceeded = meter
        .finish(children.all_reaped)
        .step("measure the processes")?;
    let ending = match (ending, exceeded) {
        (Ending::Exited(_) | Ending::Signaled(_), Some(resource)) => Ending::Exceeded(resource),
        (ending, _) => ending,
    };
    let outcome = Outcome {
        ending,
        usage: meter.usage(),
        denied: listener.denied,
        refused_allocation: meter.memory.refused,
    };
    Ok(Watched {
        outcome,
        all_reaped: children.all_reaped,
        used_network: listener.used_network,
        held,
    })
}

/// Takes the call of a program that was held. That has had its scratch space to itself, so a path there
/// may lead anywhere or be taken, which is its own loss.
fn go(plan: &Plan, cell: &Cell) -> io::Result<()> {
    let (Go(files), _) = wire::receive(&plan.socket)?;
    for (path, content) in files {
        let path = Path::new(&path)
            .strip_prefix(&cell.root)
            .map_err(io::Error::other)?;
        let _ = scratch::create(&cell.scratch, path).and_then(|mut file| file.write_all(&content));
    }
    wire::send(&plan.socket, &Report::Going, &[])
}

/// Which of `sources` have something to read, at `until` or when any of them or of `more` has.
fn wait_for<'a, const N: usize>(
    sources: [BorrowedFd<'a>; N],
    more: impl Iterator<Item = BorrowedFd<'a>>,
    until: Instant,
) -> io::Result<[bool; N]> {
    let mut sources: Vec<_> = sources
        .into_iter()
        .chain(more)
        .map(|source| PollFd::new(source, PollFlags::POLLIN))
        .collect();
    let timeout = until.saturating_duration_since(Instant::now());
    match ppoll(&mut sources, Some(timeout.into()), None) {
        Ok(_) | Err(nix::Error::EINTR) => {}
        Err(error) => return Err(error.into()),
    }
    Ok(std::array::from_fn(|index| {
        sources[index]
            .revents()
            .is_some_and(|events| events.contains(PollFlags::POLLIN))
    }))
}

struct Children {
    program: i32,
    /// How the program ended, once it has.
    status: Option<WaitStatus>,
    all_reaped: bool,
}

impl Children {
    fn reap(&mut self) -> io::Result<()> {
        // `__WALL` includes a child that asked not to signal its parent.
        let options = WaitOptions::NOHANG | WaitOptions::from_bits_retain(libc::__WALL as u32);
        for _ in 0..REAPS_PER_TURN {
            match wait(options) {
                Ok(Some((pid, status))) if pid.as_raw_pid() == self.program => {
                    self.status.get_or_insert(status);
                }
                Ok(Some(_)) => {}
                Ok(None) => break,
                Err(Errno::CHILD) => {
                    self.all_reaped = true;
                    break;
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}
