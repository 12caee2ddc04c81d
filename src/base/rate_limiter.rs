//! A rate limit, as a plain function of the time.

use std::time::{Duration, Instant};

use super::units::Rate;

/// Allows a burst of one period's requests, and then an even flow. This is the generic cell rate algorithm.
#[derive(Default)]
pub struct RateLimiter {
    /// When the requests admitted so far would all have been made, had they come evenly at the rate.
    idle_at: Option<Instant>,
}

impl RateLimiter {
    /// Whether this limiter would behave as a new one does, and so can be dropped.
    pub fn is_idle(&self, now: Instant) -> bool {
        self.idle_at.is_none_or(|then| then <= now)
    }

    /// Admits one request, or returns how long to wait until one would be admitted.
    pub fn admit(&mut self, rate: Rate, now: Instant) -> Result<(), Duration> {
        let next = self.idle_at.map_or(now, |then| then.max(now)) + rate.period / rate.count;
        match (next - now).saturating_sub(rate.period) {
            Duration::ZERO => self.idle_at = Some(next),
            wait => return Err(wait),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn it_allows_a_burst_and_the_rate_and_its_wait_is_enough(gaps in prop::collection::vec(0..150u64, 1..100)) {
            let rate = Rate::try_from("10/s".to_owned()).unwrap();
            let start = Instant::now();
            let mut limiter = RateLimiter::default();
            let mut now = start;
            let mut allowed = 0;
            for gap in gaps {
                now += Duration::from_millis(gap);
                if let Err(wait) = limiter.admit(rate, now) {
                    prop_assert!(allowed >= 10);
                    now += wait;
                    prop_assert_eq!(limiter.admit(rate, now), Ok(()));
                }
                allowed += 1;
                prop_assert!(allowed <= 10 + (now - start).as_millis() / 100);
            }
        }
    }
}
