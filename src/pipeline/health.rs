//! When a skill becomes unhealthy, and when it gets another chance. Plain functions of its state
//! and the time, in milliseconds since 1970.

use std::time::Duration;

use crate::base::clock::millis;
use crate::policy::file::HealthRules;
use crate::result::{Code, Failure, Level, Source};
use crate::store::{HealthState, Outage, Suspect};

/// What a call shows of a skill.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Signal {
    /// A payload, or an error of its own.
    KeptContract,
    /// An answer that breaks its contract.
    BrokeContract,
    TimedOut,
    PassedProbe,
    FailedProbe,
    /// With the code.
    Catastrophic(String),
    /// Nothing: it never started, or was cancelled.
    Nothing,
}

impl Signal {
    pub fn of(failure: Option<&Failure>) -> Self {
        match failure {
            None
            | Some(Failure {
                source: Source::Skill,
                ..
            }) => Self::KeptContract,
            Some(failure) if failure.level == Level::Catastrophic => {
                Self::Catastrophic(failure.code.clone())
            }
            Some(failure) if failure.is(Code::TIMEOUT) => Self::TimedOut,
            Some(failure) if failure.is(Code::INVALID_OUTPUT) => Self::BrokeContract,
            Some(_) => Self::Nothing,
        }
    }

