//! The spawner: a small process with one thread, which forks every keeper. What it forks inherits
//! neither the supervisor's threads nor its memory.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::SigSet;
use nix::sys::stat::{Mode, umask};
use nix::unistd::{self, Pid};
use rustix::process::{PidfdFlags, WaitId, WaitIdOptions, pidfd_open, waitid};

use tokio::sync::Semaphore;

use crate::cores::Cores;
use crate::device::Device;
use crate::error::{Error, Step};
use crate::level::Findings;
use crate::wire::{self, Lifetime, Report};
use crate::{Level, Slot, Spec, View, keeper, sys};

/// How long dropping a runner waits for its helpers. Only one that is stuck in the kernel needs more.
const EXIT_WAIT_MS: u16 = 2000;

/// The supervisor's handle on its helper processes. Clones share them.
///
/// Dropping the last clone, and the last [`Slot`], waits for the helpers to exit.
#[derive(Clone, Default)]
pub struct Runner {
    helpers: Arc<Mutex<Helpers>>,
    findings: Arc<Mutex<Findings>>,
    /// A permit for each MiB.
    pub(crate) budget: Option<Arc<Semaphore>>,
}

/// Each helper exits when its socket closes, so the sockets are declared, and dropped, first.
#[derive(Default)]
struct Helpers {
    /// The socket of a keeper that has no spec yet.
    spare: Option<OwnedFd>,
    control: Option<OwnedFd>,
    children: Vec<Child>,
}

impl Runner {
    /// A runner that starts its spawner when it first needs one, by executing this program again.
    pub fn new() -> Self {
        Self::default()
    }

    /// A runner for a command that may make only one call. That call's keeper is forked from this
    /// process now, and makes its namespaces while the spec is being worked out. Call this at the
    /// top of `main`, while the process is small. If it has threads, this is [`Runner::new`].
    pub fn fork() -> Self {
        let mut helpers = Helpers::default();
        let cores = Cores::ours();
        let fork = |socket: BorrowedFd| {
            let keeper = sys::fork(socket, move || keep_alone(cores))?;
            cores.keep_aside(keeper);
            Ok(keeper)
        };
        helpers.spare = helpers.start(fork).ok();
        Self {
            helpers: Arc::new(Mutex::new(helpers)),
            ..Self::default()
        }
    }

    /// For a server: its pools grow with demand, and together keep sandboxes ready within this many bytes.
    pub fn with_budget(self, bytes: u64) -> Self {
        Self {
            budget: Some(Arc::new(Semaphore::new((bytes >> 20) as usize))),
            ..self
        }
    }

    /// The step at which this host refused [`Level::Full`], if a call has found that it does.
    pub fn refusal(&self) -> Option<String> {
        self.findings().refusal.clone()
    }

    pub(crate) fn findings(&self) -> MutexGuard<'_, Findings> {
        self.findings.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts building a slot, and returns at once. If that fails, its first call says why.
    pub(crate) fn open(&self, spec: &Spec, view: &View, devices: &[Device]) -> Result<Slot, Error> {
        let level = self.findings().level;
        if level < spec.least {
            let cause = self.refusal().unwrap_or_default();
            return Err(Error::TooWeak {
                best: level,
                least: spec.least,
                cause,
            });
        }
        let helpers = self.helpers.lock();
        let keeper = helpers
            .unwrap_or_else(PoisonError::into_inner)
            .keeper(level);
        let opened = keeper.and_then(|keeper| Slot::new(self.clone(), keeper, spec, view, devices));
        opened
            .step("start a helper process")
            .map_err(Error::Internal)
    }
}

/// A keeper that waits for its spec.
pub(crate) struct Keeper {
    pub socket: OwnedFd,
    pub lifetime: Lifetime,
    pub level: Level,
}

impl Helpers {
    fn keeper(&mut self, level: Level) -> io::Result<Keeper> {
        let keeper = |socket, lifetime| Keeper {
            socket,
            lifetime,
            level,
        };
        if let Some(spare) = self.spare.take().filter(|_| level == Level::Full) {
            return Ok(keeper(spare, Lifetime::OneCall));
        }
        let (ours, theirs) = wire::pair()?;
        let send = |control: &OwnedFd| wire::send(control, &level, &[theirs.as_fd()]);
        if self
            .control
            .as_ref()
            .is_none_or(|control| send(control).is_err())
        {
            // There is no spawner yet, or it was killed.
            let control = self.start(execute_self)?;
            send(self.control.insert(control))?;
        }
        Ok(keeper(ours, Lifetime::UntilClosed))
    }

