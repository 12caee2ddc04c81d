//! How many calls run at once, and how fast they may come: for a skill, for a caller and overall.
//! One that does not fit waits in a bounded queue, or is `BUSY`.
//!
//! A call that makes calls holds its permit meanwhile. So that none waits for what only its own end
//! would free, one of those at a time may run on its permit, and a skill that makes calls is never
//! waited for from within another.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use crate::base::limits::Limit;
use crate::base::rate_limiter::RateLimiter;
use crate::base::sync::lock;
use crate::base::units::Rate;
use crate::config::serve::Serve;
use crate::exec::Definition;
use crate::policy::access::Caller;
use crate::result::{Code, Failure};

/// A skill has at most this many calls waiting for each that it may run.
const QUEUE_PER_PERMIT: u64 = 2;
const MAX_RATE_LIMITERS: usize = 4096;
/// When to come back, where nothing says.
const USUAL_WAIT: Duration = Duration::from_secs(1);
/// How long a call within another waits, as that may have done half of its work.
const NESTED_WAIT: Duration = Duration::from_secs(60);

/// A supervisor's own limits.
#[derive(Clone, Copy)]
pub struct Bounds {
    calls: u64,
    memory: u64,
    rate: Option<Rate>,
    caller_calls: u64,
    caller_rate: Option<Rate>,
    queue: usize,
    wait: Duration,
}

impl Bounds {
    pub const NONE: Self = Self {
        calls: u64::MAX,
        memory: u64::MAX,
        rate: None,
        caller_calls: u64::MAX,
        caller_rate: None,
        queue: 0,
        wait: Duration::ZERO,
    };

    pub fn new(serve: &Serve, machine_memory: u64) -> Self {
        Self {
            calls: serve.concurrency.get().into(),
            memory: serve.memory.unwrap_or(machine_memory / 4 * 3),
            rate: serve.rate,
            caller_calls: serve
                .caller
                .concurrency
                .map_or(u64::MAX, |most| most.get().into()),
            caller_rate: serve.caller.rate,
            queue: serve.queue,
            wait: serve.queue_wait,
        }
    }
}

pub type PermitId = u64;

#[derive(Default)]
pub struct ConcurrencyLimiter(Mutex<State>);

#[derive(Default)]
struct State {
    running: HashMap<PermitId, Need>,
    waiting: VecDeque<(PermitId, Need, oneshot::Sender<()>)>,
    rate_limiters: HashMap<(&'static str, String), RateLimiter>,
    last: PermitId,
}

#[derive(Clone)]
struct Need {
    skill: String,
    skill_calls: u64,
    /// A token is one caller, whichever users it acts for.
    caller: String,
    memory: u64,
    bounds: Bounds,
    parent_permit: Option<PermitId>,
    makes_calls: bool,
}

/// A place among the running calls, or in the queue, until this is dropped.
pub struct Permit<'a> {
    limiter: &'a ConcurrencyLimiter,
    pub id: PermitId,
    pub waited: bool,
}

impl ConcurrencyLimiter {
    pub async fn acquire(
        &self,
        skill: &Definition,
        caller: &Caller,
        mut bounds: Bounds,
        parent_permit: Option<PermitId>,
    ) -> Result<Permit<'_>, Failure> {
        if parent_permit.is_some() {
            (bounds.rate, bounds.caller_rate, bounds.wait) = (None, None, NESTED_WAIT);
        }
        let limits = &skill.granted.limits;
        let need = Need {
            skill: skill.health_key().to_string_lossy().into(),
            skill_calls: limits.amount(Limit::Concurrency),
            caller: caller.name.clone(),
            memory: limits.amount(Limit::Memory),
            bounds,
            parent_permit,
            makes_calls: skill.is_flow() || skill.granted.api,
        };
        let (id, waits) = lock(&self.0).arrive(need, limits.rate, Instant::now())?;
        let permit = Permit {
            limiter: self,
            id,
            waited: waits.is_some(),
        };
        if let Some((woken, why)) = waits {
            tokio::time::timeout(bounds.wait, woken)
                .await
                .map_err(|_| busy(&why, USUAL_WAIT))?
                .ok();
        }
        Ok(permit)
    }

    /// How many calls are running, and how many waiting.
    pub fn load(&self) -> (usize, usize) {
        let state = lock(&self.0);
        (state.running.len(), state.waiting.len())
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        lock(&self.limiter.0).leave(self.id);
    }
}

/// What wakes a call, and why it has to wait.
type Waits = Option<(oneshot::Receiver<()>, String)>;

