//! When a skill becomes unhealthy, and when it gets another chance. Plain functions of its standing
//! and the time, in milliseconds since 1970.

use std::time::Duration;

use crate::clock::millis;
use crate::failure::{Code, Failure, Level, Source};
use crate::skill::policy::HealthRules;
use crate::store::{Outage, Standing, Suspect};

/// What a call shows of a skill.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Sign {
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

impl Sign {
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
            (_, sign @ (Self::Catastrophic(_) | Self::Nothing)) => sign,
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

/// A trial holds off the next for `lease`, so that there is only one, and another if its supervisor
/// dies.
pub fn admit(standing: &mut Standing, force: bool, lease: Duration, now: i64) -> Admission {
    match &mut standing.outage {
        None => Admission::Healthy,
        Some(_) if force => Admission::Forced,
        Some(outage) if holds(outage, now) => Admission::Refused(outage.clone()),
        Some(outage) => {
            (outage.decided, outage.next_trial) = (now, now + millis(lease));
            Admission::Trial
        }
    }
}

/// A gateway's clock may go back by years when it boots.
fn holds(outage: &Outage, now: i64) -> bool {
    (outage.decided - CLOCK_SLACK..outage.next_trial).contains(&now)
}

/// The outage of a caller who is suspected, if that is `caller`.
pub fn barred<'a>(standing: &'a Standing, caller: Option<&str>, now: i64) -> Option<&'a Outage> {
    let suspect = standing
        .suspects
        .iter()
        .find(|suspect| Some(&*suspect.caller) == caller)?;
    holds(&suspect.outage, now).then_some(&suspect.outage)
}

/// After `observe`, which found the outage `before`. One caller's input must not keep a skill down
/// for all: whoever brings it down gets their trial after the others, and if they do it again, only
/// their own wait grows.
pub fn blame(
    standing: &mut Standing,
    before: Option<&Outage>,
    caller: Option<&str>,
    sign: &Sign,
    rules: &HealthRules,
    now: i64,
) {
    /// How long the others' trial comes first, at most.
    const HEAD_START: i64 = 5000;
    const MAX_SUSPECTS: usize = 16;
    let (least, most) = (
        millis(rules.wait.min(rules.max_wait)),
        millis(rules.max_wait),
    );
    standing
        .suspects
        .retain(|suspect| now <= suspect.outage.next_trial + most);
    let Some(caller) = caller else { return };
    let known = standing
        .suspects
        .iter_mut()
        .find(|suspect| suspect.caller == caller);
    let fresh = standing
        .outage
        .as_mut()
        .filter(|outage| *sign != Sign::Nothing && Some(&**outage) != before);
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
            standing.suspects.push(Suspect {
                caller: caller.into(),
                outage,
            });
            standing
                .suspects
                .drain(..standing.suspects.len().saturating_sub(MAX_SUSPECTS));
        }
        (None, Some(suspect)) if *sign == Sign::KeptContract => suspect.outage.wait = 0,
        (None, _) => {}
    }
}

/// A clock that is only being corrected does not start a second trial.
const CLOCK_SLACK: i64 = 60_000;

