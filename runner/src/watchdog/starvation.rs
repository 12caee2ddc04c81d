//! Measures the time that a busy host took from a call.
//!
//! That is time in which the call had a thread that could run, and none that did. The call's own
//! processes cannot cause it, because while they compete for a core, one of them has it.

use std::time::{Duration, Instant};

/// The shortest time between two looks. A look may have to read the state of every thread.
const WINDOW: Duration = Duration::from_millis(40);

pub struct Starvation {
    /// When the last look was, the call's CPU time then, and whether a thread could run.
    since: Instant,
    cpu: Duration,
    was_runnable: bool,
    /// How long init itself has overslept since then, as when the whole host was paused.
    overslept: Duration,
    pub lost: Duration,
}

impl Starvation {
    pub fn new(since: Instant, cpu: Duration) -> Self {
        Self {
            since,
            cpu,
            was_runnable: true,
            overslept: Duration::ZERO,
            lost: Duration::ZERO,
        }
    }

    /// Records a sample that was `late` by so much. `cpu` is the call's CPU time so far.
    pub fn record(
        &mut self,
        now: Instant,
        late: Duration,
        cpu: Duration,
        is_runnable: impl FnOnce() -> bool,
    ) {
        // Less than that is ordinary scheduling, and costs a sleeping program nothing.
        if late >= WINDOW {
            self.overslept += late;
        }
        let passed = now.saturating_duration_since(self.since);
        if passed < WINDOW {
            return;
        }
        let is_runnable = is_runnable();
        let wanted = if self.was_runnable && is_runnable {
            passed
        } else {
            self.overslept
        };
        *self = Self {
            was_runnable: is_runnable,
            lost: self.lost + wanted.saturating_sub(cpu.saturating_sub(self.cpu)),
            ..Self::new(now, cpu)
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The time lost in ten windows, in each of which the call uses `percent` of a core.
    fn lost(percent: u32, is_runnable: bool, late: Duration) -> Duration {
        let start = Instant::now();
        let mut starvation = Starvation::new(start, Duration::ZERO);
        for step in 1..=10 {
            let cpu = WINDOW * step * percent / 100;
            starvation.record(start + WINDOW * step, late, cpu, || is_runnable);
        }
        starvation.lost
    }

    #[test]
    fn only_waiting_for_others_is_lost_time() {
        let on_time = Duration::ZERO;
        assert_eq!(lost(10, true, on_time), WINDOW * 9);
        assert_eq!(lost(0, false, WINDOW), WINDOW * 10);
        assert_eq!(lost(0, false, WINDOW / 2), Duration::ZERO);
        // Asleep, busy on one core with any number of processes, and busy on two.
        for (percent, is_runnable) in [(0, false), (100, true), (200, true)] {
            assert_eq!(lost(percent, is_runnable, on_time), Duration::ZERO);
        }
    }
}
