//! The supervisor's end of a slot. The types mark the stage: a `Slot`, `Ready`, `Running`, then
//! `Finished`. Dropping any of them ends the slot or call that it represents.

use std::borrow::Cow;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::net::{Shutdown, UCred, shutdown};
use rustix::process::{PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::net::UnixStream;
use tokio::time::{Instant, timeout, timeout_at};

use crate::capture::Captured;
use crate::cgroup::CallCgroup;
use crate::descriptors::next_fd;
use crate::device::{Device, DeviceId, DeviceLock, Opener};
use crate::error::{Error, Fault, StartError, Step, internal};
use crate::level::{Isolation, Level};
use crate::live_stderr::LiveStderr;
use crate::no_namespaces;
use crate::no_namespaces::kill::kill_processes_below;
use crate::outcome::{Ending, Outcome, Usage};
use crate::pipes::Pipes;
use crate::process_tree::ProcessTree;
use crate::runner::{KeeperHandle, Runner};
use crate::scratch::Scratch;
use crate::seccomp::Filter;
use crate::spec::{Call, Input, Prestart, Spec, Stream};
use crate::stalls::Stalls;
use crate::view::{SourceInodes, View, inputs};
use crate::wire::{self, Activate, Lifetime, MessageReader, Received, Report, SlotRequest, Start};

/// Building takes a few milliseconds, unless a granted path is on a file server that has gone.
const BUILD_WAIT: Duration = Duration::from_secs(30);
/// Init enforces the timeout and responds to a stop request. If it has not reported this long after
/// either, the supervisor kills the slot.
const GRACE: Duration = Duration::from_secs(2);
/// How long the kernel is given to tear a call down. A program can make that slow, with many
/// mappings.
const TEARDOWN_WAIT: Duration = Duration::from_secs(10);

/// A sandbox for one [`Spec`], which serves one call at a time and carries nothing between calls.
pub struct Slot {
    /// Registered with a reactor only during a call, because the next call may come from another
    /// runtime.
    socket: OwnedFd,
    info: SlotInfo,
    /// Declared after the socket, because the runner waits for slots to close when it is dropped.
    runner: Runner,
}

/// What the supervisor's end must remember of a slot.
struct SlotInfo {
    level: Level,
    lifetime: Lifetime,
    takes_inputs: bool,
    has_writable_binds: bool,
    has_egress_ports: bool,
    devices: Vec<DeviceId>,
    sources: SourceInodes,
}

/// How much of a call's sandbox already existed when the call arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StartKind {
    /// Nothing: a slot was built for the call.
    Cold,
    /// An idle slot.
    Warm,
    /// A slot with the program already running.
    Prestarted,
}

/// A sandbox that waits for its call.
pub(crate) struct Ready {
    running: Running,
    init: UCred,
    root: String,
}

/// A call that has been sent.
pub struct Running {
    socket: UnixStream,
    reader: MessageReader,
    /// A pidfd of init, whose death ends the call.
    init: Arc<OwnedFd>,
    init_pid: i32,
    scratch: Scratch,
    captured: Captured,
    isolation: Isolation,
    cgroup: Option<CallCgroup>,
    device_locks: Vec<DeviceLock>,
    openers: Vec<Opener>,
    /// How much of the sandbox already existed when the call arrived.
    pub start_kind: StartKind,
    /// If a program that was prestarted for this call was killed before the call arrived, how it
    /// ended.
    pub failed_prestart: Option<Ending>,
    timeout: Option<Duration>,
    /// Counted from just before the call is sent, as the supervisor may be stopped before it begins to wait.
    stalls: Stalls,
    /// When the final report is due, once init has sent `Report::Closing`.
    teardown_deadline: Option<Instant>,
    info: SlotInfo,
    runner: Runner,
}

/// A call that has ended.
pub struct Finished {
    /// How the call ended.
    pub outcome: Outcome,
    /// What confined the call.
    pub isolation: Isolation,
    /// The files that the call left.
    pub scratch: Scratch,
    /// What the program wrote, if the call had a [`Capture`](crate::Capture).
    pub captured: Captured,
    /// Why a CAN frame that the program has written did not reach the bus, if one did not.
    pub lost_frame: Option<io::Error>,
    /// The slot, if it can serve another call.
    pub slot: Option<Slot>,
}