pub fn observe(
    standing: &mut Standing,
    admitted: &Admission,
    sign: &Sign,
    rules: &HealthRules,
    now: i64,
) {
    let cause = match sign {
        Sign::Catastrophic(code) => code,
        Sign::BrokeContract => Code::INVALID_OUTPUT.name,
        Sign::FailedProbe => "PROBE_FAILED",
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
    match (&mut standing.outage, admitted, sign) {
        (None, _, Sign::Nothing) => {}
        (None, _, Sign::KeptContract | Sign::BrokeContract) => standing.timeouts = 0,
        (None, _, Sign::TimedOut) if standing.timeouts + 1 < rules.timeouts => {
            standing.timeouts += 1
        }
        (None, _, Sign::PassedProbe) => standing.probes = 0,
        (None, _, Sign::FailedProbe) if standing.probes + 1 < rules.probes => standing.probes += 1,
        (None, ..) => {
            (standing.timeouts, standing.probes, standing.outage) =
                (0, 0, outage(now, millis(rules.wait)))
        }
        (Some(_), Admission::Trial | Admission::Forced, Sign::KeptContract | Sign::PassedProbe) => {
            standing.outage = None
        }
        (Some(old), Admission::Trial, Sign::Nothing) => (old.decided, old.next_trial) = (now, now),
        (Some(old), Admission::Trial, _) => {
            standing.outage = outage(old.since, old.wait.saturating_mul(2))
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

    fn crash() -> Sign {
        Sign::Catastrophic("EXECUTION_CRASHED".into())
    }

    /// A whole call at `now`, if it is let in.
    fn call(standing: &mut Standing, sign: &Sign, now: i64) -> Admission {
        let admitted = admit(standing, false, LEASE, now);
        if !matches!(admitted, Admission::Refused(_)) {
            observe(standing, &admitted, sign, &HealthRules::default(), now);
        }
        admitted
    }

    #[test]
    fn the_wait_doubles_from_thirty_seconds_up_to_ten_minutes() {
        let (mut standing, mut now) = (Standing::default(), 0);
        for seconds in [30, 60, 120, 240, 480, 600, 600] {
            call(&mut standing, &crash(), now);
            now += seconds * 1000;
            assert!(matches!(
                admit(&mut standing, false, LEASE, now - 1),
                Admission::Refused(_)
            ));
        }
        assert_eq!(
            call(&mut standing, &Sign::KeptContract, now),
            Admission::Trial
        );
        assert_eq!(standing, Standing::default());
    }

    #[test]
    fn one_callers_crashes_cost_the_others_one_outage() {
        let (mut standing, rules, mut refused) =
            (Standing::default(), HealthRules::default(), [0, 0]);
        for now in (0..3_600_000).step_by(1000) {
            for (index, (caller, sign)) in [("mallory", crash()), ("alice", Sign::KeptContract)]
                .into_iter()
                .enumerate()
            {
                let before = standing.outage.clone();
                if barred(&standing, Some(caller), now).is_some()
                    || matches!(call(&mut standing, &sign, now), Admission::Refused(_))
                {
                    refused[index] += 1;
                } else {
                    blame(
                        &mut standing,
                        before.as_ref(),
                        Some(caller),
                        &sign,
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
        let mut standing = Standing::default();
        for sign in [
            Sign::TimedOut,
            Sign::TimedOut,
            Sign::KeptContract,
            Sign::TimedOut,
            Sign::Nothing,
            Sign::TimedOut,
        ] {
            call(&mut standing, &sign, 0);
            assert_eq!(standing.outage, None);
        }
        call(&mut standing, &Sign::TimedOut, 0);
        assert_eq!(standing.outage.unwrap().cause, "TIMEOUT");
    }

    #[test]
    fn a_lost_trial_or_a_clock_set_back_does_not_lock_a_skill_out() {
        let (mut standing, start) = (Standing::default(), 1_000_000_000);
        call(&mut standing, &crash(), start);
        assert_eq!(
            admit(&mut standing, false, LEASE, start + 30_000),
            Admission::Trial
        );
        assert_eq!(
            admit(&mut standing, false, LEASE, start + 50_000),
            Admission::Trial
        );
        assert_eq!(admit(&mut standing, false, LEASE, 5), Admission::Trial);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        /// Each step lets time pass, and then starts a call or ends one of those that are running.
        #[test]
        fn overlapping_calls_keep_the_rules(
            steps in prop::collection::vec((0..15_000i64, any::<Option<(prop::sample::Index, prop::sample::Index)>>()), 0..80),
        ) {
            let signs = [Sign::KeptContract, Sign::BrokeContract, Sign::TimedOut, crash(), Sign::Nothing];
            let (mut standing, mut now, mut running) = (Standing::default(), 0, Vec::new());
            for (pause, ending) in steps {
                now += pause;
                let before = standing.clone();
                if let Some((which, sign)) = ending.filter(|_| !running.is_empty()) {
                    let (admitted, sign) = (running.remove(which.index(running.len())), sign.get(&signs));
                    observe(&mut standing, &admitted, sign, &HealthRules::default(), now);
                    let healed = before.outage.is_some() && standing.outage.is_none();
                    prop_assert!(!healed || (admitted == Admission::Trial && *sign == Sign::KeptContract));
                    prop_assert!(*sign != crash() || standing.outage.is_some());
                } else {
                    match admit(&mut standing, false, LEASE, now) {
                        Admission::Refused(outage) => prop_assert!(outage.next_trial - now <= 600_000),
                        admitted => {
                            let second = admit(&mut standing.clone(), false, LEASE, now);
                            prop_assert_eq!(matches!(second, Admission::Refused(_)), before.outage.is_some());
                            running.push(admitted);
                        }
                    }
                }
            }
        }
    }
}
