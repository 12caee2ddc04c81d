//! The signals that ask this process to stop.

use std::ffi::c_int;
use std::{fs, io, thread};

use nix::libc;
use signal_hook::iterator::Signals;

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
    let harmless = ignored_or_handled();
    let fatal = FATAL
        .into_iter()
        .chain(libc::SIGRTMIN()..=libc::SIGRTMAX())
        .filter(|signal| harmless & (1 << (signal - 1)) == 0);
    let mut signals = Signals::new(fatal.chain(ALWAYS))?;
    thread::Builder::new().spawn(move || signals.forever().for_each(stop))?;
    Ok(())
}

/// A mask in which signal 1 is the lowest bit.
fn ignored_or_handled() -> u128 {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    status
        .lines()
        .filter_map(|line| {
            line.strip_prefix("SigIgn:")
                .or(line.strip_prefix("SigCgt:"))
        })
        .filter_map(|mask| u128::from_str_radix(mask.trim(), 16).ok())
        .fold(0, |all, mask| all | mask)
}