impl Slot {
    /// Starts building a slot, and returns at once. If the building fails, the slot's first call
    /// reports why.
    pub(crate) fn open(
        runner: &Runner,
        spec: &Spec,
        view: &View,
        devices: &[Device],
    ) -> Result<Self, Error> {
        let level = runner.probe().level;
        if level < spec.min_level {
            let cause = runner.fallback_reason().unwrap_or_default();
            return Err(Error::TooWeak {
                best: level,
                min_level: spec.min_level,
                cause,
            });
        }
        let keeper = runner.keeper(level);
        let opened =
            keeper.and_then(|keeper| Self::new(runner.clone(), keeper, spec, view, devices));
        opened
            .step("start a helper process")
            .map_err(Error::Internal)
    }

    fn new(
        runner: Runner,
        keeper: KeeperHandle,
        spec: &Spec,
        view: &View,
        devices: &[Device],
    ) -> io::Result<Self> {
        let KeeperHandle {
            socket,
            lifetime,
            level,
        } = keeper;
        let stdin = io::stdin();
        let stdout = io::stdout();
        let stderr = io::stderr();
        let ours = [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()]
            .into_iter()
            .zip(spec.stdio);
        let terminals: Vec<_> = ours
            .filter_map(|(fd, stream)| (stream == Stream::Terminal).then_some(fd))
            .collect();
        if !terminals.iter().all(io::IsTerminal::is_terminal) {
            return Err(io::Error::from_raw_os_error(libc::ENOTTY));
        }
        // The kernel then says which process sent `Ready`, and as which user.
        rustix::net::sockopt::set_socket_passcred(&socket, true)?;
        let sources = view.source_inodes();
        let request = SlotRequest {
            view: Cow::Borrowed(view),
            limits: spec.limits,
            stdio: spec.stdio,
            egress_ports: spec.egress_ports,
            hosts: Cow::Borrowed(&spec.hosts),
            pauses_after_call: runner.has_budget,
            temp_dir: std::env::temp_dir().into(),
        };
        unless_closed(wire::send(&socket, &request, &terminals))?;
        let filter = Filter::new(spec, view, level, devices)?;
        unless_closed(wire::send(&socket, &filter, &[]))?;
        rustix::io::ioctl_fionbio(&socket, true)?;
        let info = SlotInfo {
            level,
            lifetime,
            takes_inputs: view.takes_inputs(),
            has_writable_binds: view.writable_binds().next().is_some(),
            has_egress_ports: spec.egress_ports > 0,
            devices: devices.iter().map(|device| device.id.clone()).collect(),
            sources,
        };
        Ok(Self {
            socket,
            info,
            runner,
        })
    }

    pub(crate) fn level(&self) -> Level {
        self.info.level
    }

    /// Whether the slot was built with these same devices and host files. A device that was plugged
    /// in again, or a path that was replaced, is a different file.
    pub(crate) fn is_current(&self, devices: &[Device], sources: &SourceInodes) -> bool {
        let ids = devices.iter().map(|device| &device.id);
        ids.eq(&self.info.devices) && self.info.sources == *sources
    }

    /// Whether [`Self::ready`] would not have to wait.
    pub(crate) fn is_ready(&self) -> bool {
        rustix::io::ioctl_fionread(&self.socket).is_ok_and(|bytes| bytes > 0)
    }

    /// Waits until init has built the sandbox.
    pub(crate) async fn ready(self) -> Result<Ready, Error> {
        let Self {
            runner,
            socket,
            info,
        } = self;
        let socket = UnixStream::from_std(socket.into()).map_err(helper_lost)?;
        let mut reader = MessageReader::default();
        let ready = timeout(BUILD_WAIT, reader.receive(&socket)).await;
        let (root, isolation) = match ready.map_err(helper_lost)?.map_err(helper_lost)? {
            (Report::Ready { root, isolation }, _) => (root, isolation),
            (Report::Failed(error), _) => return Err(error),
            _ => return Err(helper_lost(io::ErrorKind::InvalidData)),
        };
        let init = reader.sender;
        let init = init.ok_or_else(|| helper_lost(io::ErrorKind::InvalidData))?;
        let running = Running {
            socket,
            reader,
            // If init has died and its pid is another's by now, the slot takes no call, and so this
            // is never signalled.
            init: Arc::new(pidfd_open(init.pid, PidfdFlags::empty()).map_err(helper_lost)?),
            init_pid: init.pid.as_raw_pid(),
            scratch: Scratch(None),
            captured: Captured::default(),
            isolation,
            cgroup: None,
            device_locks: Vec::new(),
            openers: Vec::new(),
            start_kind: StartKind::Cold,
            failed_prestart: None,
            timeout: None,
            stalls: Stalls::new(),
            teardown_deadline: None,
            info,
            runner,
        };
        Ok(Ready {
            running,
            init,
            root,
        })
    }
}

