//! When a schedule's ticks are due. Times are in milliseconds.

use crate::base::clock;
use crate::config::schedules::Calendar;

/// A cron tick that is later than this is skipped. What was meant for six in the morning may be wrong at noon.
const MAX_LATE: i64 = 5 * 60_000;
/// The most cron ticks that are counted after one jump of the clock.
const MAX_COUNTED: u64 = 1000;

/// One moment on both clocks.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    pub wall: i64,
    pub uptime: i64,
}

pub enum Timetable {
    /// It follows the uptime, which nobody can set.
    Interval { period: i64, next: i64 },
    /// It follows the wall clock. `seen` is the last time that it was shown.
    Cron {
        calendar: Box<Calendar>,
        next: Option<i64>,
        seen: i64,
    },
}

/// The ticks that have come due since the last look.
#[derive(Debug, Default, PartialEq)]
pub struct Due {
    pub count: u64,
    /// The time of the last of them on the timetable's clock, unless it is too late to run it.
    pub runnable: Option<i64>,
}

impl Moment {
    pub fn now() -> Self {
        Self {
            wall: clock::now(),
            uptime: clock::millis(clock::uptime()),
        }
    }
}

impl Timetable {
    /// Its ticks are whole periods away from `anchor`, a time on the wall clock.
    pub fn interval(period: i64, anchor: i64, now: Moment) -> Self {
        let next = now.uptime + (anchor - now.wall).rem_euclid(period);
        Self::Interval { period, next }
    }

    pub fn cron(calendar: Calendar, now: Moment) -> Self {
        Self::Cron {
            next: calendar.next_after(now.wall),
            seen: now.wall,
            calendar: Box::new(calendar),
        }
    }

    /// `None` if there will be no more ticks.
    pub fn time_to_next(&self, now: Moment) -> Option<i64> {
        match self {
            Self::Interval { next, .. } => Some(next - now.uptime),
            Self::Cron { next, .. } => Some((*next)? - now.wall),
        }
    }

    /// Moves past every tick that is due. After the wall clock has gone back, a cron's times come due again.
    pub fn advance(&mut self, now: Moment) -> Due {
        match self {
            Self::Interval { next, .. } if now.uptime < *next => Due::default(),
            Self::Interval { period, next } => {
                let count = (now.uptime - *next) / *period + 1;
                *next += count * *period;
                Due {
                    count: count as u64,
                    runnable: Some(*next - *period),
                }
            }
            Self::Cron {
                calendar,
                next,
                seen,
            } => {
                if now.wall < std::mem::replace(seen, now.wall) {
                    *next = calendar.next_after(now.wall);
                }
                let mut due = Due::default();
                while let Some(time) = next.filter(|time| *time <= now.wall) {
                    due.count += 1;
                    due.runnable = (now.wall - time <= MAX_LATE).then_some(time);
                    let counted_to = match due.count {
                        ..MAX_COUNTED => time,
                        _ => time.max(now.wall - MAX_LATE),
                    };
                    *next = calendar.next_after(counted_to);
                }
                due
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const MINUTE: i64 = 60_000;

    fn at(time: &str) -> Moment {
        let wall = time.parse::<jiff::Timestamp>().unwrap().as_millisecond();
        Moment { wall, uptime: 0 }
    }

    fn cron(expression: &str, zone: Option<&str>, start: &str) -> Timetable {
        Timetable::cron(Calendar::new(expression, zone).unwrap(), at(start))
    }

    /// The ticks of the two days from `start`, in UTC.
    fn ticks_in_oslo(expression: &str, start: &str) -> Vec<String> {
        let mut timetable = cron(expression, Some("Europe/Oslo"), start);
        let minutes = (1..2 * 24 * 60).map(|minute| at(start).wall + minute * MINUTE);
        let ticks =
            minutes.filter_map(|wall| timetable.advance(Moment { wall, uptime: 0 }).runnable);
        ticks
            .map(|time| clock::timestamp(time)[8..16].into())
            .collect()
    }

    #[test]
    fn a_time_of_day_runs_once_on_the_days_when_summer_time_begins_and_ends() {
        assert_eq!(
            ticks_in_oslo("30 2 * * *", "2027-03-27T12:00Z"),
            ["28T01:00", "29T00:30"]
        );
        assert_eq!(
            ticks_in_oslo("30 2 * * *", "2027-10-30T12:00Z"),
            ["31T00:30", "01T01:30"]
        );
        assert_eq!(
            ticks_in_oslo("30 2,14 * * *", "2027-10-30T13:00Z"),
            ["31T00:30", "31T13:30", "01T01:30"]
        );
        // Both half past twos are whole hours apart from the others.
        assert_eq!(ticks_in_oslo("30 * * * *", "2027-10-30T12:00Z").len(), 48);
    }

    #[test]
    fn a_jump_forward_runs_one_cron_tick_at_most_and_only_a_recent_one() {
        let mut minutely = cron("* * * * *", None, "1970-01-01T00:00:30Z");
        let due = minutely.advance(at("2027-01-04T10:00:20Z"));
        assert_eq!(due.runnable, Some(at("2027-01-04T10:00Z").wall));
        assert_eq!(minutely.advance(at("2027-01-04T10:00:59Z")), Due::default());

        let mut daily = cron("0 6 * * *", None, "2027-01-01T00:00Z");
        let skipped = Due {
            count: 4,
            runnable: None,
        };
        assert_eq!(daily.advance(at("2027-01-04T12:00Z")), skipped);
    }

    #[test]
    fn a_cron_goes_on_after_a_clock_that_was_far_ahead_is_corrected() {
        let mut daily = cron("0 6 * * *", None, "2099-01-01T00:00Z");
        assert_eq!(daily.advance(at("2027-01-04T05:00Z")), Due::default());
        assert_eq!(
            daily.time_to_next(at("2027-01-04T05:00Z")),
            Some(60 * MINUTE)
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn an_interval_keeps_its_phase_and_its_count_whatever_the_wall_clock_does(
            period in 10..5000i64,
            anchor in -100_000..100_000i64,
            steps in prop::collection::vec((0..12_000i64, -10_000_000..10_000_000i64), 1..50),
        ) {
            let mut now = Moment { wall: 0, uptime: 0 };
            let mut timetable = Timetable::interval(period, anchor, now);
            let first = anchor.rem_euclid(period);
            let mut total = 0;
            for (passed, jump) in steps {
                now = Moment { wall: now.wall + passed + jump, uptime: now.uptime + passed };
                let due = timetable.advance(now);
                total += due.count as i64;
                prop_assert_eq!(total, (now.uptime - first).div_euclid(period) + 1);
                prop_assert_eq!(due.runnable, (due.count > 0).then_some(first + (total - 1) * period));
                prop_assert_eq!(timetable.time_to_next(now), Some(first + total * period - now.uptime));
            }
        }
    }
}
