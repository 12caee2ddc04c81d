//! A machine's clocks, for tests.

use super::steady::Reading;

pub const HOUR: i64 = 3_600_000;
pub const DAY: i64 = 24 * HOUR;
pub const YEAR: i64 = 365 * DAY;

pub struct Machine {
    /// The real time, which no clock of the machine need show.
    pub time: i64,
    boots: u32,
    uptime: i64,
    clock_error: i64,
}

impl Machine {
    pub fn new() -> Self {
        Self {
            time: 57 * YEAR,
            boots: 0,
            uptime: 100 * DAY,
            clock_error: 0,
        }
    }

    pub fn run(&mut self, time: i64) {
        self.time += time;
        self.uptime += time;
    }

    pub fn reboot(&mut self, downtime: i64) {
        self.time += downtime;
        self.boots += 1;
        self.uptime = 0;
    }

    /// Puts the wall clock this far ahead of the real time.
    pub fn set_clock_error(&mut self, error: i64) {
        self.clock_error = error;
    }

    pub fn reading(&self) -> Reading {
        Reading {
            boot: self.boots.to_string(),
            uptime: self.uptime,
            wall: self.time + self.clock_error,
            since_other_boot: self.uptime,
        }
    }
}
