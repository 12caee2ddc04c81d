//! The C convention for reporting an error.

use std::io;

/// Turns the C convention, -1 and `errno`, into a `Result`.
pub(super) fn check(result: impl Into<i64>) -> io::Result<i64> {
    match result.into() {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}
