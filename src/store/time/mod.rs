//! The time by which everything in the store expires.

#[cfg(test)]
pub mod simulated;
mod steady;
mod stored;

pub use steady::{Now, Reading};

use crate::base::clock;

/// Where a store gets its readings. Only tests use another than [`read_clocks`].
pub type Clocks = fn() -> Reading;

pub fn read_clocks() -> Reading {
    let uptime = clock::millis(clock::uptime());
    Reading {
        boot: clock::boot().into(),
        uptime,
        wall: clock::now(),
        since_other_boot: uptime,
    }
}
