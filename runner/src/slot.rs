//! The supervisor's end of a slot. The types mark the stage: a `Slot`, `Ready`, `Running`, then
//! `Finished`. Dropping any of them ends what it stands for.

use std::borrow::Cow;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::net::{Shutdown, shutdown};
use rustix::process::{Signal, pidfd_send_signal};
use tokio::net::UnixStream;
use tokio::time::{Instant, timeout, timeout_at};

use crate::cgroup::Leaf;
use crate::device::{Device, Stamp, Turn};
use crate::doors::Doors;
use crate::error::{Error, Fault, Step};
use crate::seccomp::Filter;
use crate::spawner::Keeper;
use crate::view::{Sources, inputs};
use crate::wire::{self, Delivery, Go, Inbox, Lifetime, Order, Report, Start};
use crate::{
    Call, Ending, Input, Isolation, Level, Outcome, Runner, Scratch, Spec, Stream, Unstartable,
    Usage, View, bare,
};

/// Building takes a few milliseconds, unless a granted path is on a file server that has gone.
const BUILD_WAIT: Duration = Duration::from_secs(30);
/// Init enforces the timeout and answers a stop. This long after either, the slot is killed.
const GRACE: Duration = Duration::from_secs(2);
/// How long the kernel is given to take a call down. A skill can make that slow, with many mappings.
const TEARDOWN_WAIT: Duration = Duration::from_secs(10);

/// A sandbox for one [`Spec`], which serves one call at a time and carries nothing between calls.
pub struct Slot {
    /// Registered with a reactor only during a call, as the next may come from another runtime.
    socket: OwnedFd,
    kind: Kind,
    /// Declared after the socket, because the runner waits for slots to close when it is dropped.
    runner: Runner,
}

/// What the supervisor's end must remember of a slot.
struct Kind {
    level: Level,
    stdio: [Stream; 3],
    lifetime: Lifetime,
    takes_inputs: bool,
    has_doors: bool,
    devices: Vec<Stamp>,
    sources: Sources,
}

/// How much of a call's sandbox stood when the call came.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Warmth {
    /// None of it.
    Cold,
    /// It had a slot.
    Warm,
    /// Its program was running.
    Prestarted,
}

/// The supervisor's ends of the program's pipes, where the spec has a [`Stream::Pipe`], and of its doors.
#[allow(missing_docs, reason = "the names say it")]
pub struct Pipes {
    pub stdin: Option<OwnedFd>,
    pub stdout: Option<OwnedFd>,
    pub stderr: Option<OwnedFd>,
    pub doors: Option<Doors>,
}

/// A sandbox that waits for its call.
pub(crate) struct Ready {
    running: Running,
    pipes: Pipes,
    root: String,
}

/// A call that has been sent.
pub struct Running {
    socket: UnixStream,
    inbox: Inbox,
    /// A pidfd of the helper whose death ends the call.
    lifeline: OwnedFd,
    scratch: Scratch,
    isolation: Isolation,
    cgroup: Option<Leaf>,
    turns: Vec<Turn>,
    /// How much of it stood beforehand.
    pub warmth: Warmth,
    /// How a program that was started ahead for it came to end, if not by exiting.
    pub forerunner: Option<Ending>,
    timeout: Option<Duration>,
    /// Once init has said that the call is over, when its report is due.
    closing: Option<Instant>,
    kind: Kind,
    runner: Runner,
}

/// A call that has ended.
pub struct Finished {
    /// How it ended.
    pub outcome: Outcome,
    /// What confined it.
    pub isolation: Isolation,
    /// What it left.
    pub scratch: Scratch,
    /// The slot, if it can serve another call.
    pub slot: Option<Slot>,
}

impl Slot {
    pub(crate) fn new(
        runner: Runner,
        keeper: Keeper,
        spec: &Spec,
        view: &View,
        devices: &[Device],
    ) -> io::Result<Self> {
        let Keeper {
            socket,
            lifetime,
            level,
        } = keeper;
        let (stdin, stdout, stderr) = (io::stdin(), io::stdout(), io::stderr());
        let ours = [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()]
            .into_iter()
            .zip(spec.stdio);
        let terminals: Vec<_> = ours
            .filter_map(|(fd, stream)| (stream == Stream::Terminal).then_some(fd))
            .collect();
        if !terminals.iter().all(io::IsTerminal::is_terminal) {
            return Err(io::Error::from_raw_os_error(libc::ENOTTY));
        }
        let sources = view.sources();
        let order = Order {
            view: Cow::Borrowed(view),
            limits: spec.limits,
            stdio: spec.stdio,
            doors: spec.doors,
            lingers: runner.budget.is_some(),
            temporary: std::env::temp_dir().into(),
        };
        unless_closed(wire::send(&socket, &order, &terminals))?;
        let filter = Filter::new(spec, view, level, devices)?;
        unless_closed(wire::send(&socket, &filter, &[]))?;
        rustix::io::ioctl_fionbio(&socket, true)?;
        let kind = Kind {
            level,
            stdio: spec.stdio,
            lifetime,
            takes_inputs: view.takes_inputs(),
            has_doors: spec.doors > 0,
            devices: devices.iter().map(Device::stamp).collect(),
            sources,
        };
        Ok(Self {
            socket,
            kind,
            runner,
        })
    }

