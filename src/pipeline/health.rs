//! Decides when a skill becomes unhealthy, and when it gets a trial call. These are pure functions of the stored state
//! and the time, which is in milliseconds since 1970.

use std::time::Duration;

use crate::base::clock::millis;
use crate::policy::file::HealthRules;
use crate::result::{Code, Failure, Level, Source};
use crate::store::{HealthState, Outage, Suspect};

/// The clock may go back this far without ending an outage, so that a small correction does not start a second trial.
const CLOCK_SLACK_MS: i64 = 60_000;

/// What one call shows about a skill's health.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Signal {
    /// The skill returned a payload, or an error of its own.
    KeptContract,
    /// The skill's output was invalid.
    BrokeContract,
    TimedOut,
    PassedProbe,
    FailedProbe,
    /// The skill failed catastrophically, with this error code.
    Catastrophic(String),
    /// The call shows nothing, for example because the skill never started or the call was cancelled.
    Inconclusive,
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
            Some(_) => Self::Inconclusive,
        }
    }

    /// A probe's input is one that should succeed, so the skill's own error counts against it too.
    pub fn of_probe(failure: Option<&Failure>) -> Self {
        match (failure, Self::of(failure)) {
            (None, _) => Self::PassedProbe,
            (Some(failure), _) if failure.is(Code::START_FAILED) => Self::FailedProbe,
            (_, signal @ (Self::Catastrophic(_) | Self::Inconclusive)) => signal,
            _ => Self::FailedProbe,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Admission {
    Healthy,
    /// The skill is unhealthy, and this is the one call that may restore its health.
    Trial,
    /// A trial that was forced before it was due.
    Forced,
    Refused(Outage),
}

/// Decides whether a call may run. Admitting a trial postpones the next one by `trial_timeout`, so that only one runs
/// at a time, and another can start if its supervisor dies.
pub fn admit(state: &mut HealthState, force: bool, trial_timeout: Duration, now: i64) -> Admission {
    match &mut state.outage {
        None => Admission::Healthy,
        Some(_) if force => Admission::Forced,
        Some(outage) if is_in_force(outage, now) => Admission::Refused(outage.clone()),
        Some(outage) => {
            outage.decided = now;
            outage.next_trial = now + millis(trial_timeout);
            Admission::Trial
        }
    }
}

/// Whether the outage still refuses calls at `now`. An edge device's clock may go back by years when it boots, so a
/// time long before the outage was decided ends the wait too.
fn is_in_force(outage: &Outage, now: i64) -> bool {
    (outage.decided - CLOCK_SLACK_MS..outage.next_trial).contains(&now)
}

/// The separate outage of `caller`, if they have one that still refuses their calls.
pub fn callers_outage<'a>(
    state: &'a HealthState,
    caller: Option<&str>,
    now: i64,
) -> Option<&'a Outage> {
    let suspect = state
        .suspects
        .iter()
        .find(|suspect| Some(&*suspect.caller) == caller)?;
    is_in_force(&suspect.outage, now).then_some(&suspect.outage)
}