    /// Has `make` start a process on one end of a new socket, and returns the other.
    fn start(&mut self, make: impl FnOnce(BorrowedFd) -> io::Result<Pid>) -> io::Result<OwnedFd> {
        let (ours, theirs) = wire::pair()?;
        let pid = rustix::process::Pid::from_raw(make(theirs.as_fd())?.as_raw());
        let pidfd = pidfd_open(pid.ok_or(io::ErrorKind::NotFound)?, PidfdFlags::empty())?;
        self.children.retain(|child| !child.has_exited(0));
        self.children.push(Child(pidfd));
        Ok(ours)
    }
}

/// A helper's pidfd.
struct Child(OwnedFd);

impl Child {
    fn has_exited(&self, wait_ms: u16) -> bool {
        let exited = &mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)];
        loop {
            match poll(exited, wait_ms) {
                Err(nix::Error::EINTR) => {}
                ready => return ready == Ok(1),
            }
        }
    }
}

impl Drop for Child {
    /// Reaps it, so that it leaves no zombie in a container whose PID 1 reaps none.
    fn drop(&mut self) {
        self.has_exited(EXIT_WAIT_MS);
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG;
        let _ = waitid(WaitId::PidFd(self.0.as_fd()), options);
    }
}

fn execute_self(control: BorrowedFd) -> io::Result<Pid> {
    if !hook_is_in_executable()? {
        let reason = "the runner must be linked into the executable, not into a shared library";
        return Err(io::Error::other(reason));
    }
    let loader = "LD_LIBRARY_PATH";
    let child = Command::new("/proc/self/exe")
        .arg0("sandbox-spawner")
        .env_clear()
        .envs(std::env::var_os(loader).map(|value| (loader, value)))
        .env(sys::SPAWNER_VARIABLE, "1")
        .stdin(control.try_clone_to_owned()?)
        .stdout(Stdio::null())
        .spawn()?;
    Ok(Pid::from_raw(child.id() as i32))
}

/// Without the hook, executing this program again would run its `main`.
fn hook_is_in_executable() -> io::Result<bool> {
    // `startcode` and `endcode` in proc_pid_stat(5).
    let stat = fs::read("/proc/self/stat")?;
    let field = |number| crate::watch::procfs::stat_field(&stat, number);
    let code = field(26).unwrap_or(0)..field(27).unwrap_or(0);
    Ok(code.contains(&(sys::entry_address() as u64)))
}

/// The spawner's whole life. Its stdin is the control socket, where each message brings the level
/// and the socket of a new slot.
pub(crate) fn serve() {
    if detach().and_then(|()| sys::ignore_children()).is_err() {
        return;
    }
    while let Ok((level, sockets)) = wire::receive(io::stdin()) {
        for socket in sockets {
            let keep = move || keeper::keep(level, Lifetime::UntilClosed, Cores::default());
            if let Err(fault) = sys::fork(socket.as_fd(), keep).step("fork a keeper") {
                let _ = wire::send(&socket, &Report::Failed(Error::Internal(fault)), &[]);
            }
        }
    }
    // With SIGCHLD ignored, this returns when the last keeper has gone.
    let _ = nix::sys::wait::wait();
}

fn keep_alone(cores: Cores) {
    if detach().is_ok() {
        keeper::keep(Level::Full, Lifetime::OneCall, cores);
    }
}

/// Lets go of everything that came from the supervisor. Signals are for the supervisor to act on:
/// helpers block them all, and exit when their sockets close.
fn detach() -> io::Result<()> {
    SigSet::all().thread_block()?;
    unistd::setsid()?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    unistd::dup2_stdout(&null)?;
    unistd::dup2_stderr(&null)?;
    umask(Mode::from_bits_truncate(0o022));
    std::env::set_current_dir("/")
}
