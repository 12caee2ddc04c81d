//! Decides by the load on the cores: whether another call may start, and which running calls must give way.
//!
//! A call's load is the number of its threads that want a core, as measured while it runs. What its skill did in earlier
//! calls counts for nothing, because a skill can sleep in one call and spin in the next.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// Calls start while the load for each core is below this. One would leave a core idle between two calls.
const TARGET: f32 = 2.0;
/// A caller who has less than its part of the target may start calls up to this load.
const CEILING: f32 = 4.0;
/// Five steps of niceness leave a thread a third of its weight in the kernel's scheduler.
const NICE_STEP: u8 = 5;
const WEIGHT_STEP: f32 = 3.0;
const MAX_STEPS: u8 = 3;
/// A call is measured this often at first, and less often as it gets older.
pub const MIN_INTERVAL: Duration = Duration::from_millis(10);
const MAX_INTERVAL: Duration = Duration::from_millis(250);

/// One running call's load.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    threads: f32,
    /// How many times its priority has been lowered.
    steps: u8,
    began: Instant,
    due: Instant,
}

impl Load {
    /// Until it is measured, a call is taken to want one core.
    pub fn new(now: Instant) -> Self {
        Self {
            threads: 1.0,
            steps: 0,
            began: now,
            due: now + MIN_INTERVAL,
        }
    }

    pub fn is_due(&self, now: Instant) -> bool {
        self.due <= now
    }

    /// A sample is of one moment, so it is averaged with the earlier ones.
    pub fn record(&mut self, threads: usize, now: Instant) {
        self.threads = (self.threads + threads as f32) / 2.0;
        self.due = now + ((now - self.began) / 4).clamp(MIN_INTERVAL, MAX_INTERVAL);
    }

    /// The call has handed one core's worth of its work to a nested call, which counts for itself.
    pub fn delegate(&mut self) {
        self.threads = (self.threads - 1.0).max(0.0);
    }

    pub fn nice(&self) -> u8 {
        self.steps * NICE_STEP
    }

    /// The load as a call of normal priority feels it.
    fn weighted(&self) -> f32 {
        self.threads / WEIGHT_STEP.powi(self.steps.into())
    }
}

/// Whether one more thread keeps `load` within `limit`, to the nearest thread.
fn has_room(load: f32, limit: f32) -> bool {
    load + 0.5 < limit
}

/// Whether `caller` may start a call beside the `running` ones, each with its caller.
pub fn admits<'a>(
    cores: usize,
    caller: &str,
    running: impl Iterator<Item = (&'a str, Load)> + Clone,
) -> bool {
    let target = TARGET * cores as f32;
    if has_room(running.clone().map(|(_, load)| load.threads).sum(), target) {
        return true;
    }
    let mut others = BTreeMap::<&str, f32>::new();
    for (owner, load) in running.clone() {
        *others.entry(owner).or_default() += load.threads;
    }
    let own = others.remove(caller).unwrap_or_default();
    let busy_others = others.values().filter(|threads| **threads >= 0.5).count();
    let part = (target / (1 + busy_others) as f32).max(1.0);
    let weighted = running.map(|(_, load)| load.weighted()).sum();
    has_room(own, part) && has_room(weighted, CEILING * cores as f32)
}

/// Calls can come to want more than they did when they were admitted. This lowers the priority of those whose callers
/// have more than their part, the heaviest first, until another caller could start a call. `callers` is how many have
/// calls running or waiting.
pub fn make_way(cores: usize, callers: usize, running: &mut [(&str, &mut Load)]) {
    let part = (TARGET * cores as f32 / callers as f32).max(1.0);
    let mut by_caller = BTreeMap::<&str, f32>::new();
    for (caller, load) in running.iter() {
        *by_caller.entry(caller).or_default() += load.weighted();
    }
    while callers > 1 && !has_room(by_caller.values().sum(), CEILING * cores as f32) {
        let heaviest = running
            .iter_mut()
            .filter(|(caller, load)| {
                by_caller[caller] > part && load.threads >= 0.5 && load.steps < MAX_STEPS
            })
            .max_by(|one, other| {
                let rank =
                    |(caller, load): &(&str, &mut Load)| (by_caller[caller], load.weighted());
                rank(one).partial_cmp(&rank(other)).expect("no load is NaN")
            });
        let Some((caller, load)) = heaviest else {
            return;
        };
        let before = load.weighted();
        load.steps += 1;
        *by_caller.entry(caller).or_default() -= before - load.weighted();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// So many calls of `caller` that have each had `threads` for a while.
    fn calls(caller: &str, count: usize, threads: usize) -> Vec<(&str, Load)> {
        let now = Instant::now();
        let mut load = Load::new(now);
        (0..20).for_each(|_| load.record(threads, now));
        vec![(caller, load); count]
    }

    fn admitted(caller: &str, running: &[(&str, Load)]) -> bool {
        admits(2, caller, running.iter().copied())
    }

    fn lowered(callers: usize, running: &mut [(&str, Load)]) -> Vec<u8> {
        let mut loads = Vec::from_iter(running.iter_mut().map(|(caller, load)| (*caller, load)));
        make_way(2, callers, &mut loads);
        running.iter().map(|(_, load)| load.nice()).collect()
    }

    #[test]
    fn sleeping_calls_count_for_nothing_and_busy_ones_fill_the_cores() {
        assert!(admitted("a", &calls("a", 500, 0)));
        assert!(admitted("a", &calls("a", 3, 1)));
        assert!(!admitted("a", &calls("a", 4, 1)));
        assert!(!admitted("a", &calls("a", 1, 4)));
        assert!(!admitted("a", &[("a", Load::new(Instant::now())); 4]));
    }

    #[test]
    fn a_caller_gets_its_part_of_cores_that_another_has_filled() {
        let with = |others: Vec<_>| [calls("a", 4, 1), others].concat();
        assert!(admitted("b", &with(calls("b", 100, 0))));
        assert!(admitted("b", &with(calls("b", 1, 1))));
        assert!(!admitted("b", &with(calls("b", 2, 1))));
        let crowd = ["c", "d", "e", "f"].map(|caller| calls(caller, 1, 1));
        assert!(!admitted("b", &with(crowd.concat())));
    }

    #[test]
    fn calls_that_began_asleep_give_way_to_another_caller_once_they_spin() {
        let mut running = calls("a", 100, 1);
        assert_eq!(lowered(1, &mut running), [0; 100]);
        assert!(!admitted("b", &running));
        running.extend(calls("b", 1, 1));
        let nice = lowered(2, &mut running);
        assert!(nice[..100].iter().all(|nice| *nice >= 10) && nice[100] == 0);
        assert!(admitted("b", &running) && !admitted("a", &running));
    }
}