    /// A probe's input is one that should succeed, so the skill's own error counts against it too.
    pub fn of_probe(failure: Option<&Failure>) -> Self {
        match (failure, Self::of(failure)) {
            (None, _) => Self::PassedProbe,
            (Some(failure), _) if failure.is(Code::START_FAILED) => Self::FailedProbe,
            (_, signal @ (Self::Catastrophic(_) | Self::Nothing)) => signal,
            _ => Self::FailedProbe,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Admission {
    Healthy,
    /// The one call that may heal it.
    Trial,
    /// A trial that the operator asked for ahead of its time.
    Forced,
    Refused(Outage),
}

/// A trial holds off the next for `trial_time`, so that there is only one, and another if its supervisor
/// dies.
pub fn admit(state: &mut HealthState, force: bool, trial_time: Duration, now: i64) -> Admission {
    match &mut state.outage {
        None => Admission::Healthy,
        Some(_) if force => Admission::Forced,
        Some(outage) if holds(outage, now) => Admission::Refused(outage.clone()),
        Some(outage) => {
            (outage.decided, outage.next_trial) = (now, now + millis(trial_time));
            Admission::Trial
        }
    }
}

/// A gateway's clock may go back by years when it boots.
fn holds(outage: &Outage, now: i64) -> bool {
    (outage.decided - CLOCK_SLACK..outage.next_trial).contains(&now)
}

/// The outage of a caller who is suspected, if that is `caller`.
pub fn callers_outage<'a>(
    state: &'a HealthState,
    caller: Option<&str>,
    now: i64,
) -> Option<&'a Outage> {
    let suspect = state
        .suspects
        .iter()
        .find(|suspect| Some(&*suspect.caller) == caller)?;
    holds(&suspect.outage, now).then_some(&suspect.outage)
}

/// After `observe`, which found the outage `before`. One caller's input must not keep a skill down
/// for all: whoever brings it down gets their trial after the others, and if they do it again, only
/// their own wait grows.
pub fn blame(
    state: &mut HealthState,
    before: Option<&Outage>,
    caller: Option<&str>,
    signal: &Signal,
    rules: &HealthRules,
    now: i64,
) {
    /// How long the others' trial comes first, at most.
    const HEAD_START: i64 = 5000;
    const MAX_SUSPECTS: usize = 16;
    let least = millis(rules.wait.min(rules.max_wait));
    let most = millis(rules.max_wait);
    state
        .suspects
        .retain(|suspect| now <= suspect.outage.next_trial + most);
    let Some(caller) = caller else { return };
    let known = state
        .suspects
        .iter_mut()
        .find(|suspect| suspect.caller == caller);
    let fresh = state
        .outage
        .as_mut()
        .filter(|outage| *signal != Signal::Nothing && Some(&**outage) != before);
    match (fresh, known) {
        (Some(outage), Some(suspect)) => {
            let wait = (suspect.outage.wait * 2).clamp(least, most);
            suspect.outage = Outage {
                wait,
                next_trial: now + wait,
                ..outage.clone()
            };
            (outage.wait, outage.next_trial) = (before.map_or(least, |before| before.wait), now);
        }
        (Some(outage), None) => {
            let outage = Outage {
                next_trial: outage.next_trial + outage.wait.min(HEAD_START),
                ..outage.clone()
            };
            state.suspects.push(Suspect {
                caller: caller.into(),
                outage,
            });
            state
                .suspects
                .drain(..state.suspects.len().saturating_sub(MAX_SUSPECTS));
        }
        (None, Some(suspect)) if *signal == Signal::KeptContract => suspect.outage.wait = 0,
        (None, _) => {}
    }
}

/// A clock that is only being corrected does not start a second trial.
const CLOCK_SLACK: i64 = 60_000;

pub fn observe(
    state: &mut HealthState,
    admitted: &Admission,
    signal: &Signal,
    rules: &HealthRules,
    now: i64,
) {
    let cause = match signal {
        Signal::Catastrophic(code) => code,
        Signal::BrokeContract => Code::INVALID_OUTPUT.name,
        Signal::FailedProbe => "PROBE_FAILED",
        _ => Code::TIMEOUT.name,
    };
    let outage = |since, wait: i64| {
        let wait = wait.min(millis(rules.max_wait));
        Some(Outage {
            cause: cause.into(),
            since,
            decided: now,
            wait,
            next_trial: now + wait,
        })
    };
    match (&mut state.outage, admitted, signal) {
        (None, _, Signal::Nothing) => {}
        (None, _, Signal::KeptContract | Signal::BrokeContract) => state.timeouts = 0,
        (None, _, Signal::TimedOut) if state.timeouts + 1 < rules.timeouts => state.timeouts += 1,
        (None, _, Signal::PassedProbe) => state.probes = 0,
        (None, _, Signal::FailedProbe) if state.probes + 1 < rules.probes => state.probes += 1,
        (None, ..) => {
            (state.timeouts, state.probes, state.outage) = (0, 0, outage(now, millis(rules.wait)))
        }
        (
            Some(_),
            Admission::Trial | Admission::Forced,
            Signal::KeptContract | Signal::PassedProbe,
        ) => state.outage = None,
        (Some(old), Admission::Trial, Signal::Nothing) => {
            (old.decided, old.next_trial) = (now, now)
        }
        (Some(old), Admission::Trial, _) => {
            state.outage = outage(old.since, old.wait.saturating_mul(2))
        }
        // A call that began before the outage says nothing new, and forcing one costs no longer wait.
        (Some(_), ..) => {}
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const LEASE: Duration = Duration::from_secs(20);

    fn crash() -> Signal {
        Signal::Catastrophic("EXECUTION_CRASHED".into())
    }

    /// A whole call at `now`, if it is let in.
    fn call(state: &mut HealthState, signal: &Signal, now: i64) -> Admission {
        let admitted = admit(state, false, LEASE, now);
        if !matches!(admitted, Admission::Refused(_)) {
            observe(state, &admitted, signal, &HealthRules::default(), now);
        }
        admitted
    }

    #[test]
    fn the_wait_doubles_from_thirty_seconds_up_to_ten_minutes() {
        let mut state = HealthState::default();
        let mut now = 0;
        for seconds in [30, 60, 120, 240, 480, 600, 600] {
            call(&mut state, &crash(), now);
            now += seconds * 1000;
            assert!(matches!(
                admit(&mut state, false, LEASE, now - 1),
                Admission::Refused(_)
            ));
        }
        assert_eq!(
            call(&mut state, &Signal::KeptContract, now),
            Admission::Trial
        );
        assert_eq!(state, HealthState::default());
    }

    #[test]
    fn one_callers_crashes_cost_the_others_one_outage() {
        let mut state = HealthState::default();
        let rules = HealthRules::default();
        let mut refused = [0, 0];
        for now in (0..3_600_000).step_by(1000) {
            for (index, (caller, signal)) in [("mallory", crash()), ("alice", Signal::KeptContract)]
                .into_iter()
                .enumerate()
            {
                let before = state.outage.clone();
                if callers_outage(&state, Some(caller), now).is_some()
                    || matches!(call(&mut state, &signal, now), Admission::Refused(_))
                {
                    refused[index] += 1;
                } else {
                    blame(
                        &mut state,
                        before.as_ref(),
                        Some(caller),
                        &signal,
                        &rules,
                        now,
                    );
                }
            }
        }
        assert_eq!(refused, [3590, 30]);
    }

    #[test]
    fn only_timeouts_in_a_row_count() {
        let mut state = HealthState::default();
        for signal in [
            Signal::TimedOut,
            Signal::TimedOut,
            Signal::KeptContract,
            Signal::TimedOut,
            Signal::Nothing,
            Signal::TimedOut,
        ] {
            call(&mut state, &signal, 0);
            assert_eq!(state.outage, None);
        }
        call(&mut state, &Signal::TimedOut, 0);
        assert_eq!(state.outage.unwrap().cause, "TIMEOUT");
    }

    #[test]
    fn a_lost_trial_or_a_clock_set_back_does_not_lock_a_skill_out() {
        let mut state = HealthState::default();
        let start = 1_000_000_000;
        call(&mut state, &crash(), start);
        assert_eq!(
            admit(&mut state, false, LEASE, start + 30_000),
            Admission::Trial
        );
        assert_eq!(
            admit(&mut state, false, LEASE, start + 50_000),
            Admission::Trial
        );
        assert_eq!(admit(&mut state, false, LEASE, 5), Admission::Trial);
    }

    proptest! {
            #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

            /// Each step lets time pass, and then starts a call or ends one of those that are running.
            #[test]
            fn overlapping_calls_keep_the_rules(
                steps in prop::collection::vec((0..15_000i64, any::<Option<(prop::sample::Index, prop::sample::Index)>>()), 0..80),
            ) {
                let signs = [Signal::KeptContract, Signal::BrokeContract, Signal::TimedOut, crash(), Signal::Nothing];
    let mut state = HealthState::default();
    let mut now = 0;
    let mut running = Vec::new();
                for (pause, ending) in steps {
                    now += pause;
                    let before = state.clone();
                    if let Some((which, signal)) = ending.filter(|_| !running.is_empty()) {
    let admitted = running.remove(which.index(running.len()));
    let signal = signal.get(&signs);
                        observe(&mut state, &admitted, signal, &HealthRules::default(), now);
                        let healed = before.outage.is_some() && state.outage.is_none();
                        prop_assert!(!healed || (admitted == Admission::Trial && *signal == Signal::KeptContract));
                        prop_assert!(*signal != crash() || state.outage.is_some());
                    } else {
                        match admit(&mut state, false, LEASE, now) {
                            Admission::Refused(outage) => prop_assert!(outage.next_trial - now <= 600_000),
                            admitted => {
                                let second = admit(&mut state.clone(), false, LEASE, now);
                                prop_assert_eq!(matches!(second, Admission::Refused(_)), before.outage.is_some());
                                running.push(admitted);
                            }
                        }
                    }
                }
            }
        }
}
