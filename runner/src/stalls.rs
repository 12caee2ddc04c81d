//! Measures the time for which the supervisor did not run, because it was stopped or kept waiting.
//! A program that needs it for the network could do nothing then.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{Instant, sleep};

const TICK: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub struct Stalls {
    last_tick: Instant,
    until_then: Duration,
}

impl Stalls {
    pub fn new() -> Self {
        Self {
            last_tick: Instant::now(),
            until_then: Duration::ZERO,
        }
    }

    /// Time in which this is not polled counts as a stall.
    pub async fn watch(&mut self) -> Infallible {
        loop {
            sleep(TICK).await;
            self.tick();
        }
    }

    pub fn total(mut self) -> Duration {
        self.tick();
        self.until_then
    }

    fn tick(&mut self) {
        let now = Instant::now();
        self.until_then += (now - self.last_tick).saturating_sub(TICK);
        self.last_tick = now;
    }
}
