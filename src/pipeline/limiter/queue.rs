//! The calls that are running and those that wait, and the order in which the waiting ones start.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Instant;

use tokio::sync::oneshot;

use super::cores::{self, Load};
use super::demand::{Demand, PermitId};
use super::obstacle::{self, Obstacle, Running};
use crate::base::share;
use crate::exec::Activity;

/// One caller may have this many calls waiting for each of a skill's permits.
const QUEUE_PER_PERMIT: u64 = 2;

#[derive(Default)]
pub struct Queue {
    running: BTreeMap<PermitId, Running>,
    /// The oldest first.
    waiting: BTreeMap<PermitId, (Demand, oneshot::Sender<()>)>,
    last_id: PermitId,
}

/// For a call that must wait: the channel that wakes it, and the reason.
pub type Wait = (oneshot::Receiver<()>, Obstacle);

/// A running call that is to be measured, and the niceness that it should have.
pub struct Due {
    pub id: PermitId,
    pub activity: Activity,
    pub nice: u8,
}

impl Queue {
    /// An error is the obstacle of a call that may not wait.
    pub fn arrive(
        &mut self,
        demand: Demand,
        now: Instant,
    ) -> Result<(PermitId, Option<Wait>), Obstacle> {
        if let Some(parent) = demand.parent_permit
            && let Some(parent) = self.running.get_mut(&parent)
        {
            parent.demand.activity.work_ends();
            parent.load.delegate();
        }
        self.last_id += 1;
        let id = self.last_id;
        let Some(obstacle) = obstacle::find(&demand, self.running.values()) else {
            self.start(id, demand, now);
            return Ok((id, None));
        };
        if !self.may_wait(&demand) {
            return Err(obstacle);
        }
        let (wake, woken) = oneshot::channel();
        self.waiting.insert(id, (demand, wake));
        Ok((id, Some((woken, obstacle))))
    }

    fn may_wait(&self, demand: &Demand) -> bool {
        if demand.parent_permit.is_some() {
            let is_same_skill = |call: &&Running| call.demand.skill.key == demand.skill.key;
            let running = self.running.values().filter(is_same_skill).count() as u64;
            return !demand.could_deadlock() || running < demand.skill.max_calls;
        }
        // Nested calls are bounded by their parents, and take no place from a call that comes from outside.
        let waiting = self.waiting.values().map(|(other, _)| other);
        let waiting = waiting.filter(|other| other.parent_permit.is_none());
        let own = waiting
            .clone()
            .filter(|other| other.caller == demand.caller);
        let for_skill = own
            .clone()
            .filter(|other| other.skill.key == demand.skill.key);
        let capacity = demand.limits.queue;
        let free = capacity.saturating_sub(waiting.count() as u64);
        free > 0
            && share::allows(own.count() as u64, free, capacity)
            && (for_skill.count() as u64) < demand.skill.max_calls.saturating_mul(QUEUE_PER_PERMIT)
    }

    fn start(&mut self, id: PermitId, demand: Demand, now: Instant) {
        demand.activity.work_begins(now);
        let load = Load::new(now);
        self.running.insert(id, Running { demand, load });
    }

    pub fn leave(&mut self, id: PermitId, now: Instant) {
        self.waiting.remove(&id);
        if self.running.remove(&id).is_some() {
            self.start_waiting(now);
        }
    }

    /// Starts each waiting call that fits. A call that does not fit does not block those behind it.
    fn start_waiting(&mut self, now: Instant) {
        while let Some(id) = self.next_to_start()
            && let Some((demand, wake)) = self.waiting.remove(&id)
        {
            self.start(id, demand, now);
            let _ = wake.send(());
        }
    }

    /// The caller with the fewest calls running goes first. Of its calls, nested ones go first, and then the oldest.
    fn next_to_start(&self) -> Option<PermitId> {
        if self.waiting.is_empty() {
            return None;
        }
        let mut running = HashMap::<&str, usize>::new();
        for call in self.running.values() {
            *running.entry(&call.demand.caller).or_default() += 1;
        }
        // Of calls that ask for the same, only the oldest need be tried.
        let mut seen = HashSet::new();
        let mut candidates = Vec::from_iter(self.waiting.iter().filter(|(_, (demand, _))| {
            seen.insert((&demand.caller, &demand.skill.key, demand.parent_permit))
        }));
        candidates.sort_by_key(|(_, (demand, _))| {
            (running.get(&*demand.caller), demand.parent_permit.is_none())
        });
        let fits = |demand| obstacle::find(demand, self.running.values()).is_none();
        let (id, _) = candidates
            .into_iter()
            .find(|(_, (demand, _))| fits(demand))?;
        Some(*id)
    }

    /// How many calls are running, and how many waiting.
    pub fn counts(&self) -> (usize, usize) {
        (self.running.len(), self.waiting.len())
    }

    /// Whether the load matters to any decision. It does not while a call is alone.
    pub fn needs_samples(&self) -> bool {
        self.running.len() + self.waiting.len() > 1
    }

    pub fn due(&self, now: Instant) -> Vec<Due> {
        let due = self
            .running
            .iter()
            .filter(|(_, call)| call.load.is_due(now));
        due.map(|(id, call)| Due {
            id: *id,
            activity: call.demand.activity.clone(),
            nice: call.load.nice(),
        })
        .collect()
    }

