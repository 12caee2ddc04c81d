//! A circuit breaker, as a plain function of the time.

use std::time::{Duration, Instant};

use crate::config::clients::BreakerConfig;

#[derive(Default)]
pub struct Breaker {
    failures: u32,
    open_until: Option<Instant>,
}

impl Breaker {
    /// Once its wait is over, an open breaker lets one request through. The error is the time until then.
    pub fn admit(&mut self, rules: BreakerConfig, now: Instant) -> Result<(), Duration> {
        match &mut self.open_until {
            Some(until) if now < *until => return Err(*until - now),
            Some(until) => *until = now + rules.wait,
            None => {}
        }
        Ok(())
    }

    pub fn record(&mut self, failed: bool, rules: BreakerConfig, now: Instant) {
        self.failures = if failed {
            self.failures.saturating_add(1)
        } else {
            0
        };
        self.open_until = (self.failures >= rules.failures).then(|| now + rules.wait);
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
        fn it_is_open_exactly_for_a_wait_after_failures_in_a_row(steps in prop::collection::vec((0..8u64, any::<bool>()), 0..60)) {
            let rules = BreakerConfig { failures: 2, wait: Duration::from_secs(10) };
            let mut breaker = Breaker::default();
            let mut now = Instant::now();
            let mut sent = Vec::new();
            for (seconds, fails) in steps {
                now += Duration::from_secs(seconds);
                let is_open = matches!(sent[..], [.., (_, true), (last, true)] if now - last < rules.wait);
                prop_assert_eq!(breaker.admit(rules, now).is_err(), is_open);
                if !is_open {
                    breaker.record(fails, rules, now);
                    sent.push((now, fails));
                }
            }
        }
    }
}
