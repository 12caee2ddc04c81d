//! The spawner: a small process with one thread, which forks every keeper. What it forks inherits
//! neither the supervisor's threads nor its memory.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, PoisonError};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::SigSet;
use nix::sys::stat::{Mode, umask};
use nix::unistd::{self, Pid};
use rustix::process::{PidfdFlags, WaitId, WaitIdOptions, pidfd_open, waitid};

use crate::error::{Error, Step};
use crate::wire::{self, Report};
use crate::{Slot, Spec, keeper, sys};

/// How long dropping a runner waits for its helpers. Only one that is stuck in the kernel needs more.
const EXIT_WAIT_MS: u16 = 2000;

/// The supervisor's handle on a spawner. Clones share it.
///
/// Dropping the last clone, and the last [`Slot`], waits for the helper processes to exit.
#[derive(Clone, Default)]
pub struct Runner(Arc<Mutex<Option<Spawner>>>);

impl Runner {
    /// A runner that starts its spawner when it first needs one, by executing this program again.
    pub fn new() -> Self {
        Self::default()
    }

    /// A runner whose spawner is forked from this process now, which is quicker. Call it at the top
    /// of `main`, while the process is small. If it has threads by then, this is [`Runner::new`].
    pub fn fork() -> Self {
        let forked = Spawner::start(|control| sys::fork(control, serve));
        Self(Arc::new(Mutex::new(forked.ok())))
    }

    /// Starts building a slot, and returns at once. If that fails, its first call says why.
    pub fn open(&self, spec: &Spec) -> Result<Slot, Error> {
        let opened = wire::pair().and_then(|(ours, theirs)| {
            self.hand_over(theirs.as_fd())?;
            drop(theirs);
            Slot::new(self.clone(), ours, spec)
        });
        opened
            .step("start a helper process")
            .map_err(Error::Internal)
    }

    fn hand_over(&self, socket: BorrowedFd) -> io::Result<()> {
        let mut spawner = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let send = |spawner: &Spawner| wire::send(&spawner.control, &(), &[socket]);
        if spawner
            .as_ref()
            .is_some_and(|spawner| send(spawner).is_ok())
        {
            return Ok(());
        }
        // There is none yet, or it was killed.
        send(spawner.insert(Spawner::start(execute_self)?))
    }
}

struct Spawner {
    control: OwnedFd,
    pidfd: OwnedFd,
}

impl Spawner {
    fn start(make: impl FnOnce(BorrowedFd) -> io::Result<Pid>) -> io::Result<Self> {
        let (control, theirs) = wire::pair()?;
        let pid = rustix::process::Pid::from_raw(make(theirs.as_fd())?.as_raw());
        let pidfd = pidfd_open(pid.ok_or(io::ErrorKind::NotFound)?, PidfdFlags::empty())?;
        Ok(Self { control, pidfd })
    }
}

impl Drop for Spawner {
    /// Reaps the spawner, so that it leaves no zombie in a container whose PID 1 reaps none.
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.control, rustix::net::Shutdown::Both);
        let exited = &mut [PollFd::new(self.pidfd.as_fd(), PollFlags::POLLIN)];
        while poll(exited, EXIT_WAIT_MS) == Err(nix::Error::EINTR) {}
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG;
        let _ = waitid(WaitId::PidFd(self.pidfd.as_fd()), options);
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

/// The spawner's whole life. Its stdin is the control socket, where each message brings the socket
/// of a new slot.
pub(crate) fn serve() {
    if detach().is_err() {
        return;
    }
    while let Ok(((), sockets)) = wire::receive(io::stdin()) {
        for socket in sockets {
            if let Err(fault) = sys::fork(socket.as_fd(), keeper::keep).step("fork a keeper") {
                let _ = wire::send(&socket, &Report::Failed(Error::Internal(fault)), &[]);
            }
        }
    }
    // With SIGCHLD ignored, this returns when the last keeper has gone.
    let _ = nix::sys::wait::wait();
}

/// Lets go of everything that came from the supervisor. Signals are for the supervisor to act on:
/// helpers block them all, and exit when their sockets close.
fn detach() -> io::Result<()> {
    SigSet::all().thread_block()?;
    sys::reset_signals();
    sys::ignore_children()?;
    unistd::setsid()?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    unistd::dup2_stdout(&null)?;
    unistd::dup2_stderr(&null)?;
    umask(Mode::from_bits_truncate(0o022));
    std::env::set_current_dir("/")
}