impl Ready {
    pub fn root(&self) -> &str {
        &self.root
    }

    /// Makes this the slot's last call.
    pub fn last_call(mut self) -> Self {
        self.running.info.lifetime = Lifetime::OneCall;
        self
    }

    /// Sends the call. If this fails, no program has run.
    pub async fn start(
        self,
        spec: &Spec,
        call: &Call,
        files: &[Input],
        devices: &[Device],
        prestart: Option<Prestart>,
    ) -> Result<(Running, Pipes), Error> {
        assert!(
            spec.allows_capture || call.capture.is_none(),
            "the filter would let the program block init"
        );
        let mut running = self.running;
        let call_cgroup = spec
            .cgroup
            .as_ref()
            .map(|cgroup| cgroup.create_for_call(&spec.limits));
        let call_cgroup = call_cgroup.transpose().step("make a cgroup for the call");
        let (call_cgroup, handles) = call_cgroup.map_err(Error::isolation)?.unzip();
        let controllers = spec.cgroup.as_ref().map(|cgroup| cgroup.controllers);
        let other_tasks = (running.info.level != Level::Full).then(no_namespaces::host_tasks);
        let (mut pipes, mut streams) = internal(Pipes::new(spec, self.init), "make pipes")?;
        let delivery = call.capture.as_ref().map(|capture| {
            let ends = [&mut pipes.stdin, &mut pipes.stdout, &mut pipes.stderr].map(Option::take);
            capture.hand_over(ends, prestart.is_some(), &mut streams)
        });
        let window = call
            .capture
            .as_ref()
            .and_then(|capture| capture.live_stderr);
        let live = window.map(|window| LiveStderr::share(window, &mut streams));
        pipes.live_stderr = internal(live.transpose(), "share stderr")?;
        let start = Start {
            call: Cow::Borrowed(call),
            delivery: internal(delivery.transpose(), "pass the input")?,
            cgroup: controllers,
            devices: devices.iter().map(Device::describe).collect(),
            other_tasks: other_tasks.transpose().map_err(Error::isolation)?,
            prestart,
        };
        let handed_over = devices
            .iter()
            .map(Device::hand_over)
            .collect::<io::Result<(Vec<_>, Vec<_>)>>();
        let (device_fds, openers) = internal(handed_over, "pass the devices")?;
        let fds = streams
            .iter()
            .chain(handles.iter().flatten())
            .map(AsFd::as_fd);
        let fds: Vec<_> = fds.chain(device_fds.iter().map(AsFd::as_fd)).collect();

        let sent = async {
            if running.info.takes_inputs {
                inputs::send(&running.socket, files).await?;
            }
            if running.info.has_writable_binds {
                let covers = prestart == Some(Prestart::StandIn);
                wire::send_async(&running.socket, &covers, &[]).await?;
            }
            running.stalls = Stalls::new();
            wire::send_async(&running.socket, &start, &fds).await
        };
        match sent.await {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::ArgumentListTooLong => {
                return Err(Error::Program(StartError::Other(error.to_string())));
            }
            Err(error) => match running.reader.receive(&running.socket).await {
                Ok((Report::Failed(reason), _)) => return Err(reason),
                _ => return Err(helper_lost(error)),
            },
        }
        running.isolation.cgroup = call_cgroup.is_some();
        running.isolation.memory_cgroup = controllers.is_some_and(|controllers| controllers.memory);
        running.cgroup = call_cgroup;
        running.timeout = call.timeout;
        running.device_locks = devices
            .iter()
            .flat_map(|device| device.lock.clone())
            .collect();
        running.openers = openers.into_iter().flatten().collect();
        Ok((running, pipes))
    }
}

impl Running {
    /// A handle on the call's processes, for another thread to look at.
    pub fn processes(&self) -> ProcessTree {
        ProcessTree::new(&self.init)
    }

    pub(crate) fn is_current(&self, sources: &SourceInodes) -> bool {
        self.info.sources == *sources
    }

    /// Gives a prestarted program its call. After an error the program has not received the call's
    /// stdin, and the error says how the program ended, if that is known.
    pub(crate) async fn activate(
        &mut self,
        message: Activate,
        fds: &[OwnedFd],
    ) -> Result<(), Option<Ending>> {
        let fds = Vec::from_iter(fds.iter().map(AsFd::as_fd));
        self.stalls = Stalls::new();
        let sent = wire::send_async(&self.socket, &message, &fds).await;
        if sent.is_err_and(|error| error.kind() == io::ErrorKind::ArgumentListTooLong) {
            return Err(None);
        }
        match self.report(Some(Instant::now() + GRACE)).await {
            Ok(Some((Report::Activated, _))) => Ok(()),
            Ok(Some((Report::Ended(outcome), _))) => Err(Some(outcome.ending)),
            _ => Err(None),
        }
    }

