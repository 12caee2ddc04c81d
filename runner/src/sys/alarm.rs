//! Cuts short any system call that waits, while init works on a socket that it shares with the
//! program. The program could otherwise make a `connect` or a `close` of init's block, and so stop
//! the watchdog.

use std::ffi::c_int;
use std::{io, ptr};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use super::errno::check;

const PERIOD_MICROS: i64 = 2000;

/// While this exists, a system call that waits fails with `EINTR` after a moment. Only for init, and
/// only once its program has started.
pub struct Alarm(());

impl Alarm {
    pub fn start() -> io::Result<Self> {
        extern "C" fn interrupt(_: c_int) {}

        let handler = SigHandler::Handler(interrupt);
        let action = SigAction::new(handler, SaFlags::empty(), SigSet::empty());
        // SAFETY: the handler does nothing, so it can run at any point.
        unsafe { sigaction(Signal::SIGALRM, &action) }?;
        let alarm = Self(());
        SigSet::from(Signal::SIGALRM).thread_unblock()?;
        set_period(PERIOD_MICROS)?;
        Ok(alarm)
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        let _ = set_period(0);
        // In a PID namespace the program can send init this signal too.
        let _ = SigSet::from(Signal::SIGALRM).thread_block();
    }
}

fn set_period(micros: i64) -> io::Result<()> {
    let period = libc::timeval {
        tv_sec: 0,
        tv_usec: micros,
    };
    let timer = libc::itimerval {
        it_interval: period,
        it_value: period,
    };
    let none = ptr::null_mut::<libc::itimerval>();
    // SAFETY: the kernel reads `timer`, and is given no place to write the old one.
    check(unsafe { libc::syscall(libc::SYS_setitimer, libc::ITIMER_REAL, &timer, none) }).map(drop)
}
