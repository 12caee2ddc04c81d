//! The store's own clock, which follows no jump of the wall clock.
//!
//! While a machine runs, the clock advances by the kernel's time since boot, which nobody can set. Only the wall clock
//! knows for how long the machine was off. That time is unconfirmed until the wall clock has kept to it for a while, so
//! the clock gives two bounds and not one time.

use serde::{Deserialize, Serialize};

const MINUTE: i64 = 60_000;
/// A smaller disagreement of two clocks is only the time between reading them.
const JITTER: i64 = 2000;
/// The stored clock is brought up to date this often. A shutdown loses the time since then.
const SAVE_INTERVAL: i64 = MINUTE;
/// The least time for which the wall clock must keep to a downtime. NTP corrects a clock well within it.
pub const SETTLE_TIME: i64 = 10 * MINUTE;
/// A long downtime takes this fraction of its length to confirm.
const CONFIRMATION_DIVISOR: i64 = 64;
/// A longer downtime is taken for a wrong clock, unless the one before it was as long.
const MAX_USUAL_DOWNTIME: i64 = 31 * 24 * 60 * MINUTE;
const MAX_OTHER_BOOTS: usize = 32;

/// What the clocks of a machine say at one moment. All times are in milliseconds.
#[derive(Clone, Debug)]
pub struct Reading {
    /// Two readings with the same `boot` have the same origin of `uptime`.
    pub boot: String,
    pub uptime: i64,
    pub wall: i64,
    /// How much time may be taken as certain since a reading of another boot.
    pub since_other_boot: i64,
}

/// The present. `earliest` and `latest` bound it on the store's clock, and are equal unless a downtime is unconfirmed.
///
/// What must last *at least* a time gets its expiry from `latest`, and has expired once `earliest` is past that. What
/// must last *at most* a time is checked with [`Now::is_within`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Now {
    /// Milliseconds since 1970, by the wall clock. On PostgreSQL it is the database server's.
    pub wall: i64,
    pub earliest: i64,
    pub latest: i64,
}

impl Now {
    /// Whether both clocks agree that a period is not over. It is `wall` by the wall clock, and ends at `deadline` by
    /// the store's. A wall clock that is before the period cannot say how much of it has passed.
    pub fn is_within(self, wall: std::ops::Range<i64>, deadline: i64) -> bool {
        (wall.start - MINUTE..wall.end).contains(&self.wall) && self.latest < deadline
    }
}

/// The store's clock at the last reading that was saved.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct SteadyClock {
    #[serde(rename = "boot")]
    boot: String,
    #[serde(rename = "uptime")]
    uptime: i64,
    #[serde(rename = "wall")]
    wall: i64,
    /// The time that is certain.
    #[serde(rename = "time")]
    time: i64,
    /// Downtime that only the wall clock vouches for so far.
    #[serde(rename = "unconfirmed")]
    unconfirmed: i64,
    /// The `latest` time at which that downtime is confirmed.
    #[serde(rename = "confirmed_at")]
    confirmed_at: i64,
    /// Whether the wall clock has gone back. Its next jump forward is then a correction, and no downtime.
    #[serde(rename = "went_back")]
    went_back: bool,
    /// Whether the last downtime was longer than [`MAX_USUAL_DOWNTIME`].
    #[serde(rename = "was_long")]
    was_long: bool,
    /// The last `boot`, `uptime` and `time` of each other machine, newest first. A node that has stayed up knows how much
    /// time has passed, whichever node saved the clock last.
    #[serde(rename = "other_boots", default)]
    other_boots: Vec<(String, i64, i64)>,
}

impl SteadyClock {
    /// The clock of a store that has had none, and was last used at the wall clock's time `last_used`.
    pub fn start(last_used: i64, reading: &Reading) -> Self {
        let then = Self {
            wall: last_used,
            time: last_used,
            ..Self::default()
        };
        // That use may have been in this boot, so the uptime proves nothing.
        then.advance(&Reading {
            since_other_boot: SETTLE_TIME,
            ..reading.clone()
        })
    }

    pub fn now(&self) -> Now {
        Now {
            wall: self.wall,
            earliest: self.time,
            latest: self.time + self.unconfirmed,
        }
    }

    pub fn advance(&self, reading: &Reading) -> Self {
        let by_wall = reading.wall - self.wall;
        let mut boots = self.other_boots.clone();
        boots.insert(0, (self.boot.clone(), self.uptime, self.time));
        let own = boots
            .iter()
            .find(|(boot, uptime, _)| *boot == reading.boot && reading.uptime >= *uptime);
        let is_same_boot = own.is_some();
        let passed = match own {
            Some((_, uptime, time)) => (time + reading.uptime - uptime - self.time).max(0),
            // The store may have come from a machine whose uptime says nothing about this one's.
            None => reading.since_other_boot.min(by_wall.abs()),
        };
        boots.retain(|(boot, ..)| *boot != reading.boot);
        boots.truncate(MAX_OTHER_BOOTS);
        let mut next = Self {
            boot: reading.boot.clone(),
            uptime: reading.uptime,
            wall: reading.wall,
            time: self.time + passed,
            other_boots: boots,
            ..*self
        };
        let jump = by_wall - passed;
        let mut downtime = 0;
        if jump < -JITTER {
            // The wall clock takes back the downtime that it had claimed.
            next.unconfirmed = (self.unconfirmed + jump).max(0);
            next.went_back |= jump < -SETTLE_TIME;
        } else if self.went_back && jump > SETTLE_TIME {
            next.went_back = false;
            next.was_long = false;
        } else if jump > JITTER && !is_same_boot {
            next.was_long = jump > MAX_USUAL_DOWNTIME;
            if !next.was_long || self.was_long {
                downtime = jump;
            }
        }
        next.add_downtime(downtime);
        next
    }

