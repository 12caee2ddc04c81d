use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::observe::{MAX_INPUTS, MAX_SUSPECTS};
use super::*;
use crate::policy::file::HealthRules;
use crate::store::HealthState;

const GOOD: Signal = Signal::KeptContract;
const YEAR: i64 = 365 * 86_400_000;

fn crash() -> Signal {
    Signal::Catastrophic("EXECUTION_CRASHED".into())
}

fn operator(input: impl ToString) -> Applicant {
    Applicant {
        lease: input.to_string(),
        input_hash: input.to_string(),
        ..Applicant::default()
    }
}

fn user(name: &str, input: impl ToString) -> Applicant {
    Applicant {
        caller: Some(name.into()),
        ..operator(input)
    }
}

fn tick(input: &str) -> Applicant {
    Applicant {
        is_tick: true,
        ..operator(input)
    }
}

#[derive(Default)]
struct Skill {
    state: HealthState,
    now: i64,
}

impl Skill {
    fn admit(&mut self, applicant: &Applicant) -> Admission {
        admit(&mut self.state, applicant, None, self.now)
    }

    fn end(&mut self, applicant: &Applicant, admitted: &Admission, signal: &Signal) {
        let rules = HealthRules::default();
        observe(
            &mut self.state,
            applicant,
            admitted,
            signal,
            &rules,
            self.now,
        );
    }

    /// A whole call. Returns the scope of its refusal, or `None` if it ran.
    fn call(&mut self, applicant: Applicant, signal: Signal) -> Option<Scope> {
        match self.admit(&applicant) {
            Admission::Refused(scope, _) => return Some(scope),
            Admission::Wait(trial) => panic!("{trial:?} has ended"),
            admitted => self.end(&applicant, &admitted, &signal),
        }
        None
    }
}

#[test]
fn an_inputs_wait_doubles_up_to_ten_minutes_while_other_inputs_run() {
    let mut skill = Skill::default();
    for seconds in [30, 60, 120, 240, 480, 600, 600] {
        assert_eq!(skill.call(operator("bad"), crash()), None);
        assert!(skill.state.outage.is_some());
        assert_eq!(skill.call(operator("good"), GOOD), None);
        assert!(skill.state.outage.is_none());
        skill.now += seconds * 1000 - 1;
        assert_eq!(skill.call(operator("bad"), GOOD), Some(Scope::Input));
        skill.now += 1;
    }
    assert_eq!(skill.call(operator("bad"), GOOD), None);
    assert_eq!(skill.state, HealthState::default());
}

#[test]
fn three_different_inputs_refuse_everyone_and_each_failed_trial_doubles_that_wait() {
    let mut skill = Skill::default();
    for input in ["a", "b"] {
        skill.call(operator(input), crash());
    }
    for seconds in [30, 60, 120] {
        assert_eq!(skill.call(operator(seconds), crash()), None);
        skill.now += seconds * 1000 - 1;
        assert_eq!(skill.call(user("ada", "good"), GOOD), Some(Scope::Everyone));
        skill.now += 1;
    }
    assert_eq!(skill.call(operator("good"), GOOD), None);
    assert_eq!(skill.call(operator("d"), crash()), None);
    assert_eq!(skill.call(operator("good"), GOOD), None);
}

#[test]
fn two_callers_cannot_have_a_third_refused_and_three_can_only_once() {
    let mut skill = Skill::default();
    for round in 0..3600 {
        skill.now += 1000;
        for name in ["eve", "mallory"] {
            skill.call(user(name, format!("{name} {round}")), crash());
        }
        if round % 100 == 99 {
            assert_eq!(skill.call(user("ada", "good"), GOOD), None);
        }
    }
    let mut skill = Skill::default();
    for name in ["eve", "mallory", "trudy"] {
        skill.call(user(name, name), crash());
    }
    assert_eq!(skill.call(user("ada", "good"), GOOD), Some(Scope::Everyone));
    skill.now += 30_000;
    for input in 0..2 {
        assert_eq!(skill.call(user("eve", input), crash()), None);
    }
    assert_eq!(skill.call(user("ada", "good"), GOOD), None);
    assert_eq!(skill.call(user("eve", "good"), GOOD), Some(Scope::Caller));
}

