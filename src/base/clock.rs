//! The machine's clocks.

use std::fs;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, clock_gettime};

/// The wall clock, in milliseconds since 1970. It can jump, so what is stored expires by `Tx::now`.
pub fn now() -> i64 {
    SystemTime::now()
        .duration_since(SystemTime::UNIX_EPOCH)
        .map_or(0, millis)
}

/// The time since [`boot`], which includes the time that the machine was suspended. Nobody can set it.
pub fn uptime() -> Duration {
    clock_gettime(ClockId::Boottime)
        .try_into()
        .unwrap_or_default()
}

/// A name for this boot of the kernel.
pub fn boot_id() -> &'static str {
    static ID: LazyLock<String> = LazyLock::new(|| read_words("/proc/sys/kernel/random/boot_id"));
    &ID
}

/// A name for the origin of [`uptime`]: this boot, and the offsets of this process's time namespace.
pub fn boot() -> &'static str {
    static BOOT: LazyLock<String> =
        LazyLock::new(|| format!("{} {}", boot_id(), read_words("/proc/self/timens_offsets")));
    &BOOT
}

fn read_words(path: &str) -> String {
    let text = fs::read_to_string(path).unwrap_or_default();
    Vec::from_iter(text.split_whitespace()).join(" ")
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