/// Attributes a new or renewed outage to `caller`. Call this after [`observe`], with the outage that there was `before`
/// it.
///
/// One caller's input must not keep a skill down for everyone. So the caller who caused the outage gets their trial
/// after the other callers, and if they cause another, only their own wait grows.
pub fn blame(
    state: &mut HealthState,
    before: Option<&Outage>,
    caller: Option<&str>,
    signal: &Signal,
    rules: &HealthRules,
    now: i64,
) {
    /// The maximum time by which the other callers' trial comes before the suspect's.
    const MAX_HEAD_START_MS: i64 = 5000;
    const MAX_SUSPECTS: usize = 16;
    let min_wait = millis(rules.wait.min(rules.max_wait));
    let max_wait = millis(rules.max_wait);
    state
        .suspects
        .retain(|suspect| now <= suspect.outage.next_trial + max_wait);
    let Some(caller) = caller else { return };
    let suspect = state
        .suspects
        .iter_mut()
        .find(|suspect| suspect.caller == caller);
    let new_outage = state
        .outage
        .as_mut()
        .filter(|outage| *signal != Signal::Inconclusive && Some(&**outage) != before);
    match (new_outage, suspect) {
        (Some(outage), Some(suspect)) => {
            let wait = (suspect.outage.wait * 2).clamp(min_wait, max_wait);
            suspect.outage = Outage {
                wait,
                next_trial: now + wait,
                ..outage.clone()
            };
            outage.wait = before.map_or(min_wait, |before| before.wait);
            outage.next_trial = now;
        }
        (Some(outage), None) => {
            let outage = Outage {
                next_trial: outage.next_trial + outage.wait.min(MAX_HEAD_START_MS),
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

/// Updates the state with the `signal` of a call that has ended.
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
        (None, _, Signal::Inconclusive) => {}
        (None, _, Signal::KeptContract | Signal::BrokeContract) => state.timeouts = 0,
        (None, _, Signal::TimedOut) if state.timeouts + 1 < rules.timeouts => state.timeouts += 1,
        (None, _, Signal::PassedProbe) => state.probes = 0,
        (None, _, Signal::FailedProbe) if state.probes + 1 < rules.probes => state.probes += 1,
        (None, ..) => {
            state.timeouts = 0;
            state.probes = 0;
            state.outage = outage(now, millis(rules.wait));
        }
        (
            Some(_),
            Admission::Trial | Admission::Forced,
            Signal::KeptContract | Signal::PassedProbe,
        ) => state.outage = None,
        (Some(old), Admission::Trial, Signal::Inconclusive) => {
            old.decided = now;
            old.next_trial = now;
        }
        (Some(old), Admission::Trial, _) => {
            state.outage = outage(old.since, old.wait.saturating_mul(2))
        }
        // A call that began before the outage shows nothing new, and a forced trial that fails does not lengthen the
        // wait.
        (Some(_), ..) => {}
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const TRIAL_TIMEOUT: Duration = Duration::from_secs(20);

    fn crash() -> Signal {
        Signal::Catastrophic("EXECUTION_CRASHED".into())
    }

    /// A whole call at `now`, if it is let in.
    fn call(state: &mut HealthState, signal: &Signal, now: i64) -> Admission {
        let admitted = admit(state, false, TRIAL_TIMEOUT, now);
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
                admit(&mut state, false, TRIAL_TIMEOUT, now - 1),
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
            Signal::Inconclusive,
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
            admit(&mut state, false, TRIAL_TIMEOUT, start + 30_000),
            Admission::Trial
        );
        assert_eq!(
            admit(&mut state, false, TRIAL_TIMEOUT, start + 50_000),
            Admission::Trial
        );
        assert_eq!(admit(&mut state, false, TRIAL_TIMEOUT, 5), Admission::Trial);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        /// Each step lets time pass, and then starts a call or ends one of those that are running.
        #[test]
        fn overlapping_calls_keep_the_rules(
            steps in prop::collection::vec((0..15_000i64, any::<Option<(prop::sample::Index, prop::sample::Index)>>()), 0..80),
        ) {
            let signals = [Signal::KeptContract, Signal::BrokeContract, Signal::TimedOut, crash(), Signal::Inconclusive];
            let mut state = HealthState::default();
            let mut now = 0;
            let mut running = Vec::new();
            for (pause, ending) in steps {
                now += pause;
                let before = state.clone();
                if let Some((which, signal)) = ending && !running.is_empty() {
                    let admitted = running.remove(which.index(running.len()));
                    let signal = signal.get(&signals);
                    observe(&mut state, &admitted, signal, &HealthRules::default(), now);
                    let healed = before.outage.is_some() && state.outage.is_none();
                    prop_assert!(!healed || (admitted == Admission::Trial && *signal == Signal::KeptContract));
                    prop_assert!(*signal != crash() || state.outage.is_some());
                } else {
                    match admit(&mut state, false, TRIAL_TIMEOUT, now) {
                        Admission::Refused(outage) => prop_assert!(outage.next_trial - now <= 600_000),
                        admitted => {
                            let second = admit(&mut state.clone(), false, TRIAL_TIMEOUT, now);
                            prop_assert_eq!(matches!(second, Admission::Refused(_)), before.outage.is_some());
                            running.push(admitted);
                        }
                    }
                }
            }
        }
    }
}