    /// Waits for the call's end. If `stop` completes first, the call is ended for that reason.
    ///
    /// After [`Error::Internal`] the program may have run; after the other errors it has not.
    pub async fn wait(mut self, stop: impl Future<Output = Ending>) -> Result<Finished, Error> {
        let deadline = self
            .timeout
            .and_then(|timeout| Instant::now().checked_add(timeout.checked_add(GRACE)?));
        let mut stopped = None;
        let needs_supervisor = self.info.has_egress_ports && deadline.is_some();
        let mut stalls = self.stalls;
        let report = tokio::select! {
            biased;
            report = self.report(deadline) => report,
            never = stalls.watch(), if needs_supervisor => match never {},
            reason = stop => {
                stopped = Some(reason);
                shutdown(&self.socket, Shutdown::Write).step("stop a call").map_err(Error::Internal)?;
                self.report(Some(Instant::now() + GRACE)).await
            }
        };
        let report = report.map_err(helper_lost)?;
        let reusable =
            self.info.lifetime == Lifetime::UntilClosed && stopped.is_none() && report.is_some();
        let mut outcome = match report {
            Some((Report::Ended(outcome), _)) => outcome,
            Some((Report::Failed(error), _)) => return Err(error),
            Some(_) => {
                return Err(helper_lost(io::ErrorKind::InvalidData));
            }
            None => {
                self.kill(stopped.clone().unwrap_or(Ending::TimedOut))
                    .await?
            }
        };
        if needs_supervisor {
            outcome.starved = outcome.starved.max(stalls.total());
        }
        let mut lost_frame = None;
        for opener in std::mem::take(&mut self.openers) {
            lost_frame = opener.finish().await.or(lost_frame);
        }
        let Self {
            runner,
            socket,
            info,
            scratch,
            captured,
            isolation,
            ..
        } = self;
        let slot = Slot {
            socket: socket.into_std().map_err(helper_lost)?.into(),
            info,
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
            captured,
            lost_frame,
            slot,
        })
    }

    /// Waits for the next report other than `Closing`. `None` if there is none by `deadline`, or
    /// after `Closing`, by the teardown deadline.
    async fn report(&mut self, deadline: Option<Instant>) -> io::Result<Option<Received<Report>>> {
        loop {
            let report = self.reader.receive(&self.socket);
            let report = match self.teardown_deadline.or(deadline) {
                Some(deadline) => timeout_at(deadline, report).await.ok().transpose()?,
                None => Some(report.await?),
            };
            let Some((Report::Closing(kept), fds)) = report else {
                return Ok(report);
            };
            let mut fds = fds.into_iter();
            self.scratch = Scratch(Some(next_fd(&mut fds)?));
            self.captured = Captured::read(kept, &mut fds)?;
            self.teardown_deadline
                .get_or_insert(Instant::now() + TEARDOWN_WAIT);
        }
    }

    /// Ends a call whose init does not respond. Init's measurements are lost.
    async fn kill(&mut self, ending: Ending) -> Result<Outcome, Error> {
        // An init that is stuck in the kernel does not die, and so does not end the program.
        kill_processes_below(self.init_pid, self.init.as_fd());
        pidfd_send_signal(&self.init, Signal::KILL).map_err(helper_lost)?;
        let closed = async { while self.reader.receive::<Report>(&self.socket).await.is_ok() {} };
        timeout(TEARDOWN_WAIT, closed).await.map_err(helper_lost)?;
        Ok(Outcome {
            ending,
            usage: Usage::default(),
            denied: Vec::new(),
            refused_hosts: Vec::new(),
            opened: Vec::new(),
            refused_allocation: None,
            starved: Duration::ZERO,
        })
    }
}

/// Ignores a closed socket. A keeper that fails early sends its reason and closes the socket, and
/// the first call reads that reason.
fn unless_closed(sent: io::Result<()>) -> io::Result<()> {
    use io::ErrorKind::{BrokenPipe, ConnectionReset};
    sent.or_else(|error| match error.kind() {
        BrokenPipe | ConnectionReset => Ok(()),
        _ => Err(error),
    })
}

fn helper_lost(error: impl Into<io::Error>) -> Error {
    Error::Internal(Fault::new(
        "hear from the sandbox's helper processes",
        error,
    ))
}
