//! The wall clock, in milliseconds since 1970.

use std::time::{Duration, SystemTime};

pub fn now() -> i64 {
    SystemTime::now()
        .duration_since(SystemTime::UNIX_EPOCH)
        .map_or(0, millis)
}

pub fn millis(time: Duration) -> i64 {
    time.as_millis() as i64
}

/// `time` in milliseconds, rounded down to a whole microsecond.
pub fn precise_millis(time: Duration) -> f64 {
    time.as_micros() as f64 / 1000.0
}

/// `time` as RFC 3339, in UTC. All timestamps have the same length, so they sort as text.
pub fn timestamp(time: i64) -> String {
    const YEAR_9999: i64 = 253_402_300_799_000;
    let time = SystemTime::UNIX_EPOCH + Duration::from_millis(time.clamp(0, YEAR_9999) as u64);
    humantime::format_rfc3339_millis(time).to_string()
}

/// Sleeps until `deadline`, or for ever if there is none.
pub async fn until(deadline: Option<tokio::time::Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
