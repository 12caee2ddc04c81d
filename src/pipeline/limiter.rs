//! Limits concurrency and call rates for each skill, for each caller and for the whole server. A call that is over a
//! concurrency limit waits in a bounded queue, or fails with `BUSY`.
//!
//! A call keeps its permit while it makes nested calls, which could deadlock. Two rules prevent that. One nested call
//! at a time shares its parent's permit, and so is exempt from the server's and the caller's limits. And a nested call
//! is refused, not queued, if its skill makes calls too and is at its own concurrency limit.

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

/// A skill's queue is at most this many times its concurrency limit.
const QUEUE_PER_PERMIT: u64 = 2;
const MAX_RATE_LIMITERS: usize = 4096;
/// The `retry_after_ms` of a refusal for concurrency, where the real wait is unknown.
const DEFAULT_RETRY_AFTER: Duration = Duration::from_secs(1);
/// How long a nested call may wait in the queue. This is long, because its parent may have done half of its work.
const NESTED_QUEUE_TIMEOUT: Duration = Duration::from_secs(60);

/// The limits under `[serve]` in `config.toml`. Outside a server they are [`Self::NONE`].
#[derive(Clone, Copy)]
pub struct ServerLimits {
    max_calls: u64,
    memory: u64,
    rate: Option<Rate>,
    max_caller_calls: u64,
    caller_rate: Option<Rate>,
    queue: usize,
    queue_timeout: Duration,
}

impl ServerLimits {
    pub const NONE: Self = Self {
        max_calls: u64::MAX,
        memory: u64::MAX,
        rate: None,
        max_caller_calls: u64::MAX,
        caller_rate: None,
        queue: 0,
        queue_timeout: Duration::ZERO,
    };

    pub fn new(serve: &Serve, machine_memory: u64) -> Self {
        Self {
            max_calls: serve.concurrency.get().into(),
            memory: serve.memory.unwrap_or(machine_memory / 4 * 3),
            rate: serve.rate,
            max_caller_calls: serve
                .caller
                .concurrency
                .map_or(u64::MAX, |limit| limit.get().into()),
            caller_rate: serve.caller.rate,
            queue: serve.queue,
            queue_timeout: serve.queue_wait,
        }
    }
}

pub type PermitId = u64;

#[derive(Default)]
pub struct ConcurrencyLimiter(Mutex<State>);