impl State {
    fn arrive(
        &mut self,
        need: Need,
        skill_rate: Option<Rate>,
        now: Instant,
    ) -> Result<(PermitId, Waits), Failure> {
        if self.rate_limiters.len() > MAX_RATE_LIMITERS {
            self.rate_limiters
                .retain(|_, rate_limiter| !rate_limiter.is_idle(now));
        }
        // The narrowest first, so that a caller over their own rate uses up nobody else's.
        let rates = [
            ("the caller", &*need.caller, need.bounds.caller_rate),
            ("the skill", &need.skill, skill_rate),
            ("the server", "", need.bounds.rate),
        ];
        for (whose, key, rate) in rates
            .into_iter()
            .filter_map(|(whose, key, rate)| Some((whose, key, rate?)))
        {
            let admitted = self
                .rate_limiters
                .entry((whose, key.into()))
                .or_default()
                .admit(rate, now);
            admitted.map_err(|wait| busy(&format!("{whose} is over its rate of {rate}"), wait))?;
        }
        self.last += 1;
        let Some(why) = self.obstacle(&need) else {
            self.running.insert(self.last, need);
            return Ok((self.last, None));
        };
        let waiting = |same: &dyn Fn(&Need) -> bool| {
            self.waiting
                .iter()
                .filter(|(_, other, _)| same(other))
                .count()
        };
        let is_full = self.waiting.len() >= need.bounds.queue
            || waiting(&|other| other.caller == need.caller) >= need.bounds.queue.div_ceil(2)
            || waiting(&|other| other.skill == need.skill) as u64
                >= need.skill_calls * QUEUE_PER_PERMIT;
        let could_deadlock =
            need.makes_calls && self.count(|other| other.skill == need.skill) >= need.skill_calls;
        if need.parent_permit.map_or(is_full, |_| could_deadlock) {
            return Err(busy(&why, USUAL_WAIT));
        }
        let (wake, woken) = oneshot::channel();
        self.waiting.push_back((self.last, need, wake));
        Ok((self.last, Some((woken, why))))
    }

    /// Lets in each call that now fits, oldest first. One that does not holds up no other.
    fn leave(&mut self, id: PermitId) {
        self.waiting.retain(|(waiting, ..)| *waiting != id);
        if self.running.remove(&id).is_none() {
            return;
        }
        for (id, need, wake) in std::mem::take(&mut self.waiting) {
            if self.obstacle(&need).is_some() {
                self.waiting.push_back((id, need, wake));
            } else {
                self.running.insert(id, need);
                let _ = wake.send(());
            }
        }
    }

    fn count(&self, same: impl Fn(&Need) -> bool) -> u64 {
        self.running.values().filter(|other| same(other)).count() as u64
    }

    fn obstacle(&self, need: &Need) -> Option<String> {
        let shares_parents_permit = need.parent_permit.is_some()
            && self.count(|other| other.parent_permit == need.parent_permit) == 0;
        let bounds = if shares_parents_permit {
            Bounds::NONE
        } else {
            need.bounds
        };
        let limits = [
            ("the server", self.running.len() as u64, bounds.calls),
            (
                "the skill",
                self.count(|other| other.skill == need.skill),
                need.skill_calls,
            ),
            (
                "the caller",
                self.count(|other| other.caller == need.caller),
                bounds.caller_calls,
            ),
        ];
        if let Some((whose, _, most)) = limits
            .into_iter()
            .find(|(_, running, most)| running >= most)
        {
            return Some(format!(
                "{whose} already has its limit of {most} calls running"
            ));
        }
        // One call may always run, or a skill with a large limit never would.
        let memory: u64 = self.running.values().map(|other| other.memory).sum();
        (memory > 0 && memory + need.memory > bounds.memory)
            .then(|| "the calls that are running may need all of the server's memory".into())
    }
}

fn busy(why: &str, wait: Duration) -> Failure {
    Code::BUSY
        .because(why)
        .detail("retry_after_ms", wait.as_micros().div_ceil(1000) as u64)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
            #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

            /// In each step a call arrives, or one that is running or waiting leaves.
            #[test]
            fn no_limit_is_passed_and_no_call_waits_that_would_fit(steps in prop::collection::vec((0..3u64, 0..3u64, any::<Option<prop::sample::Index>>()), 0..120)) {
                let bounds = Bounds { calls: 5, memory: 9, caller_calls: 3, queue: 6, ..Bounds::NONE };
    let mut state = State::default();
    let mut present = Vec::new();
                for (skill, caller, leaving) in steps {
                    match leaving.filter(|_| !present.is_empty() && caller > 0) {
                        Some(which) => state.leave(present.remove(which.index(present.len()))),
                        None => {
                            let need = Need { skill: skill.to_string(), skill_calls: skill + 2, caller: caller.to_string(), memory: skill + 1, bounds, parent_permit: None, makes_calls: false };
                            present.extend(state.arrive(need, None, Instant::now()).map(|(id, _)| id));
                        }
                    }
                    let running = || state.running.values();
                    prop_assert!(running().count() <= 5 && running().map(|need| need.memory).sum::<u64>() <= 9);
                    prop_assert!(running().all(|need| running().filter(|other| other.skill == need.skill).count() as u64 <= need.skill_calls));
                    prop_assert!(running().all(|need| running().filter(|other| other.caller == need.caller).count() <= 3));
                    prop_assert!(state.waiting.len() <= 6 && state.waiting.iter().all(|(_, need, _)| state.obstacle(need).is_some()));
                    prop_assert_eq!(state.running.len() + state.waiting.len(), present.len());
                }
            }
        }
}
