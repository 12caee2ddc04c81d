//! A rate limit, as a plain function of the time.

use std::time::{Duration, Instant};

use super::units::Rate;

/// It allows a period's worth at once, and then an even flow.
#[derive(Default)]
pub struct RateLimiter {
    /// When all that it has allowed would be done, had it come evenly.
    caught_up: Option<Instant>,
}

impl RateLimiter {
    /// Whether a new one would do the same.
    pub fn is_idle(&self, now: Instant) -> bool {
        self.caught_up.is_none_or(|then| then <= now)
    }

    /// An error says how long until there is room.
    pub fn admit(&mut self, rate: Rate, now: Instant) -> Result<(), Duration> {
        let next = self.caught_up.map_or(now, |then| then.max(now)) + rate.period / rate.count;
        match (next - now).saturating_sub(rate.period) {
            Duration::ZERO => self.caught_up = Some(next),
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
    let mut pace = RateLimiter::default();
    let mut now = start;
    let mut allowed = 0;
                for gap in gaps {
                    now += Duration::from_millis(gap);
                    if let Err(wait) = pace.admit(rate, now) {
                        prop_assert!(allowed >= 10);
                        now += wait;
                        prop_assert_eq!(pace.admit(rate, now), Ok(()));
                    }
                    allowed += 1;
                    prop_assert!(allowed <= 10 + (now - start).as_millis() / 100);
                }
            }
        }
}
