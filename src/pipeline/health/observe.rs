//! Changes a skill's health when a call has ended.

use std::collections::BTreeSet;

use super::admit::Admission;
use super::applicant::{Applicant, STRIKES, has_failed_for};
use super::signal::Signal;
use crate::base::clock::millis;
use crate::policy::file::HealthRules;
use crate::store::{FailedInput, HealthState, Outage, Suspect};

pub(super) const MAX_INPUTS: usize = 64;
pub(super) const MAX_SUSPECTS: usize = 16;

pub fn observe(
    state: &mut HealthState,
    applicant: &Applicant,
    admitted: &Admission,
    signal: &Signal,
    rules: &HealthRules,
    now: i64,
) {
    state.trial.take_if(|trial| trial.lease == applicant.lease);
    if signal.is_good() {
        forgive(state, applicant, admitted);
    }
    let is_unhealthy = state.outage.is_some() || count_in_a_row(state, signal, rules);
    if *signal == Signal::BrokeContract && !is_unhealthy {
        end_streak(state);
    } else if let Some(cause) = signal.cause() {
        let failed = Failed { cause, rules, now };
        failed.blame(state, applicant, is_unhealthy);
    }
    if *signal != Signal::Inconclusive {
        forget_old_failures(state, rules, now);
    }
}

/// Follows a good answer.
fn forgive(state: &mut HealthState, applicant: &Applicant, admitted: &Admission) {
    // A call that began before the skill became unhealthy does not show that it has recovered.
    if *admitted != Admission::Healthy {
        state.outage = None;
        state.trial = None;
    }
    end_streak(state);
    state
        .suspects
        .retain(|suspect| Some(&suspect.caller) != applicant.caller.as_ref());
    state.inputs.retain_mut(|failed| {
        if !applicant.is_bound_by(failed) {
            return true;
        }
        failed.failures = 0;
        failed.outage.next_trial = failed.outage.decided;
        // A caller's record stays, so that their next failure on this input does not count as their first.
        failed.caller.is_some()
    });
}

fn end_streak(state: &mut HealthState) {
    for failed in &mut state.inputs {
        failed.is_in_streak = false;
    }
}

/// Counts a healthy skill's timeouts and failed probes. Returns whether `signal` makes it unhealthy.
fn count_in_a_row(state: &mut HealthState, signal: &Signal, rules: &HealthRules) -> bool {
    match signal {
        Signal::Inconclusive => {}
        Signal::KeptContract | Signal::BrokeContract => state.timeouts = 0,
        Signal::PassedProbe => state.probes = 0,
        Signal::TimedOut if state.timeouts + 1 < rules.timeouts => state.timeouts += 1,
        Signal::FailedProbe if state.probes + 1 < rules.probes => state.probes += 1,
        Signal::TimedOut | Signal::FailedProbe | Signal::Catastrophic(_) => {
            state.timeouts = 0;
            state.probes = 0;
            return true;
        }
    }
    false
}

/// A failure is remembered for `max_wait` after its own wait, so that the next wait can be longer.
fn forget_old_failures(state: &mut HealthState, rules: &HealthRules, now: i64) {
    let is_recent = |outage: &Outage| outage.is_recent(millis(rules.max_wait), now);
    state
        .inputs
        .retain(|failed| failed.is_in_streak || is_recent(&failed.outage));
    state.suspects.retain(|suspect| is_recent(&suspect.outage));
    keep_last(&mut state.inputs, MAX_INPUTS);
    keep_last(&mut state.suspects, MAX_SUSPECTS);
}

fn keep_last<T>(list: &mut Vec<T>, count: usize) {
    list.drain(..list.len().saturating_sub(count));
}

fn take_first<T>(list: &mut Vec<T>, is_wanted: impl Fn(&T) -> bool) -> Option<T> {
    let index = list.iter().position(is_wanted)?;
    Some(list.remove(index))
}

/// The inputs that have failed since the last good answer.
fn streak(state: &HealthState) -> impl Iterator<Item = &FailedInput> {
    state.inputs.iter().filter(|failed| failed.is_in_streak)
}

