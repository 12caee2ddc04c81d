//! The signals that ask this process to stop.

use std::ffi::c_int;
use std::io::{self, BufReader, Read};
use std::thread;

use nix::libc;
use sandbox_runner::{catch_signals, has_default_action};

/// These are caught even if they were ignored. A shell ignores SIGINT in each background job, and scripts still stop
/// such a job with it.
const ALWAYS: [c_int; 2] = [libc::SIGINT, libc::SIGTERM];

/// The other named signals that end a process by default. Those that report a fault in the process's own code, such as
/// SIGSEGV, are left out, because it cannot go on after one.
const FATAL: [c_int; 13] = [
    libc::SIGHUP,
    libc::SIGQUIT,
    libc::SIGABRT,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGALRM,
    libc::SIGSTKFLT,
    libc::SIGXCPU,
    libc::SIGXFSZ,
    libc::SIGVTALRM,
    libc::SIGPROF,
    libc::SIGIO,
    libc::SIGPWR,
];

/// Catches each signal that would end this process, and calls `stop` with its number, on a thread of its own. A signal
/// that is ignored, as SIGHUP is under `nohup`, stays so.
pub fn on_fatal(stop: impl FnMut(c_int) + Send + 'static) -> io::Result<()> {
    let fatal = FATAL
        .into_iter()
        .chain(libc::SIGRTMIN()..=libc::SIGRTMAX())
        .filter(|signal| has_default_action(*signal));
    let numbers = BufReader::with_capacity(1, catch_signals(fatal.chain(ALWAYS))?).bytes();
    thread::Builder::new().spawn(move || {
        numbers
            .map_while(Result::ok)
            .map(c_int::from)
            .for_each(stop)
    })?;
    Ok(())
}
