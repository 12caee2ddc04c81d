//! A model test. Random calls, kills, reboots and jumps of the clock drive the real claims, health and retention on a
//! real store. Only the skill and the machine's clocks are simulated.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};
use sandbox_runner::Runner;

use super::*;
use crate::base::json::Json;
use crate::config::retention::Audit;
use crate::exec::{Host, Warmup};
use crate::manifest::Source;
use crate::pipeline::health::{self, Admission, Applicant, Scope, Signal};
use crate::policy::Grants;
use crate::policy::file::HealthRules;
use crate::registry::{Origin, Skill};
use crate::store::simulated::{DAY, HOUR, Machine, YEAR};
use crate::store::{Filter, HealthRecord, HealthState};

const SEEDS: u8 = 24;
const STEPS: usize = 400;
const KEYS: u32 = 24;
const INPUTS: u32 = 6;
const KEY_AGE: i64 = DAY;
const MAX_AGE: i64 = 10 * DAY;

thread_local! {
    static MACHINE: RefCell<Machine> = RefCell::new(Machine::new());
}

fn real_time() -> i64 {
    MACHINE.with_borrow(|machine| machine.time)
}

/// A call whose skill is running.
struct Running {
    report: Report,
    applicant: Applicant,
    admitted: Admission,
    input: u32,
}

struct World<'a> {
    random: TestRng,
    skill: &'a Definition,
    database: Database,
    running: Vec<Running>,
    is_clock_wrong: bool,
    /// The skill crashes on the inputs below this.
    bad_inputs: u32,
    /// When each key last ran, and when each record was written, in real time.
    runs: BTreeMap<u32, i64>,
    records: BTreeMap<i64, i64>,
    /// The inputs that have failed since the skill last proved healthy, and those that ever have for each caller.
    failed: BTreeSet<u32>,
    failed_for: BTreeSet<(Option<String>, u32)>,
    /// What has happened at least once, to show that the test reaches it.
    seen: &'a mut BTreeSet<&'static str>,
}