    /// Whether this clock says more than a later reading could work out from `stored`.
    pub fn is_worth_saving(&self, stored: &Self) -> bool {
        let passed = self.time - stored.time;
        passed >= SAVE_INTERVAL
            || (self.wall - stored.wall - passed).abs() > JITTER
            || self.unconfirmed != stored.unconfirmed
    }

    /// Confirms the earlier downtime if that is due, and then begins to wait for this one.
    fn add_downtime(&mut self, downtime: i64) {
        let latest = self.now().latest + downtime;
        if latest >= self.confirmed_at || self.unconfirmed == 0 {
            self.time += std::mem::take(&mut self.unconfirmed);
            self.confirmed_at = 0;
        }
        if downtime > 0 {
            self.unconfirmed += downtime;
            let wait = SETTLE_TIME.max(downtime / CONFIRMATION_DIVISOR);
            self.confirmed_at = self.confirmed_at.max(latest + wait);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::time::simulated::{DAY, HOUR, Machine, YEAR};

    /// A store's clock on a simulated machine.
    struct Watched {
        machine: Machine,
        stored: SteadyClock,
        began: i64,
    }

    impl Watched {
        fn on(machine: Machine) -> Self {
            let reading = machine.reading();
            Self {
                stored: SteadyClock::start(reading.wall, &reading),
                began: reading.wall,
                machine,
            }
        }

        fn new() -> Self {
            Self::on(Machine::new())
        }

        /// One write. Returns the two bounds of the time since the store was made.
        fn look(&mut self) -> [i64; 2] {
            let clock = self.stored.advance(&self.machine.reading());
            let now = clock.now();
            if clock.is_worth_saving(&self.stored) {
                self.stored = clock;
            }
            [now.earliest - self.began, now.latest - self.began]
        }
    }

    #[test]
    fn no_jump_counts_while_two_nodes_take_turns() {
        let mut machine = Machine::new();
        let mut clock = SteadyClock::start(machine.time, &machine.reading());
        for turn in 0..100 {
            machine.run(2 * MINUTE);
            machine.set_clock_error(if turn > 10 { DAY } else { 0 });
            let mut reading = machine.reading();
            reading.boot = format!("node {}", turn % 2);
            reading.uptime += turn % 2 * HOUR;
            reading.since_other_boot = SETTLE_TIME;
            clock = clock.advance(&reading);
            let now = clock.now();
            assert_eq!([now.earliest, now.latest], [machine.time; 2], "{turn}");
        }
    }

    #[test]
    fn no_jump_counts_while_the_machine_runs() {
        let mut store = Watched::new();
        let errors = [2 * YEAR, 0, 3 * DAY, 3 * DAY, -50 * YEAR, -HOUR, 0];
        for (hours, error) in (1..).zip(errors) {
            store.machine.run(HOUR);
            store.machine.set_clock_error(error);
            assert_eq!(store.look(), [hours * HOUR; 2]);
        }
    }

    #[test]
    fn a_boot_with_a_wrong_clock_adds_no_more_than_its_uptime() {
        for error in [2 * YEAR, 3 * DAY, -3 * DAY, -50 * YEAR] {
            for is_corrected_by_a_reboot in [false, true] {
                let mut store = Watched::new();
                store.machine.reboot(0);
                store.machine.set_clock_error(error);
                store.machine.run(MINUTE);
                assert_eq!(store.look()[0], MINUTE, "{error}");
                if is_corrected_by_a_reboot {
                    store.machine.reboot(0);
                }
                store.machine.set_clock_error(0);
                store.machine.run(HOUR);
                store.look();
                store.machine.run(DAY);
                assert_eq!(store.look(), [MINUTE + HOUR + DAY; 2], "{error}");
            }
        }
    }

    #[test]
    fn a_store_that_was_made_in_1970_does_not_age_when_the_clock_is_right() {
        let mut machine = Machine::new();
        machine.set_clock_error(-machine.reading().wall);
        let mut store = Watched::on(machine);
        store.machine.reboot(0);
        store.machine.set_clock_error(0);
        for days in 1..400 {
            store.machine.run(DAY);
            assert_eq!(store.look(), [days * DAY; 2]);
        }
    }

    #[test]
    fn a_night_counts_once_the_clock_has_kept_to_it() {
        let mut store = Watched::new();
        store.machine.reboot(16 * HOUR);
        assert_eq!(store.look(), [0, 16 * HOUR]);
        store.machine.run(14 * MINUTE);
        assert_eq!(store.look()[0], 14 * MINUTE);
        store.machine.run(MINUTE);
        assert_eq!(store.look(), [16 * HOUR + 15 * MINUTE; 2]);
    }

    #[test]
    fn one_command_in_each_boot_confirms_the_downtime_before_it() {
        for (downtime, lost) in [(7 * DAY, 0), (90 * DAY, 1)] {
            let mut store = Watched::new();
            for boots in 1..10 {
                store.machine.reboot(downtime);
                let counted = [(boots - 1 - lost).max(0), boots - lost];
                assert_eq!(store.look(), counted.map(|count| count * downtime));
            }
        }
    }
}