/// Whether the streak shows that the skill itself is broken.
fn is_broken_for_everyone(state: &HealthState) -> bool {
    let evidence = streak(state).filter(|failed| failed.counts_for_everyone);
    BTreeSet::from_iter(evidence.map(|failed| &failed.input_hash)).len() >= STRIKES
}

/// A call's failure.
struct Failed<'a> {
    cause: &'a str,
    rules: &'a HealthRules,
    now: i64,
}

impl Failed<'_> {
    /// Decides who waits: the input, its caller, everyone, or nobody yet.
    fn blame(&self, state: &mut HealthState, applicant: &Applicant, is_unhealthy: bool) {
        let is_callers = |failed: &&FailedInput| failed.caller == applicant.caller;
        // A caller's further failures say nothing new about the skill. So no caller can have the others refused, and
        // several can do so only once.
        let counts_for_everyone = !has_failed_for(state, &applicant.caller);
        self.blame_input(state, applicant, is_unhealthy, counts_for_everyone);
        if !is_unhealthy {
            return;
        }
        if let Some(caller) = &applicant.caller
            && streak(state).filter(is_callers).count() >= STRIKES
        {
            let old = take_first(&mut state.suspects, |suspect| suspect.caller == *caller);
            state.suspects.push(Suspect {
                caller: caller.clone(),
                outage: self.with_wait(old.as_ref().map(|old| &old.outage)),
            });
        }
        let old = state.outage.as_ref();
        let is_broken = old.is_some_and(Outage::has_wait) || is_broken_for_everyone(state);
        if is_broken && counts_for_everyone {
            state.outage = Some(self.with_wait(old));
        } else if !is_broken || old.is_none() {
            state.outage = Some(self.without_wait(old));
        }
    }

    fn blame_input(
        &self,
        state: &mut HealthState,
        applicant: &Applicant,
        is_unhealthy: bool,
        counts_for_everyone: bool,
    ) {
        let old = take_first(&mut state.inputs, |failed| applicant.owns(failed));
        let (failures, waits) = old.as_ref().map_or((0, 0), |old| (old.failures, old.waits));
        let failures = failures.saturating_add(1);
        let has_counted = old
            .as_ref()
            .is_some_and(|old| old.is_in_streak && old.counts_for_everyone);
        let old = old.as_ref().map(|old| &old.outage);
        // A tick repeats without end, so its timeouts add up even while other inputs keep the skill healthy.
        let must_wait = is_unhealthy || (applicant.is_tick && failures >= self.rules.timeouts);
        let is_waiting = old.is_some_and(|old| old.is_in_force(self.now));
        state.inputs.push(FailedInput {
            input_hash: applicant.input_hash.clone(),
            caller: applicant.caller.clone(),
            is_probe: applicant.is_probe,
            failures,
            waits: waits.saturating_add(u32::from(must_wait && !is_waiting)),
            is_in_streak: true,
            counts_for_everyone: counts_for_everyone || has_counted,
            outage: if must_wait || is_waiting {
                self.with_wait(old)
            } else {
                self.without_wait(old)
            },
        });
    }

    /// The next wait, which is twice the last. A failure during a wait, as of a forced call, does not lengthen it.
    fn with_wait(&self, old: Option<&Outage>) -> Outage {
        let first = self.without_wait(old);
        let wait = match old {
            Some(old) if old.is_in_force(self.now) => return old.clone(),
            Some(old) if old.has_wait() => old.wait.saturating_mul(2),
            _ => first.wait,
        };
        let wait = wait.min(millis(self.rules.max_wait));
        Outage {
            wait,
            next_trial: self.now.saturating_add(wait),
            ..first
        }
    }

    fn without_wait(&self, old: Option<&Outage>) -> Outage {
        Outage {
            cause: self.cause.into(),
            since: old.map_or(self.now, |old| old.since),
            decided: self.now,
            wait: millis(self.rules.wait.min(self.rules.max_wait)),
            next_trial: self.now,
        }
    }
}
