//! A schedule's calls are recorded when their outcome changes, and counted while it repeats. So a poll writes nothing to
//! the disk for as long as nothing happens.

use std::collections::BTreeMap;
use std::mem::take;
use std::sync::Mutex;

use serde_json::json;

use crate::base::clock;
use crate::base::sync::lock;
use crate::result::{CallResult, Code};
use crate::store::{Kind, Record};

/// What one schedule's calls have given lately, with the calls that those have made.
#[derive(Debug)]
pub struct Repeats {
    /// The `caller` of its records.
    caller: String,
    state: Mutex<State>,
}

/// How a call compares with the last one that was recorded.
#[derive(Clone, Debug)]
pub enum Seen {
    /// It has been counted.
    Repeat,
    /// It needs a record, after these records of what was counted before it.
    Change { counts: Vec<Record> },
}

#[derive(Debug, Default)]
struct State {
    /// By skill id, and by step for a flow's calls.
    recorded: BTreeMap<(Option<String>, Option<String>), Outcome>,
    /// By skill id and version.
    counts: BTreeMap<(Option<String>, Option<String>), Count>,
}

/// A payload is no part of it: readings differ all the time.
#[derive(Debug, PartialEq)]
struct Outcome {
    version: Option<String>,
    status: &'static str,
    code: Option<String>,
    fallback: Option<String>,
    has_warnings: bool,
}

#[derive(Debug)]
struct Count {
    since: String,
    successes: u64,
    /// By code.
    failures: BTreeMap<String, u64>,
    skipped: u64,
}

impl Repeats {
    pub fn new(caller: String) -> Self {
        Self {
            caller,
            state: Mutex::default(),
        }
    }

    pub(super) fn observe(&self, result: &CallResult, step: Option<&str>) -> Seen {
        let outcome = Outcome::of(result);
        let key = (result.skill_id.clone(), step.map(String::from));
        let mut state = lock(&self.state);
        let is_repeat = state.recorded.get(&key).is_some_and(|last| {
            // A dead device's ticks are refused between its trials. That is the same failure going on.
            let is_waiting = result.is_any(&[Code::SKILL_UNHEALTHY]) && last.code.is_some();
            *last == outcome || (is_waiting && last.version == outcome.version)
        });
        if !is_repeat {
            state.recorded.insert(key, outcome);
            let counts = self.to_records(&mut state);
            return Seen::Change { counts };
        }
        let count = state.count(key.0, outcome.version, &result.time);
        match outcome.code {
            Some(code) => *count.failures.entry(code).or_default() += 1,
            None => count.successes += 1,
        }
        Seen::Repeat
    }

    /// Has the next outcomes recorded whatever they are. It is for when a record could not be written.
    pub(super) fn record_next(&self) {
        lock(&self.state).recorded.clear();
    }

    /// Counts ticks that made no call of the skill `skill_id`.
    pub fn add_skipped(&self, skill_id: &str, ticks: u64) {
        let mut state = lock(&self.state);
        let skill_id = Some(skill_id.to_owned());
        let last = state.recorded.get(&(skill_id.clone(), None));
        let version = last.and_then(|last| last.version.clone());
        let now = clock::timestamp(clock::now());
        state.count(skill_id, version, &now).skipped += ticks;
    }

    /// The records of all that has been counted. The counts begin again.
    pub fn take_counts(&self) -> Vec<Record> {
        self.to_records(&mut lock(&self.state))
    }

    fn to_records(&self, state: &mut State) -> Vec<Record> {
        let to_record = |((skill_id, version), count): (_, Count)| Record {
            skill_id,
            version,
            details: json!({
                "successes": count.successes,
                "failures": count.failures,
                "skipped": count.skipped,
                "since": count.since,
            }),
            ..Record::new(Kind::Count, &self.caller)
        };
        take(&mut state.counts).into_iter().map(to_record).collect()
    }
}

impl State {
    fn count(&mut self, id: Option<String>, version: Option<String>, time: &str) -> &mut Count {
        self.counts.entry((id, version)).or_insert_with(|| Count {
            since: time.into(),
            successes: 0,
            failures: BTreeMap::new(),
            skipped: 0,
        })
    }
}

impl Outcome {
    fn of(result: &CallResult) -> Self {
        Self {
            version: result.version.clone(),
            status: result.status.name(),
            code: result.error.as_ref().map(|failure| failure.code.clone()),
            fallback: result.fallback.as_ref().map(|used| used.tier.clone()),
            has_warnings: !result.warnings.is_empty(),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::base::json::Json;

    const CODES: [Option<Code>; 4] = [
        None,
        Some(Code::TIMEOUT),
        Some(Code::BUSY),
        Some(Code::SKILL_UNHEALTHY),
    ];

    fn result(kind: usize) -> CallResult {
        let mut result = CallResult::begin();
        result.conclude(CODES[kind].map_or(Ok(Json::default()), |code| Err(code.because("why"))));
        result
    }

    fn total(counts: &[Record]) -> usize {
        let of_record = |record: &Record| {
            let failures = record.details["failures"].as_object().unwrap().values();
            let all = failures.chain([&record.details["successes"]]);
            all.map(|count| count.as_u64().unwrap() as usize)
                .sum::<usize>()
        };
        counts.iter().map(of_record).sum()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn each_call_is_recorded_or_counted_once_and_each_change_is_recorded(kinds in prop::collection::vec(0..4usize, 0..40)) {
            let repeats = Repeats::new("schedule:a".into());
            let mut accounted = 0;
            let mut last = None;
            for (number, &kind) in kinds.iter().enumerate() {
                let goes_on = last == Some(kind) || (kind == 3 && last.is_some_and(|last| last > 0));
                match repeats.observe(&result(kind), None) {
                    Seen::Repeat => prop_assert!(goes_on),
                    Seen::Change { counts } => {
                        accounted += total(&counts) + 1;
                        prop_assert!(!goes_on && accounted == number + 1);
                        last = Some(kind);
                    }
                }
            }
            prop_assert_eq!(accounted + total(&repeats.take_counts()), kinds.len());
        }
    }
}
