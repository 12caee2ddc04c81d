//! A flag's value that is a length of time.

use std::time::Duration;

use crate::base::units::Unit;

/// Parses a time such as `30d`, which must not be zero.
pub fn period(written: &str) -> Result<Duration, String> {
    match Unit::Time.parse(written)? {
        0 => Err("it must be at least 1ms".into()),
        millis => Ok(Duration::from_millis(millis)),
    }
}
