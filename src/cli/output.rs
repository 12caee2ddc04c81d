//! Stdout and stderr. Any line may quote a skill, so its control characters are escaped.
//!
//! A command's answer goes through [`Stdout`], which remembers a write that failed, and [`exit_code`] then reports the
//! loss. So no command needs to check its own writes.

use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;

use nix::errno::Errno;
use nix::libc::{PIPE_BUF, SIGPIPE};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::Serialize;

use super::signals::{SIGNALED, Signals};
use crate::base::json;
use crate::base::sync::lock;
use crate::base::text::printable;
use crate::result::{Code, Failure};

pub const TRY_AGAIN: u8 = 3;
/// The exit code for work that may be done, with no answer to show for it.
pub const NO_ANSWER: u8 = 5;
/// After a signal, how long stdout's reader may take nothing before the answer is given up.
const GRACE_MS: u16 = 1000;

/// Why the answer was lost, if it was. It is locked during each write.
static LOSS: Mutex<Option<io::Error>> = Mutex::new(None);

/// Stdout, with no buffer. After one write has failed all do, so that the answer has no hole in it.
pub struct Stdout;

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut loss = lock(&LOSS);
        match &*loss {
            Some(error) => Err(error.kind().into()),
            None => match write_all(io::stdout().as_fd(), bytes, GRACE_MS.into()) {
                Ok(()) => Ok(bytes.len()),
                Err(error) => Err(loss.insert(error).kind().into()),
            },
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn print(text: &str) {
    let _ = Stdout.write_all(text.as_bytes());
}

pub fn print_line(line: &str) {
    print(&(printable(line) + "\n"));
}

pub fn print_json(value: &impl Serialize, pretty: bool) {
    if let Err(error) = json::print(Stdout, value, pretty) {
        set_lost(error);
    }
}

/// Prints one line on stderr, which may be closed.
pub fn eprint_line(line: &str) {
    let line = printable(line) + "\n";
    let _ = write_all(io::stderr().as_fd(), line.as_bytes(), PollTimeout::ZERO);
}

pub fn warn(message: &str) {
    eprint_line(&format!("sandbox: warning: {message}"));
}

/// For a part of the answer that did not go through [`Stdout`].
pub fn set_lost(error: io::Error) {
    lock(&LOSS).get_or_insert(error);
}

/// Whether some of the answer could not be written.
pub fn is_lost() -> bool {
    lock(&LOSS).is_some()
}

/// The code that a command exits with, if its own is `code`. A lost answer is neither a success nor a reason to try
/// again.
pub fn exit_code(code: u8) -> u8 {
    if report_loss() && [0, TRY_AGAIN].contains(&code) {
        NO_ANSWER
    } else {
        code
    }
}

/// The same for `run`, whose codes are its program's. The relay took what the program wrote, so it met no broken pipe
/// itself, and gets the code that one would have given it.
pub fn exit_code_of_program(code: u8) -> u8 {
    if report_loss() && code == 0 {
        SIGNALED + SIGPIPE as u8
    } else {
        code
    }
}

/// Says so if the answer was lost, and returns whether it was.
fn report_loss() -> bool {
    let reason = match LOSS.try_lock().as_deref() {
        Ok(None) => return false,
        // A reader that stops early, as `head` does, needs no message.
        Ok(Some(error)) if error.kind() == ErrorKind::BrokenPipe => return true,
        Ok(Some(error)) => error.to_string(),
        Err(_) => "its reader is stalled".into(),
    };
    eprint_line(&format!("sandbox: cannot write to stdout: {reason}"));
    eprint_line("  The answer is lost. Whatever the command changed stays changed.");
    true
}

pub fn internal(error: io::Error) -> Failure {
    Code::INTERNAL.because(error.to_string())
}

/// Writes to a stream that the parent process may have left non-blocking, as Node does. While signals are caught it
/// writes only as much as cannot block, so that a reader that has stalled does not keep a signal from being seen.
fn write_all(stream: BorrowedFd, mut bytes: &[u8], grace: PollTimeout) -> io::Result<()> {
    while !bytes.is_empty() {
        let mut part = bytes;
        if let Some(signals) = Signals::current() {
            signals.wait_until_ready(stream, PollFlags::POLLOUT, grace)?;
            part = &bytes[..bytes.len().min(PIPE_BUF)];
        }
        match nix::unistd::write(stream, part) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::EINTR) => {}
            Err(Errno::EAGAIN) => {
                let mut streams = [PollFd::new(stream, PollFlags::POLLOUT)];
                let _ = poll(&mut streams, PollTimeout::NONE);
            }
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}
