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

    let mut sources = [
        Some(deaths.as_fd()),
        listener.fd(),
        Some(plan.socket.as_fd()),
    ];

    let ending = loop {
        let until = deadline.map_or(meter.due(), |deadline| deadline.min(meter.due()));
        let doors = porter.iter().flat_map(|porter| porter.listeners());
        let [died, asked, stop] = wait_for(&mut sources, doors, until).step("wait")?;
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

    if !children.all_reaped {
        // The supervisor may have gone, and the processes must be ended all the same.
        let _ = wire::send(&plan.socket, &Report::Closing, &[]);
    }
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
///
/// One that has hung up with nothing to read is taken out. The listener does so as the last process
/// begins to exit, and init would spin from then until it could reap that.
fn wait_for<'a, 'b, const N: usize>(
    sources: &mut [Option<BorrowedFd<'a>>; N],
    more: impl Iterator<Item = BorrowedFd<'b>>,
    until: Instant,
) -> io::Result<[bool; N]> {
    let reading = |source| PollFd::new(source, PollFlags::POLLIN);
    let mut polled: Vec<_> = sources.iter().copied().flatten().map(reading).collect();
    for source in more {
        polled.push(reading(source));
    }
    let timeout = until.saturating_duration_since(Instant::now());
    match ppoll(&mut polled, Some(timeout.into()), None) {
        Ok(_) | Err(nix::Error::EINTR) => {}
        Err(error) => return Err(error.into()),
    }
    let mut heard = polled.iter().map(PollFd::revents);
    Ok(sources.each_mut().map(|source| {
        let events = source.and_then(|_| heard.next()?);
        source.take_if(|_| events == Some(PollFlags::POLLHUP));
        events.is_some_and(|events| events.contains(PollFlags::POLLIN))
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

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn a_source_that_hung_up_is_waited_on_no_more_unless_its_end_can_be_read() {
        let (hung_up, _) = io::pipe().unwrap();
        let (quiet, _writer) = io::pipe().unwrap();
        let (closed, _) = UnixStream::pair().unwrap();
        let mut sources = [hung_up.as_fd(), quiet.as_fd(), closed.as_fd()].map(Some);
        for _ in 0..2 {
            let ready = wait_for(&mut sources, std::iter::empty(), Instant::now()).unwrap();
            assert_eq!(ready, [false, false, true]);
            assert_eq!(sources.map(|source| source.is_some()), [false, true, true]);
        }
    }
}
