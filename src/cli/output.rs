//! Lines on stdout and stderr. Any line may quote a skill, so its control characters are escaped.

use std::io::{self, Write};

use crate::base::text::printable;
use crate::result::{Code, Failure};

/// Prints one line on stdout, which may be closed.
pub fn print_line(line: &str) {
    let _ = writeln!(io::stdout(), "{}", printable(line));
}

/// Prints one line on stderr, which may be closed.
pub fn eprint_line(line: &str) {
    let _ = writeln!(io::stderr(), "{}", printable(line));
}

pub fn warn(message: &str) {
    eprint_line(&format!("sandbox: warning: {message}"));
}

/// A reader that stops early, as `head` does, is not a failure.
pub fn ignore_broken_pipe(written: io::Result<()>) -> Result<(), Failure> {
    match written {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(internal(error)),
        _ => Ok(()),
    }
}

pub fn internal(error: io::Error) -> Failure {
    Code::INTERNAL.because(error.to_string())
}
