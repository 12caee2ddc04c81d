//! The times of a cron that have had their ticks. Such a time can come again: after a clock is set back, or on another
//! machine whose clock is behind.

use serde::{Deserialize, Serialize};

/// How far back ticks are remembered, in milliseconds. A clock that is set back further was simply wrong.
pub const MEMORY: i64 = 2 * 24 * 3_600_000;
/// A tick that comes sooner than this after the last belongs to a poll, which must not wear the disk out.
const POLL_GAP: i64 = 5 * 60_000;
const MAX_SPANS: usize = 16;

/// Spans of time, each from its first tick to its last, in which no tick was skipped. The latest is last.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(transparent)]
pub struct PastTicks(Vec<(i64, i64)>);

impl PastTicks {
    pub fn contains(&self, time: i64) -> bool {
        self.0
            .iter()
            .any(|(first, last)| (*first..=*last).contains(&time))
    }

    /// Adds the tick at `time`, which comes right after the one at `previous`, if that is known.
    pub fn add(&mut self, time: i64, previous: Option<i64>) {
        match self.0.last_mut() {
            Some((first, last)) if Some(*last) == previous && *last < time => {
                *first = (*first).max(time - MEMORY);
                *last = time;
            }
            _ => self.0.push((time, time)),
        }
        self.0.drain(..self.0.len().saturating_sub(MAX_SPANS));
    }

    /// Whether a tick at `time` would come so soon after the last that it need not be stored before it runs.
    pub fn is_polling(&self, time: i64) -> bool {
        self.0
            .last()
            .is_some_and(|(_, last)| (*last..last + POLL_GAP).contains(&time))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ticks_that_ran_are_known_and_those_that_a_jump_passed_are_not() {
        let mut past = PastTicks::default();
        for (time, previous) in [(10, None), (20, Some(10)), (90, None), (100, Some(90))] {
            past.add(time, previous);
        }
        assert_eq!(
            [0, 10, 20, 30, 80, 90, 100, 110].map(|time| past.contains(time)),
            [false, true, true, false, false, true, true, false]
        );
        assert!(past.is_polling(110) && !past.is_polling(100 + POLL_GAP) && !past.is_polling(30));
        past.add(95 + MEMORY, Some(100));
        assert!(past.contains(100) && !past.contains(90));
    }
}