#[test]
fn callers_who_keep_failing_do_not_add_up_to_a_broken_skill() {
    let mut skill = Skill::default();
    let names = ["eve", "mallory", "trudy"];
    for name in names {
        skill.call(user(name, name), crash());
        skill.call(user("ada", "good"), GOOD);
    }
    for round in 0..1000 {
        skill.now += 1000;
        for name in names {
            let input = format!("{name} {round}");
            assert_eq!(skill.call(user(name, input), crash()), None);
        }
        assert_eq!(skill.call(user("ada", "good"), GOOD), None);
    }
}

#[test]
fn a_common_input_that_fails_for_one_caller_costs_the_others_one_wait() {
    let mut skill = Skill::default();
    let mut refused = 0;
    for second in 0..3600 {
        skill.now = second * 1000;
        skill.call(user("mallory", "{}"), crash());
        refused += skill.call(user("ada", "{}"), GOOD).iter().count();
    }
    assert_eq!(refused, 30);
}

#[test]
fn only_timeouts_in_a_row_count() {
    use Signal::{Inconclusive, TimedOut};
    let mut skill = Skill::default();
    for signal in [TimedOut, TimedOut, GOOD, TimedOut, Inconclusive, TimedOut] {
        assert_eq!(skill.call(operator("a"), signal), None);
        assert_eq!(skill.state.outage, None);
    }
    skill.call(operator("a"), TimedOut);
    assert_eq!(skill.call(operator("a"), GOOD), Some(Scope::Input));
    assert_eq!(skill.state.outage.unwrap().cause, "TIMEOUT");
}

#[test]
fn a_tick_runs_until_three_in_a_row_have_failed_whatever_other_ticks_do() {
    for signal in [crash(), Signal::TimedOut] {
        let mut skill = Skill::default();
        for round in 0..10 {
            skill.now += 1000;
            for absent in ["a", "b", "c"] {
                let refusal = skill.call(tick(absent), signal.clone());
                assert_eq!(refusal.is_some(), round >= 3, "{signal:?} {round}");
            }
            assert_eq!(skill.call(tick("present"), GOOD), None);
        }
    }
}

#[test]
fn a_tick_that_has_failed_waits_for_its_own_input_only() {
    let mut skill = Skill::default();
    while skill.now < 600_000 {
        skill.now += 1000;
        for absent in ["a", "b", "c", "d"] {
            let refusal = skill.call(tick(absent), crash());
            assert!(matches!(refusal, None | Some(Scope::Input)), "{refusal:?}");
        }
        if skill.now == 100_000 {
            assert_eq!(skill.call(operator("e"), crash()), Some(Scope::Everyone));
        }
    }
}

#[test]
fn calls_wait_for_a_trial_unless_it_is_that_of_another_caller_who_has_failed() {
    let mut skill = Skill::default();
    skill.call(user("mallory", "bad"), crash());
    assert_eq!(skill.admit(&user("mallory", "hang")), Admission::Trial);
    assert!(matches!(
        skill.admit(&user("mallory", "b")),
        Admission::Wait(_)
    ));
    assert_eq!(skill.admit(&user("ada", "a")), Admission::Trial);
    let Admission::Wait(adas) = skill.admit(&user("bob", "b")) else {
        panic!("bob did not wait");
    };
    let after_waiting = |skill: &mut Skill, name| {
        admit(&mut skill.state, &user(name, name), Some(&adas), skill.now)
    };
    assert_eq!(after_waiting(&mut skill, "bob"), Admission::Trial);
    assert!(matches!(
        after_waiting(&mut skill, "cy"),
        Admission::Wait(_)
    ));
}

#[test]
fn no_jump_of_the_clock_locks_a_skill_out() {
    for (jump, crashes) in [(-YEAR, 3), (YEAR, 3), (-1000, 1)] {
        let mut skill = Skill {
            now: 50 * YEAR,
            ..Skill::default()
        };
        for input in 0..crashes {
            skill.call(operator(input), crash());
        }
        skill.now += jump;
        assert_eq!(skill.call(operator("good"), GOOD), None);
        let refusal = skill.call(operator(0), GOOD);
        assert_eq!(refusal.is_none(), jump.abs() == YEAR);
    }
}

