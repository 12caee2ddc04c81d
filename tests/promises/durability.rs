//! What the store holds after a kill, and when its files or its clock cannot be trusted.

// A static binary preloads no library.
#[cfg(target_env = "gnu")]
mod clock;
mod replaced;

use std::collections::BTreeSet;
use std::time::Instant;

use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};
use serde_json::Value;

use crate::support::Fixture;
use crate::support::registry::ID;

#[test]
fn after_a_kill_at_any_point_the_store_verifies_and_holds_each_answer() {
    let place = Fixture::empty();
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let script = "cat >>$RUNS; echo 1";
    place.publish("1.0.0", script, "", &[]);
    let mut answered = BTreeSet::new();
    let mut cut_off = 0;
    let mut whole = None;
    for point in 0..=200 {
        let key = point.to_string();
        let flags = ["--idempotency-key", &key, "--input", &key];
        place.version(&format!("1.{point}.1"), script, "");
        let publishes = point % 10 == 9;
        let began = Instant::now();
        let mut first = if publishes {
            place.sandbox(&["publish", "./skill"]).spawn().unwrap()
        } else {
            place.start(ID, &flags)
        };
        // The points are spread over the time that the last whole call took, and a little more.
        if let Some(whole) = whole {
            std::thread::sleep(std::time::Duration::mul_f64(
                whole,
                random.random_range(0.0..1.3),
            ));
            first.kill().unwrap();
        }
        let output = first.wait_with_output().unwrap();
        let answer = serde_json::from_slice::<Value>(&output.stdout).ok();
        cut_off += usize::from(answer.is_none() && !publishes);
        if publishes && !output.stdout.is_empty() {
            place.says(&["show", &format!("{ID}@1.{point}.1")], 0);
        }
        whole = whole.or(Some(began.elapsed()));

        let began = Instant::now();
        let second = place.dispatch(ID, &flags);
        if second.json["attempts"] == 1 {
            whole = Some(began.elapsed());
        }
        assert!(
            second.code() == "success" || (second.code() == "OUTCOME_UNKNOWN" && answer.is_none()),
            "{second:?}"
        );
        answered.extend(
            answer
                .iter()
                .chain([&second.json])
                .map(|result| format!("{} {}", result["execution_id"], result["status"])),
        );
        place.says(&["audit", "verify"], 0);
    }
    let recorded = BTreeSet::from_iter(
        place
            .audit(&[])
            .iter()
            .map(|record| format!("{} {}", record["execution_id"], record["status"])),
    );
    assert!(
        answered.is_subset(&recorded) && cut_off > 20,
        "{cut_off} were cut off"
    );
    assert_eq!(BTreeSet::from_iter(place.runs()).len(), place.runs().len());
    for version in place.json(&["show", ID])["versions"].as_array().unwrap() {
        place.says(
            &["check", &format!("{ID}@{}", version.as_str().unwrap())],
            0,
        );
    }
}
