//! The supervisor's handle on its helper processes: it starts the spawner, and asks it for keepers.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fs, io};

use nix::poll::{PollFd, PollFlags, poll};
use nix::unistd::Pid;
use rustix::process::{PidfdFlags, WaitId, WaitIdOptions, pidfd_open, waitid};

use crate::affinity::CpuAffinity;
use crate::idle::IdleSandboxes;
use crate::level::Level;
use crate::probe::LevelProbe;
use crate::procfs::stat_field;
use crate::sys::entry::{SPAWNER_VARIABLE, entry_address};
use crate::wire::{self, Lifetime};
use crate::{spawner, sys};

/// How long dropping a runner waits for its helpers. Only one that is stuck in the kernel needs more.
const EXIT_WAIT_MS: u16 = 2000;

/// The supervisor's handle on its helper processes. Clones share them.
///
/// The idle sandboxes of its pools together hold at most an eighth of the descriptors that this
/// process could open when the runner was made.
///
/// Dropping the last clone, and the last [`Slot`](crate::slot::Slot), waits for the helpers to
/// exit.
#[derive(Clone, Default)]
pub struct Runner {
    helpers: Arc<Mutex<Helpers>>,
    probe: Arc<Mutex<LevelProbe>>,
    pub(crate) idle: IdleSandboxes,
    /// Whether this runner is a server's, with a memory budget for its idle sandboxes.
    pub(crate) has_budget: bool,
}

/// Each helper exits when its socket closes, so the sockets are declared, and dropped, first.
#[derive(Default)]
struct Helpers {
    /// The socket of the keeper that [`Runner::fork`] started, until a slot takes it.
    spare: Option<OwnedFd>,
    /// The spawner's control socket.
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
        let affinity = CpuAffinity::current();
        let fork = |socket: BorrowedFd| {
            let keeper = sys::fork(socket, move || spawner::run_forked_keeper(affinity))?;
            affinity.move_off_this_core(keeper);
            Ok(keeper)
        };
        helpers.spare = helpers.start(fork).ok();
        Self {
            helpers: Arc::new(Mutex::new(helpers)),
            ..Self::default()
        }
    }

    /// For a server: the runner's pools grow with demand, and their idle sandboxes together use at
    /// most this many bytes.
    pub fn with_budget(self, bytes: u64) -> Self {
        Self {
            idle: IdleSandboxes::with_memory(bytes),
            has_budget: true,
            ..self
        }
    }

    /// The step at which this host refused [`Level::Full`], if a call has found that it does.
    pub fn fallback_reason(&self) -> Option<String> {
        self.probe().refusal.clone()
    }

    pub(crate) fn probe(&self) -> MutexGuard<'_, LevelProbe> {
        self.probe.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gets a keeper for a new slot at `level`, and starts the spawner if that is needed.
    pub(crate) fn keeper(&self, level: Level) -> io::Result<KeeperHandle> {
        let mut helpers = self.helpers.lock().unwrap_or_else(PoisonError::into_inner);
        helpers.keeper(level)
    }
}

/// A keeper that waits for its spec.
pub(crate) struct KeeperHandle {
    pub socket: OwnedFd,
    pub lifetime: Lifetime,
    pub level: Level,
}

impl Helpers {
    fn keeper(&mut self, level: Level) -> io::Result<KeeperHandle> {
        let keeper = |socket, lifetime| KeeperHandle {
            socket,
            lifetime,
            level,
        };
        if let Some(spare) = self.spare.take()
            && level == Level::Full
        {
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

    /// Calls `make` to start a process on one end of a new socket pair, and returns the other end.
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
    /// Reaps the helper, so that it leaves no zombie in a container whose PID 1 does not reap.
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
        .env(SPAWNER_VARIABLE, "1")
        .stdin(control.try_clone_to_owned()?)
        .stdout(Stdio::null())
        .spawn()?;
    Ok(Pid::from_raw(child.id() as i32))
}

/// Whether the hook in `sys::entry` is in the executable itself. If not, executing this program
/// again would run its `main`.
fn hook_is_in_executable() -> io::Result<bool> {
    // `startcode` and `endcode` in proc_pid_stat(5).
    let stat = fs::read("/proc/self/stat")?;
    let field = |number| stat_field(&stat, number);
    let code = field(26).unwrap_or(0)..field(27).unwrap_or(0);
    Ok(code.contains(&(entry_address() as u64)))
}