    /// Takes the number of threads that each of these calls had that wanted a core.
    pub fn record(&mut self, cores: usize, samples: &[(PermitId, usize)], now: Instant) {
        for (id, threads) in samples {
            if let Some(call) = self.running.get_mut(id) {
                call.load.record(*threads, now);
            }
        }
        let running = self.running.values().map(|call| &call.demand);
        let all = running.chain(self.waiting.values().map(|(demand, _)| demand));
        let callers = HashSet::<_>::from_iter(all.map(|demand| &demand.caller)).len();
        let running = self.running.values_mut();
        let mut loads = Vec::from_iter(running.map(|call| (&*call.demand.caller, &mut call.load)));
        cores::make_way(cores, callers, &mut loads);
        self.start_waiting(now);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::demand::{ServerLimits, SkillDemand};
    use super::super::obstacle::Resource;
    use super::*;

    const LIMITS: ServerLimits = ServerLimits {
        is_shared: true,
        max_calls: 32,
        memory: 64,
        descriptors: 256,
        queue: 32,
        ..ServerLimits::NONE
    };

    fn demand(caller: u64, skill: u64, limits: ServerLimits) -> Demand {
        Demand {
            skill: SkillDemand {
                key: skill.to_string(),
                max_calls: 2 + 20 * skill,
                rate: None,
                memory: 1 + skill,
                descriptors: 8,
                makes_calls: false,
            },
            caller: caller.to_string(),
            limits,
            parent_permit: None,
            is_undo: false,
            activity: Activity::default(),
        }
    }

    #[test]
    fn a_caller_who_floods_leaves_a_share_of_each_limit() {
        let wide = ServerLimits {
            is_shared: true,
            queue: 32,
            ..ServerLimits::NONE
        };
        let cases = [
            (Resource::SkillCalls, wide, 32),
            (
                Resource::ServerCalls,
                ServerLimits {
                    max_calls: 32,
                    ..wide
                },
                24,
            ),
            (Resource::Memory, ServerLimits { memory: 64, ..wide }, 16),
            (
                Resource::Descriptors,
                ServerLimits {
                    descriptors: 256,
                    ..wide
                },
                24,
            ),
        ];
        for (resource, limits, running) in cases {
            let mut queue = Queue::default();
            let mut arrive = |caller| queue.arrive(demand(caller, 2, limits), Instant::now());
            let refusal = std::iter::repeat_with(|| arrive(0)).find_map(Result::err);
            assert_eq!(refusal, Some(Obstacle::Share(resource)));
            assert!(matches!(arrive(1), Ok((_, None))));
            assert_eq!(queue.counts(), (running + 1, 24));
        }
    }

    #[test]
    fn a_free_permit_goes_to_the_caller_with_the_fewest() {
        let now = Instant::now();
        let mut queue = Queue::default();
        let ids =
            [0, 0, 0, 0, 1].map(|caller| queue.arrive(demand(caller, 0, LIMITS), now).unwrap().0);
        queue.leave(ids[0], now);
        assert_eq!(Vec::from_iter(queue.running.into_keys()), [ids[1], ids[4]]);
    }

    #[test]
    fn a_nested_call_waits_for_a_core_but_not_for_its_parents() {
        let now = Instant::now();
        let limits = ServerLimits {
            cores: Some(1),
            ..LIMITS
        };
        let mut queue = Queue::default();
        let parents = [0, 0].map(|caller| queue.arrive(demand(caller, 1, limits), now).unwrap().0);
        for parent in [parents[0], parents[1], parents[1]] {
            let parent_permit = Some(parent);
            let child = Demand {
                parent_permit,
                ..demand(0, 2, limits)
            };
            queue.arrive(child, now).unwrap();
        }
        assert_eq!(queue.counts(), (4, 1));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

        /// In each step a call arrives, or one that is running or waiting leaves, or one is measured.
        #[test]
        fn no_limit_is_passed_and_no_call_waits_that_would_fit(steps in prop::collection::vec((0..8u8, 0..3u64, 0..3u64, any::<prop::sample::Index>()), 0..250)) {
            let limits = ServerLimits { cores: Some(4), max_calls: 16, memory: 30, max_caller_calls: 9, descriptors: 120, queue: 6, ..LIMITS };
            let now = Instant::now();
            let mut queue = Queue::default();
            let mut present = Vec::new();
            for (action, skill, caller, which) in steps {
                match action {
                    0 if !present.is_empty() => queue.leave(present.remove(which.index(present.len())), now),
                    1..=3 if !present.is_empty() => queue.record(4, &[(*which.get(&present), (skill / 2 * caller * 9) as usize)], now),
                    _ => present.extend(queue.arrive(demand(caller, skill, limits), now).map(|(id, _)| id)),
                }
                let running = || queue.running.values().map(|call| &call.demand);
                prop_assert!(running().count() <= 15 && running().map(|call| call.skill.memory).sum::<u64>() <= 30);
                for call in running() {
                    prop_assert!(running().filter(|other| other.skill.key == call.skill.key).count() as u64 <= call.skill.max_calls);
                    prop_assert!(running().filter(|other| other.caller == call.caller).count() <= 9);
                }
                prop_assert!(queue.waiting.len() <= 6);
                prop_assert!(queue.waiting.values().all(|(demand, _)| obstacle::find(demand, queue.running.values()).is_some()));
                prop_assert_eq!(queue.running.len() + queue.waiting.len(), present.len());
            }
        }
    }
}
