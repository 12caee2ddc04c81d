//! Turns signals into bytes in a pipe.

use std::ffi::c_int;
use std::io::{self, PipeReader};
use std::os::fd::IntoRawFd;
use std::sync::atomic::{AtomicI32, Ordering};
use std::{mem, ptr};

use nix::errno::Errno;

use super::errno::check;

/// The end of the pipe that the handler writes to. It is never closed.
static WRITER: AtomicI32 = AtomicI32::new(-1);

/// Catches each of `signals` for the rest of this process's life. The pipe gets a byte with the
/// number of each that comes. Only the first call succeeds.
///
/// `signal-hook` copies its whole table for each signal that it adds, which for fifty signals takes
/// a measurable part of a command.
pub fn catch_signals(signals: impl Iterator<Item = c_int>) -> io::Result<PipeReader> {
    let (reader, writer) = io::pipe()?;
    rustix::io::ioctl_fionbio(&writer, true)?;
    WRITER
        .compare_exchange(-1, writer.into_raw_fd(), Ordering::SeqCst, Ordering::SeqCst)
        .map_err(|_| io::ErrorKind::AlreadyExists)?;
    let mut action = default_action();
    action.sa_sigaction = on_signal as extern "C" fn(c_int) as usize;
    action.sa_flags = libc::SA_RESTART;
    for signal in signals {
        // SAFETY: the handler does only what is safe in a signal's context.
        check(unsafe { libc::sigaction(signal, &action, ptr::null_mut()) })?;
    }
    Ok(reader)
}

/// Whether `signal` is neither ignored nor handled.
pub fn has_default_action(signal: c_int) -> bool {
    let mut action = default_action();
    // SAFETY: with no new action, the call only writes the old one to `action`.
    let failed = unsafe { libc::sigaction(signal, ptr::null(), &mut action) };
    failed == 0 && action.sa_sigaction == libc::SIG_DFL
}

fn default_action() -> libc::sigaction {
    // SAFETY: the struct has only integers and an optional function, so all zeros is valid.
    unsafe { mem::zeroed() }
}

extern "C" fn on_signal(signal: c_int) {
    let errno = Errno::last_raw();
    let number = signal as u8;
    // SAFETY: `write` is safe in a signal's context, and reads only the one byte of `number`.
    unsafe { libc::write(WRITER.load(Ordering::SeqCst), (&raw const number).cast(), 1) };
    Errno::set_raw(errno);
}