#[test]
fn what_is_remembered_is_bounded_and_then_forgotten() {
    let mut skill = Skill::default();
    for input in 0..300 {
        let name = (input / 3).to_string();
        assert_eq!(skill.call(user(&name, input), crash()), None);
        if input % 3 == 2 {
            skill.call(operator("good"), GOOD);
        }
    }
    let lengths = (skill.state.inputs.len(), skill.state.suspects.len());
    assert_eq!(lengths, (MAX_INPUTS, MAX_SUSPECTS));
    skill.now += 630_000;
    skill.call(operator("good"), GOOD);
    assert_eq!(skill.state, HealthState::default());
}

#[derive(Clone, Debug)]
enum Event {
    /// The caller, the input and the kind of call.
    Begin(usize, usize, usize),
    End(Index, Index),
    Kill(Index),
    Pass(i64),
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        8 => (0..4usize, 0..7usize, 0..8usize).prop_map(|(a, b, c)| Event::Begin(a, b, c)),
        8 => any::<(Index, Index)>().prop_map(|(call, how)| Event::End(call, how)),
        1 => any::<Index>().prop_map(Event::Kill),
        3 => (-20_000..40_000i64).prop_map(Event::Pass),
        1 => (-YEAR..YEAR).prop_map(Event::Pass),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 500, ..Default::default() })]

    /// The inputs 0 and 1 are good, and the others always fail.
    #[test]
    fn overlapping_calls_keep_the_rules(events in prop::collection::vec(event(), 0..120)) {
        let failures = [crash(), crash(), Signal::TimedOut, Signal::BrokeContract, Signal::Inconclusive];
        let mut skill = Skill::default();
        let mut running: Vec<(Applicant, Admission)> = Vec::new();
        // The inputs that have failed since the skill was last healed.
        let mut failed = BTreeSet::new();
        let is_good = |applicant: &Applicant| applicant.input_hash.as_str() < "2";
        for (number, event) in events.into_iter().enumerate() {
            match event {
                Event::Pass(time) => skill.now += time,
                Event::Begin(caller, input, kind) => {
                    let applicant = Applicant {
                        lease: number.to_string(),
                        caller: (caller > 0).then(|| format!("user {caller}")),
                        is_tick: kind == 0,
                        is_exempt: kind == 1,
                        ..operator(input)
                    };
                    let trial = skill.state.trial.clone();
                    let lost = trial.filter(|trial| running.iter().all(|(call, _)| call.lease != trial.lease));
                    match admit(&mut skill.state, &applicant, lost.as_ref(), skill.now) {
                        Admission::Refused(scope, outage) => {
                            prop_assert!(!applicant.is_exempt && outage.next_trial - skill.now <= 660_000);
                            prop_assert!(scope != Scope::Everyone || failed.len() >= 3);
                            prop_assert!(scope != Scope::Caller || caller > 0);
                            prop_assert!(!is_good(&applicant) || (scope != Scope::Input && !applicant.is_tick));
                        }
                        Admission::Wait(trial) => {
                            prop_assert!(kind > 1 && running.iter().any(|(call, _)| call.lease == trial.lease));
                        }
                        admitted => {
                            prop_assert_eq!(admitted == Admission::Healthy, skill.state.outage.is_none());
                            running.push((applicant, admitted));
                        }
                    }
                }
                _ if running.is_empty() => {}
                Event::Kill(call) => drop(running.remove(call.index(running.len()))),
                Event::End(call, how) => {
                    let (applicant, admitted) = running.remove(call.index(running.len()));
                    let signal = if is_good(&applicant) { &GOOD } else { how.get(&failures) };
                    let was_unhealthy = skill.state.outage.is_some();
                    skill.end(&applicant, &admitted, signal);
                    let is_unhealthy = skill.state.outage.is_some();
                    let heals = *signal == GOOD && admitted != Admission::Healthy;
                    prop_assert_eq!(was_unhealthy && !is_unhealthy, was_unhealthy && heals);
                    prop_assert!(*signal != crash() || is_unhealthy);
                    if *signal == GOOD && !is_unhealthy {
                        failed.clear();
                    } else if signal.cause().is_some() {
                        failed.insert(applicant.input_hash);
                    }
                }
            }
        }
    }
}