    pub(crate) fn level(&self) -> Level {
        self.kind.level
    }

    /// A device that was plugged in again, or a path that was replaced, is another file.
    pub(crate) fn shows(&self, devices: &[Device], sources: &Sources) -> bool {
        let stamps = devices.iter().map(Device::stamp);
        stamps.eq(self.kind.devices.iter().cloned()) && self.kind.sources == *sources
    }

    /// Whether [`Self::ready`] would not have to wait.
    pub(crate) fn stands(&self) -> bool {
        rustix::io::ioctl_fionread(&self.socket).is_ok_and(|bytes| bytes > 0)
    }

    /// Waits until the sandbox stands.
    pub(crate) async fn ready(self) -> Result<Ready, Error> {
        let Self {
            runner,
            socket,
            kind,
        } = self;
        let socket = UnixStream::from_std(socket.into()).map_err(lost)?;
        let mut inbox = Inbox::default();
        let ready = timeout(BUILD_WAIT, inbox.receive(&socket)).await;
        let (root, isolation, mut fds) = match ready.map_err(lost)?.map_err(lost)? {
            (Report::Ready { root, isolation }, fds) => (root, isolation, fds.into_iter()),
            (Report::Failed(error), _) => return Err(error),
            _ => return Err(lost(io::ErrorKind::InvalidData)),
        };
        // The kernel drops descriptors for which this process has no room.
        let mut next = || {
            fds.next()
                .ok_or_else(|| lost(io::Error::from_raw_os_error(libc::EMFILE)))
        };
        let (lifeline, scratch) = (next()?, Scratch(next()?));
        let [stdin, stdout, stderr] = kind
            .stdio
            .map(|stream| (stream == Stream::Pipe).then(&mut next).transpose());
        let pipes = Pipes {
            stdin: stdin?,
            stdout: stdout?,
            stderr: stderr?,
            doors: kind
                .has_doors
                .then(|| Doors::new(next()?).map_err(lost))
                .transpose()?,
        };
        let running = Running {
            socket,
            inbox,
            lifeline,
            scratch,
            isolation,
            cgroup: None,
            turns: Vec::new(),
            warmth: Warmth::Cold,
            forerunner: None,
            timeout: None,
            closing: None,
            kind,
            runner,
        };
        Ok(Ready {
            running,
            pipes,
            root,
        })
    }
}

impl Ready {
    pub fn root(&self) -> &str {
        &self.root
    }

    /// Makes this the slot's last call.
    pub fn once(mut self) -> Self {
        self.running.kind.lifetime = Lifetime::OneCall;
        self
    }

    /// Sends the call. If this fails, no program has run.
    pub async fn start(
        self,
        spec: &Spec,
        call: &Call,
        files: &[Input],
        devices: &[Device],
        held: bool,
    ) -> Result<(Running, Pipes), Error> {
        let mut running = self.running;
        let leaf = spec.cgroup.as_ref().map(|cgroup| cgroup.leaf(&spec.limits));
        let leaf = leaf.transpose().step("make a cgroup for the call");
        let (leaf, handles) = leaf.map_err(Error::isolation)?.unzip();
        let controllers = spec.cgroup.as_ref().map(|cgroup| cgroup.controllers);
        let bystanders = (running.kind.level != Level::Full).then(bare::host_tasks);
        let start = Start {
            call: Cow::Borrowed(call),
            cgroup: controllers,
            devices: devices.iter().map(Device::names).collect(),
            bystanders: bystanders.transpose().map_err(Error::isolation)?,
            held,
        };
        let fds = handles.iter().flatten().map(AsFd::as_fd);
        let fds: Vec<_> = fds.chain(devices.iter().map(AsFd::as_fd)).collect();

        let sent = async {
            if running.kind.takes_inputs {
                inputs::send(&running.socket, files).await?;
            }
            wire::send_async(&running.socket, &start, &fds).await
        };
        match sent.await {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::ArgumentListTooLong => {
                return Err(Error::Program(Unstartable::Other(error.to_string())));
            }
            Err(error) => match running.inbox.receive(&running.socket).await {
                Ok((Report::Failed(reason), _)) => return Err(reason),
                _ => return Err(lost(error)),
            },
        }
        running.isolation.cgroup = leaf.is_some();
        running.isolation.memory_cgroup = controllers.is_some_and(|has| has.memory);
        (running.cgroup, running.timeout) = (leaf, call.timeout);
        running.turns = devices.iter().map(|device| device.turn.clone()).collect();
        Ok((running, self.pipes))
    }
}