#[derive(Default)]
struct State {
    running: HashMap<PermitId, Demand>,
    waiting: VecDeque<(PermitId, Demand, oneshot::Sender<()>)>,
    rate_limiters: HashMap<(&'static str, String), RateLimiter>,
    last_id: PermitId,
}

/// What one call needs, and the limits that apply to it.
#[derive(Clone)]
struct Demand {
    skill: String,
    max_skill_calls: u64,
    /// A token is one caller, whichever users it acts for.
    caller: String,
    memory: u64,
    server_limits: ServerLimits,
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
        mut server_limits: ServerLimits,
        parent_permit: Option<PermitId>,
    ) -> Result<Permit<'_>, Failure> {
        if parent_permit.is_some() {
            server_limits.rate = None;
            server_limits.caller_rate = None;
            server_limits.queue_timeout = NESTED_QUEUE_TIMEOUT;
        }
        let limits = &skill.granted.limits;
        let demand = Demand {
            skill: skill.health_key().to_string_lossy().into(),
            max_skill_calls: limits.amount(Limit::Concurrency),
            caller: caller.name.clone(),
            memory: limits.amount(Limit::Memory),
            server_limits,
            parent_permit,
            makes_calls: skill.is_flow() || skill.granted.api,
        };
        let (id, queued) = lock(&self.0).arrive(demand, limits.rate, Instant::now())?;
        let permit = Permit {
            limiter: self,
            id,
            waited: queued.is_some(),
        };
        if let Some((woken, reason)) = queued {
            tokio::time::timeout(server_limits.queue_timeout, woken)
                .await
                .map_err(|_| busy(&reason, DEFAULT_RETRY_AFTER))?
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

/// For a call that was queued: the channel that wakes it, and the reason why it must wait.
type Queued = Option<(oneshot::Receiver<()>, String)>;

impl State {
    fn arrive(
        &mut self,
        demand: Demand,
        skill_rate: Option<Rate>,
        now: Instant,
    ) -> Result<(PermitId, Queued), Failure> {
        if self.rate_limiters.len() > MAX_RATE_LIMITERS {
            self.rate_limiters
                .retain(|_, rate_limiter| !rate_limiter.is_idle(now));
        }
        // Check the narrowest rate first, so that a caller over their own rate does not use up the skill's or the
        // server's.
        let rates = [
            (
                "the caller",
                &*demand.caller,
                demand.server_limits.caller_rate,
            ),
            ("the skill", &demand.skill, skill_rate),
            ("the server", "", demand.server_limits.rate),
        ];
        for (scope, key, rate) in rates
            .into_iter()
            .filter_map(|(scope, key, rate)| Some((scope, key, rate?)))
        {
            let admitted = self
                .rate_limiters
                .entry((scope, key.into()))
                .or_default()
                .admit(rate, now);
            admitted.map_err(|wait| busy(&format!("{scope} is over its rate of {rate}"), wait))?;
        }
        self.last_id += 1;
        let Some(reason) = self.blocked_by(&demand) else {
            self.running.insert(self.last_id, demand);
            return Ok((self.last_id, None));
        };
        let waiting = |same: &dyn Fn(&Demand) -> bool| {
            self.waiting
                .iter()
                .filter(|(_, other, _)| same(other))
                .count()
        };
        let is_full = self.waiting.len() >= demand.server_limits.queue
            || waiting(&|other| other.caller == demand.caller)
                >= demand.server_limits.queue.div_ceil(2)
            || waiting(&|other| other.skill == demand.skill) as u64
                >= demand.max_skill_calls * QUEUE_PER_PERMIT;
        let could_deadlock = demand.makes_calls
            && self.count(|other| other.skill == demand.skill) >= demand.max_skill_calls;
        let must_refuse = if demand.parent_permit.is_some() {
            could_deadlock
        } else {
            is_full
        };
        if must_refuse {
            return Err(busy(&reason, DEFAULT_RETRY_AFTER));
        }
        let (wake, woken) = oneshot::channel();
        self.waiting.push_back((self.last_id, demand, wake));
        Ok((self.last_id, Some((woken, reason))))
    }

    /// Removes a call, and then admits each waiting call that now fits, oldest first. A call that does not fit does not
    /// block those behind it.
    fn leave(&mut self, id: PermitId) {
        self.waiting.retain(|(waiting, ..)| *waiting != id);
        if self.running.remove(&id).is_none() {
            return;
        }
        for (id, demand, wake) in std::mem::take(&mut self.waiting) {
            if self.blocked_by(&demand).is_some() {
                self.waiting.push_back((id, demand, wake));
            } else {
                self.running.insert(id, demand);
                let _ = wake.send(());
            }
        }
    }

    fn count(&self, same: impl Fn(&Demand) -> bool) -> u64 {
        self.running.values().filter(|other| same(other)).count() as u64
    }

    /// The reason why the call cannot run now, if any.
    fn blocked_by(&self, demand: &Demand) -> Option<String> {
        let shares_parents_permit = demand.parent_permit.is_some()
            && self.count(|other| other.parent_permit == demand.parent_permit) == 0;
        let server_limits = if shares_parents_permit {
            ServerLimits::NONE
        } else {
            demand.server_limits
        };
        let counts = [
            (
                "the server",
                self.running.len() as u64,
                server_limits.max_calls,
            ),
            (
                "the skill",
                self.count(|other| other.skill == demand.skill),
                demand.max_skill_calls,
            ),
            (
                "the caller",
                self.count(|other| other.caller == demand.caller),
                server_limits.max_caller_calls,
            ),
        ];
        if let Some((scope, _, limit)) = counts
            .into_iter()
            .find(|(_, running, limit)| running >= limit)
        {
            return Some(format!(
                "{scope} already has its limit of {limit} calls running"
            ));
        }
        // One call may always run, or a skill with a large limit never would.
        let memory: u64 = self.running.values().map(|other| other.memory).sum();
        (memory > 0 && memory + demand.memory > server_limits.memory)
            .then(|| "the calls that are running may need all of the server's memory".into())
    }
}

fn busy(reason: &str, wait: Duration) -> Failure {
    Code::BUSY
        .because(reason)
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
            let server_limits = ServerLimits { max_calls: 5, memory: 9, max_caller_calls: 3, queue: 6, ..ServerLimits::NONE };
            let mut state = State::default();
            let mut present = Vec::new();
            for (skill, caller, leaving) in steps {
                match leaving {
                    Some(which) if !present.is_empty() && caller > 0 => state.leave(present.remove(which.index(present.len()))),
                    _ => {
                        let demand = Demand { skill: skill.to_string(), max_skill_calls: skill + 2, caller: caller.to_string(), memory: skill + 1, server_limits, parent_permit: None, makes_calls: false };
                        present.extend(state.arrive(demand, None, Instant::now()).map(|(id, _)| id));
                    }
                }
                let running = || state.running.values();
                prop_assert!(running().count() <= 5 && running().map(|demand| demand.memory).sum::<u64>() <= 9);
                prop_assert!(running().all(|demand| running().filter(|other| other.skill == demand.skill).count() as u64 <= demand.max_skill_calls));
                prop_assert!(running().all(|demand| running().filter(|other| other.caller == demand.caller).count() <= 3));
                prop_assert!(state.waiting.len() <= 6 && state.waiting.iter().all(|(_, demand, _)| state.blocked_by(demand).is_some()));
                prop_assert_eq!(state.running.len() + state.waiting.len(), present.len());
            }
        }
    }
}
