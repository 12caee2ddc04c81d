//! Tells cheaply that a call's processes have not run since the last sample. They can then have used
//! nothing more, so the sample need not be repeated. A server may have hundreds of calls that sleep.

use std::time::{Duration, Instant};

use nix::time::ClockId;

use super::process::Process;

/// A full sample is taken this often anyway, in case the last one missed a process.
const MAX_REST: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Rest {
    /// The CPU time of the reaped processes at the last sample, and each live one's clock and time.
    reaped: Duration,
    clocks: Vec<(ClockId, Duration)>,
    /// When that sample was, if it found the processes at rest.
    since: Option<Instant>,
}

impl Rest {
    /// Records a full sample. Only two in a row that agree show rest, because a process can fork
    /// after it was listed and before its clock is read.
    pub fn record(
        &mut self,
        reaped: Duration,
        processes: &[Process],
        is_runnable: impl FnOnce() -> bool,
    ) {
        let clocks = processes.iter().map(|one| (one.clock, one.cpu.own));
        let clocks: Vec<_> = clocks.collect();
        let is_unchanged = !clocks.is_empty() && clocks == self.clocks && reaped == self.reaped;
        *self = Self {
            since: (is_unchanged && !is_runnable()).then(Instant::now),
            reaped,
            clocks,
        };
    }

    /// Whether the last sample still holds.
    pub fn goes_on(&self, reaped: Duration) -> bool {
        let is_unchanged =
            |(clock, time): &(ClockId, Duration)| clock.now().map(Duration::from) == Ok(*time);
        self.since.is_some_and(|since| since.elapsed() < MAX_REST)
            && reaped == self.reaped
            && self.clocks.iter().all(is_unchanged)
    }
}
