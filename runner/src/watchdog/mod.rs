//! The watchdog, which is init's main loop: it reaps children, answers the seccomp listener, serves
//! the pipes, and measures the process tree against its limits. Whatever ends the call is recorded
//! here, as it happens.

mod activation;
mod cpu;
mod disk;
mod listener;
mod memory;
mod paths;
mod process;
mod rest;
mod sampler;
mod shells;
mod starvation;

use std::cell::OnceCell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::io::Errno;
use rustix::process::{WaitOptions, WaitStatus, wait};

use crate::call_sandbox::CallSandbox;
use crate::capture::Streams;
use crate::error::{Fault, Step};
use crate::launch::Launched;
use crate::outcome::{Ending, Outcome, Resource};
use crate::procfs::LazyProcfs;
use crate::slot_config::{Backend, SlotConfig};
use crate::sockets::Sockets;
use crate::spec::Prestart;
use crate::wire::{self, Report};
use activation::activate;
pub use disk::Baseline;
use listener::Listener;
use sampler::Sampler;

/// Bounded, so that a steady stream of exiting orphans cannot keep init from checking its
/// deadlines.
const REAPS_PER_ITERATION: usize = 256;

pub struct WatchdogResult {
    pub outcome: Outcome,
    /// Whether init is the only process left.
    pub all_reaped: bool,
    pub used_network: bool,
    /// Whether the program was prestarted, and ended before its call arrived.
    pub prestarted: bool,
}