impl World<'_> {
    fn pick<T: Copy>(&mut self, all: &[T]) -> T {
        all[self.random.random_range(0..all.len())]
    }

    fn step(&mut self) {
        match self.random.random_range(0..20) {
            0..7 => self.begin_call(),
            7..14 => {
                if let Some(call) = self.take_running() {
                    self.end_call(call);
                }
            }
            // A kill releases the call's lease, and nothing else.
            14 => drop(self.take_running()),
            15..18 => {
                let time = self.pick(&[10, 5000, 40_000, HOUR, 9 * HOUR, 2 * DAY]);
                MACHINE.with_borrow_mut(|machine| machine.run(time));
            }
            18 => self.change_clock(),
            _ => self.reboot(),
        }
        self.check_records();
    }

    fn take_running(&mut self) -> Option<Running> {
        let count = self.running.len();
        (count > 0).then(|| self.running.remove(self.random.random_range(0..count)))
    }

    /// Makes a right clock wrong, or corrects a wrong one.
    fn change_clock(&mut self) {
        let errors = [2 * YEAR, 3 * DAY, HOUR, -HOUR, -3 * DAY, -real_time()];
        let error = if self.is_clock_wrong {
            0
        } else {
            self.pick(&errors)
        };
        self.set_clock_error(error);
        self.database.write(|tx| tx.now()).unwrap();
    }

    fn reboot(&mut self) {
        self.running.clear();
        let downtime = self.pick(&[1000, 14 * HOUR, 2 * DAY]);
        MACHINE.with_borrow_mut(|machine| machine.reboot(downtime));
        if !self.is_clock_wrong && self.random.random_range(0..4) == 0 {
            // The clock comes up some days ahead, and NTP corrects it after a few calls.
            self.set_clock_error(3 * DAY);
            (0..3).for_each(|_| self.begin_call());
            return self.change_clock();
        }
        // Not among these is what no store can tell from a downtime: a clock that comes up some days ahead and stays so.
        let errors = [0, 0, 0, -real_time(), 2 * YEAR, -3 * DAY];
        let choices = if self.is_clock_wrong { 4 } else { errors.len() };
        let error = self.pick(&errors[..choices]);
        self.set_clock_error(error);
        self.database.write(|tx| tx.now()).unwrap();
    }

    fn set_clock_error(&mut self, error: i64) {
        self.is_clock_wrong = error != 0;
        MACHINE.with_borrow_mut(|machine| machine.set_clock_error(error));
    }

    fn begin_call(&mut self) {
        let key = self.random.random_range(0..KEYS);
        let input = key % INPUTS;
        let mut report = Report::begin(&Request::default());
        let id = report.result.execution_id.clone();
        report.lease = Some(lease(&self.database, &id).unwrap());
        let keys = [Key {
            name: key.to_string(),
            lifetime: Duration::from_millis(KEY_AGE as u64),
            is_idempotency_key: true,
        }];
        let ours = Claim {
            execution_id: id.clone(),
            inputs: vec![input.to_string()],
            idempotent: false,
            permissions: Vec::new(),
            caller: String::new(),
            identity: String::new(),
            is_flow: false,
            progress: None,
            wall: None,
        };
        let claimed = self
            .database
            .write(|tx| try_claim(tx, &keys, &ours, &report.if_lost()));
        let outcome = match claimed {
            Ok(ClaimOutcome::Ours(_)) => return self.admit(report, key, input),
            Ok(ClaimOutcome::Running(_)) => "a duplicate waits",
            Ok(ClaimOutcome::Answered(..)) => "a duplicate is answered",
            Err(failure) if failure.is(Code::OUTCOME_UNKNOWN) => "a duplicate finds a lost call",
            Err(failure) => panic!("{failure}"),
        };
        self.seen.insert(outcome);
    }

    fn admit(&mut self, mut report: Report, key: u32, input: u32) {
        let applicant = Applicant {
            lease: report.result.execution_id.clone(),
            input_hash: input.to_string(),
            caller: self
                .pick(&[None, None, Some("ada"), Some("bo")])
                .map(String::from),
            ..Applicant::default()
        };
        let admitted = self.change_health(|tx, state, now| {
            match health::admit(state, &applicant, None, now) {
                Admission::Wait(trial) if !tx.is_running(&trial.lease).unwrap() => {
                    health::admit(state, &applicant, Some(&trial), now)
                }
                admitted => admitted,
            }
        });
        let unadmitted = match admitted {
            // Its caller gives up waiting.
            Admission::Wait(_) => Code::CANCELLED,
            Admission::Refused(scope, _) => {
                self.check_refusal(scope, &applicant, input);
                Code::SKILL_UNHEALTHY
            }
            _ => {
                self.check_run(key);
                return self.running.push(Running {
                    report,
                    applicant,
                    admitted,
                    input,
                });
            }
        };
        report.result.conclude(Err(unadmitted.because("")));
        self.record(&report);
    }

    fn end_call(&mut self, mut call: Running) {
        let result = &mut call.report.result;
        if call.input < self.bad_inputs {
            result.effect = Effect::Unknown;
            result.conclude(Err(Code::EXECUTION_CRASHED.because("")));
            self.failed.insert(call.input);
            self.failed_for
                .insert((call.applicant.caller.clone(), call.input));
        } else {
            result.effect = Effect::Answered;
            result.conclude(Ok(Json::default()));
            if call.admitted != Admission::Healthy {
                self.failed.clear();
            }
        }
        let signal = Signal::of(result.error.as_ref());
        let rules = HealthRules::default();
        self.change_health(|_, state, now| {
            health::observe(state, &call.applicant, &call.admitted, &signal, &rules, now)
        });
        // One in ten is killed before its last write.
        if self.random.random_range(0..10) > 0 {
            self.record(&call.report);
        }
    }

    fn change_health<T>(&self, change: impl FnOnce(&Tx, &mut HealthState, i64) -> T) -> T {
        let key = self.skill.health_key();
        let changed = self.database.write(|tx| {
            let mut state = tx
                .health(key)?
                .map(|record| record.state)
                .unwrap_or_default();
            let answer = change(tx, &mut state, tx.now()?.wall);
            let record = HealthRecord {
                skill_id: String::new(),
                version: String::new(),
                content_digest: String::new(),
                grants_digest: String::new(),
                state,
            };
            tx.set_health(key, &record).map(|()| answer)
        });
        changed.unwrap()
    }

    fn record(&self, report: &Report) {
        let bounds = Audit {
            max_age: Duration::from_millis(MAX_AGE as u64),
            ..Audit::default()
        };
        let recorded = self.database.write(|tx| {
            tx.mark_ended(&report.result.execution_id)?;
            tx.append(Record {
                time: clock::timestamp(tx.now()?.wall),
                ..report.to_record(None)
            })?;
            settle(tx, self.skill, report, &Results::default())?;
            tx.prune(&bounds)
        });
        recorded.unwrap();
    }

    fn check_run(&mut self, key: u32) {
        if let Some(earlier) = self.runs.insert(key, real_time()) {
            let age = real_time() - earlier;
            assert!(age >= KEY_AGE, "key {key} ran again after {age} ms");
            self.seen.insert("a key expires");
        }
    }

    fn check_refusal(&mut self, scope: Scope, applicant: &Applicant, input: u32) {
        if input < self.bad_inputs {
            self.seen.insert("a bad input is refused");
            return;
        }
        let failures = match scope {
            Scope::Input => 0,
            Scope::Caller => self
                .failed_for
                .iter()
                .filter(|(caller, _)| *caller == applicant.caller)
                .count(),
            Scope::Everyone => self.failed.len(),
        };
        assert!(
            failures >= 3,
            "a good input was refused for {scope:?} after {failures} others failed"
        );
        self.seen.insert("a good input is refused");
    }

    fn check_records(&mut self) {
        let mut stored = BTreeSet::new();
        let read = self.database.read(|tx| {
            tx.audit(&Filter::default(), |entry| {
                stored.insert(entry.seq);
                Ok(())
            })
        });
        read.unwrap();
        for seq in &stored {
            self.records.entry(*seq).or_insert_with(real_time);
        }
        for (seq, written) in self.records.extract_if(.., |seq, _| !stored.contains(seq)) {
            let age = real_time() - written;
            assert!(age >= MAX_AGE, "record {seq} was lost after {age} ms");
            self.seen.insert("a record is pruned");
        }
    }
}

