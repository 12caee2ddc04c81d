//! The spawner: a small process with one thread, which forks the keepers. So they inherit neither
//! the supervisor's threads nor its memory.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use nix::sys::signal::SigSet;
use nix::sys::stat::{Mode, umask};
use nix::unistd;

use crate::affinity::CpuAffinity;
use crate::error::{Error, Step};
use crate::level::Level;
use crate::wire::{self, Lifetime, Report};
use crate::{keeper, sys};

/// The spawner's main function. Its stdin is the control socket, where each message brings the
/// level and the socket of a new slot.
pub(crate) fn serve() {
    if detach().and_then(|()| sys::ignore_children()).is_err() {
        return;
    }
    while let Ok((level, sockets)) = wire::receive(io::stdin()) {
        for socket in sockets {
            let keep = move || keeper::run(level, Lifetime::UntilClosed, CpuAffinity::default());
            if let Err(fault) = sys::fork(socket.as_fd(), keep).step("fork a keeper") {
                let _ = wire::send(&socket, &Report::Failed(Error::Internal(fault)), &[]);
            }
        }
    }
    // With SIGCHLD ignored, this returns when the last keeper has gone.
    let _ = nix::sys::wait::wait();
}

/// The main function of a keeper that the supervisor forked directly, with no spawner.
pub(crate) fn run_forked_keeper(affinity: CpuAffinity) {
    if detach().is_ok() {
        keeper::run(Level::Full, Lifetime::OneCall, affinity);
    }
}

/// Leaves the supervisor's session, output, umask and working folder. Signals are for the
/// supervisor to act on: helpers block them all, and exit when their sockets close.
fn detach() -> io::Result<()> {
    SigSet::all().thread_block()?;
    unistd::setsid()?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    unistd::dup2_stdout(&null)?;
    unistd::dup2_stderr(&null)?;
    umask(Mode::from_bits_truncate(0o022));
    std::env::set_current_dir("/")
}