impl Running {
    pub(crate) fn shows(&self, sources: &Sources) -> bool {
        self.kind.sources == *sources
    }

    /// Gives a program that was held its call. After an error it has had none of that, and the error says how it ended if that is known.
    pub(crate) async fn go(&mut self, files: Go) -> Result<(), Option<Ending>> {
        let _ = wire::send_async(&self.socket, &files, &[]).await;
        match self.report(Some(Instant::now() + GRACE)).await {
            Ok(Some((Report::Going, _))) => Ok(()),
            Ok(Some((Report::Ended(outcome), _))) => Err(Some(outcome.ending)),
            _ => Err(None),
        }
    }

    /// Waits for the call's end. If `stop` completes first, the call is ended for that reason.
    ///
    /// After [`Error::Internal`] the program may have run; after the other errors it has not.
    pub async fn wait(mut self, stop: impl Future<Output = Ending>) -> Result<Finished, Error> {
        let overdue = self
            .timeout
            .and_then(|timeout| Instant::now().checked_add(timeout.checked_add(GRACE)?));
        let mut stopped = None;
        let report = tokio::select! {
            biased;
            report = self.report(overdue) => report,
            reason = stop => {
                stopped = Some(reason);
                shutdown(&self.socket, Shutdown::Write).step("stop a call").map_err(Error::Internal)?;
                self.report(Some(Instant::now() + GRACE)).await
            }
        };
        let report = report.map_err(lost)?;
        let reusable =
            self.kind.lifetime == Lifetime::UntilClosed && stopped.is_none() && report.is_some();
        let mut outcome = match report {
            Some((Report::Ended(outcome), _)) => outcome,
            Some((Report::Failed(error), _)) => return Err(error),
            Some(_) => {
                return Err(lost(io::ErrorKind::InvalidData));
            }
            None => {
                self.kill(stopped.clone().unwrap_or(Ending::TimedOut))
                    .await?
            }
        };
        let Self {
            runner,
            socket,
            kind,
            scratch,
            isolation,
            ..
        } = self;
        let slot = Slot {
            socket: socket.into_std().map_err(lost)?.into(),
            kind,
            runner,
        };
        let slot = reusable.then_some(slot);
        if let (Ending::Cancelled, Some(reason)) = (&outcome.ending, stopped) {
            outcome.ending = reason;
        }
        Ok(Finished {
            outcome,
            isolation,
            scratch,
            slot,
        })
    }

    /// `None` if there is none by the time it is `overdue`.
    async fn report(&mut self, overdue: Option<Instant>) -> io::Result<Option<Delivery<Report>>> {
        loop {
            let report = self.inbox.receive(&self.socket);
            let report = match self.closing.or(overdue) {
                Some(overdue) => timeout_at(overdue, report).await.ok().transpose()?,
                None => Some(report.await?),
            };
            if !matches!(report, Some((Report::Closing, _))) {
                return Ok(report);
            }
            self.closing.get_or_insert(Instant::now() + TEARDOWN_WAIT);
        }
    }

    /// Ends a call whose init does not answer. Its measurements are lost with it.
    async fn kill(&mut self, ending: Ending) -> Result<Outcome, Error> {
        pidfd_send_signal(&self.lifeline, Signal::KILL).map_err(lost)?;
        let closed = async { while self.inbox.receive::<Report>(&self.socket).await.is_ok() {} };
        timeout(TEARDOWN_WAIT, closed).await.map_err(lost)?;
        Ok(Outcome {
            ending,
            usage: Usage::default(),
            denied: Vec::new(),
            refused_allocation: None,
        })
    }
}

/// A keeper that fails early closes its socket, and its reason waits there for the first call.
fn unless_closed(sent: io::Result<()>) -> io::Result<()> {
    use io::ErrorKind::{BrokenPipe, ConnectionReset};
    sent.or_else(|error| match error.kind() {
        BrokenPipe | ConnectionReset => Ok(()),
        _ => Err(error),
    })
}

fn lost(error: impl Into<io::Error>) -> Error {
    Error::Internal(Fault::new(
        "hear from the sandbox's helper processes",
        error,
    ))
}