#[test]
fn under_kills_and_clock_jumps_no_key_runs_twice_no_record_is_lost_and_no_good_input_is_blamed() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(
        folder.path().join("skill.toml"),
        "id = 'pay'\ncommand = ['cat']",
    )
    .unwrap();
    let source = Source::read(folder.path()).unwrap();
    let host = Host::new(Runner::new(), None);
    let skill = Skill::load_from(
        Origin::Path,
        source,
        &Grants::new(),
        &host,
        Warmup::OnFirstCall,
    )
    .unwrap();

    let mut seen = BTreeSet::new();
    for seed in 0..SEEDS {
        println!("seed {seed}");
        MACHINE.set(Machine::new());
        let home = tempfile::tempdir().unwrap();
        let mut world = World {
            random: TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]),
            skill: &skill.definition,
            database: Database::sqlite(home.path().into())
                .with_clocks(|| MACHINE.with_borrow(Machine::reading)),
            running: Vec::new(),
            is_clock_wrong: false,
            bad_inputs: 1 + u32::from(seed) % (INPUTS - 1),
            runs: BTreeMap::new(),
            records: BTreeMap::new(),
            failed: BTreeSet::new(),
            failed_for: BTreeSet::new(),
            seen: &mut seen,
        };
        (0..STEPS).for_each(|_| world.step());
    }
    let expected = [
        "a bad input is refused",
        "a duplicate finds a lost call",
        "a duplicate is answered",
        "a duplicate waits",
        "a good input is refused",
        "a key expires",
        "a record is pruned",
    ];
    assert_eq!(seen, expected.into());
}