/// Watches the program, and returns when it has ended or must be killed.
pub fn run(
    config: &SlotConfig,
    sandbox: &CallSandbox,
    program: &Launched,
    baseline: Baseline,
    mut streams: Option<&mut Streams>,
    sockets: &mut Sockets,
) -> Result<WatchdogResult, Fault> {
    let started = Instant::now();
    let from_now = || {
        program
            .call
            .timeout
            .and_then(|timeout| Instant::now().checked_add(timeout))
    };
    let mut prestarted = program.prestart.is_some();
    let mut deadline = from_now();
    if prestarted {
        // The timeout starts when the call arrives.
        deadline = None;
    }
    let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
    let child_exits =
        SignalFd::with_flags(&SigSet::from(Signal::SIGCHLD), flags).step("watch children")?;
    let procfs = match (&sandbox.procfs, &config.backend) {
        (Some(procfs), _) => LazyProcfs::Host(procfs),
        (None, Backend::Namespaces { stage, .. }) => {
            LazyProcfs::Own(stage.proc_attributes, OnceCell::new())
        }
        (None, Backend::NoNamespaces(_)) => return Err(Fault::new("open /proc", Errno::NOENT)),
    };
    let mut listener = Listener::new(config, sandbox, program, &procfs);
    let cgroup = program.cgroup.as_ref();
    let mut sampler = Sampler::new(config, sandbox, &procfs, cgroup, baseline, started);
    if deadline.is_some() {
        sampler.start_timeout();
    }
    let mut children = Children {
        program: program.pid.as_raw(),
        status: None,
        all_reaped: false,
    };

    let mut sources = [
        Some(child_exits.as_fd()),
        listener.fd(),
        Some(config.socket.as_fd()),
    ];

    let ending = loop {
        let others = [deadline, listener.due()].into_iter().flatten();
        let until = others.fold(sampler.due(), Instant::min);
        let pipes = streams.iter().flat_map(|streams| streams.awaited());
        let more = sockets.fd().map(reading).into_iter().chain(pipes);
        let [child_exited, syscall_waiting, supervisor_readable] =
            wait_for(&mut sources, more, until).step("wait")?;
        // This comes first, so that what the program has sent is not overtaken by its next call.
        listener.serve_sockets(sockets).step("serve sockets")?;
        if syscall_waiting
            && let Some(ending) = listener
                .answer(&mut sampler, sockets)
                .step("answer a system call")?
        {
            break ending;
        }
        if child_exited {
            child_exits.read_signal().step("watch children")?;
        }
        children.reap().step("reap")?;
        // After the reaping, so that all that an ended program wrote is collected.
        if let Some(streams) = &mut streams {
            streams.pump().step("serve the program's pipes")?;
            if streams.is_over_limit() {
                break Ending::Exceeded(Resource::Output);
            }
        }
        if let Some(status) = children.status {
            break match status.terminating_signal() {
                Some(libc::SIGSYS) if !config.filter.has_listener => Ending::Forbidden(None),
                Some(signal) => Ending::Signaled(signal),
                None => Ending::Exited(status.exit_status().unwrap_or(-1)),
            };
        }
        let now = Instant::now();
        if supervisor_readable
            && prestarted
            && activate(config, sandbox, &mut sampler.disk, streams.as_deref_mut()).is_ok()
        {
            prestarted = false;
            deadline = from_now();
            sampler.start_timeout();
        } else if supervisor_readable {
            break Ending::Cancelled;
        }
        if deadline.is_some_and(|deadline| now >= deadline) {
            break Ending::TimedOut;
        }
        if now >= sampler.due()
            && let Some(resource) = sampler.sample_if_changed().step("measure the processes")?
        {
            break Ending::Exceeded(resource);
        }
        let is_too_large =
            |kind: Prestart| sampler.usage().peak_memory > kind.memory(&config.limits);
        if prestarted && program.prestart.is_some_and(is_too_large) {
            break Ending::Exceeded(Resource::Memory);
        }
    };

    // Nobody reads what an unused prestarted program left, so its descriptors would stay in flight.
    if !prestarted {
        let (kept, files) = streams.as_deref().map(Streams::files).unwrap_or_default();
        let fds = [vec![sandbox.scratch.as_fd()], files].concat();
        // Ignore an error: the supervisor may have exited, and the processes must still be killed.
        let _ = wire::send(&config.socket, &Report::Closing(kept), &fds);
    }
    let exceeded = sampler
        .finish(children.all_reaped)
        .step("measure the processes")?;
    let ending = match (ending, exceeded) {
        (Ending::Exited(_) | Ending::Signaled(_), Some(resource)) => Ending::Exceeded(resource),
        (ending, _) => ending,
    };
    let mut opened = Vec::new();
    if ending != Ending::Exited(0) {
        opened = listener.paths.into_opened();
    }
    let mut denied = listener.denied;
    denied.extend(sockets.denied().map(String::from));
    denied.sort();
    denied.dedup();
    let outcome = Outcome {
        ending,
        usage: sampler.usage(),
        denied,
        refused_hosts: sockets.refused_hosts(),
        opened,
        refused_allocation: sampler.refused_allocation(),
        starved: sampler.starved(),
    };
    Ok(WatchdogResult {
        outcome,
        all_reaped: children.all_reaped,
        used_network: listener.used_network,
        prestarted,
    })
}

fn reading(source: BorrowedFd) -> PollFd {
    PollFd::new(source, PollFlags::POLLIN)
}

/// Waits until `until`, or until any of `sources` is readable or any of `more` is ready. Returns
/// which of `sources` are readable.
///
/// A source that has hung up with nothing to read is removed. The seccomp listener hangs up as the
/// last process begins to exit, and init would otherwise spin until it could reap that process.
fn wait_for<'a, 'b, const N: usize>(
    sources: &mut [Option<BorrowedFd<'a>>; N],
    more: impl Iterator<Item = PollFd<'b>>,
    until: Instant,
) -> io::Result<[bool; N]> {
    let mut polled: Vec<_> = sources.iter().copied().flatten().map(reading).collect();
    for source in more {
        polled.push(source);
    }
    let timeout = until.saturating_duration_since(Instant::now());
    match ppoll(&mut polled, Some(timeout.into()), None) {
        Ok(_) | Err(nix::Error::EINTR) => {}
        Err(error) => return Err(error.into()),
    }
    let mut revents = polled.iter().map(PollFd::revents);
    Ok(sources.each_mut().map(|source| {
        let events = source.and_then(|_| revents.next()?);
        if events == Some(PollFlags::POLLHUP) {
            *source = None;
        }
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
        for _ in 0..REAPS_PER_ITERATION {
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
