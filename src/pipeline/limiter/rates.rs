//! The limits on how often calls may begin, for each caller, each skill and the whole server.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::demand::Demand;
use crate::base::rate_limiter::RateLimiter;

const MAX_RATE_LIMITERS: usize = 4096;

#[derive(Default)]
pub struct Rates(HashMap<(&'static str, String), RateLimiter>);

impl Rates {
    /// Counts the call. An error says which rate it is over, and for how long.
    pub fn admit(&mut self, demand: &Demand, now: Instant) -> Result<(), (String, Duration)> {
        if demand.is_undo {
            return Ok(());
        }
        if self.0.len() > MAX_RATE_LIMITERS {
            self.0.retain(|_, rate_limiter| !rate_limiter.is_idle(now));
        }
        // A nested call was counted for its caller and the server when its parent was.
        let (caller_rate, server_rate) = match demand.parent_permit {
            Some(_) => (None, None),
            None => (demand.limits.caller_rate, demand.limits.rate),
        };
        // Check the narrowest rate first, so that a caller over their own rate does not use up the skill's or the
        // server's.
        let rates = [
            ("the caller", &*demand.caller, caller_rate),
            ("the skill", &demand.skill.key, demand.skill.rate),
            ("the server", "", server_rate),
        ];
        for (scope, key, rate) in rates {
            let Some(rate) = rate else { continue };
            let rate_limiter = self.0.entry((scope, key.into())).or_default();
            rate_limiter
                .admit(rate, now)
                .map_err(|wait| (format!("{scope} is over its rate of {rate}"), wait))?;
        }
        Ok(())
    }
}
