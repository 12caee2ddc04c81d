//! What the store holds after a kill, and on a full disk.

use std::collections::BTreeSet;
use std::process::Command;
use std::time::Instant;

use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};
use serde_json::Value;

use crate::support::registry::ID;
use crate::support::{BINARY, Fixture, assert_holds, needs};

#[test]
fn after_a_kill_at_any_point_the_store_verifies_and_holds_each_answer() {
    let (place, mut random) = (
        Fixture::empty(),
        TestRng::deterministic_rng(RngAlgorithm::ChaCha),
    );
    let script = "cat >>$RUNS; echo 1";
    place.publish("1.0.0", script, "", &[]);
    let (mut answered, mut cut_off, mut whole) = (BTreeSet::new(), 0, None);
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

#[test]
fn a_full_disk_is_a_clear_error_and_loses_nothing() {
    needs!("namespaces");
    let place = Fixture::empty();
    place.version("1.0.0", "echo >>$RUNS; echo 1", "");
    let script = r#"mkdir home; mount -t tmpfs -o size=2m none home
        "$0" publish ./skill --allow-write shared; "$0" exec test.skill --idempotency-key k
        "$0" audit export >before; head -c 2m /dev/zero >home/filler
        "$0" exec test.skill; echo exec $?; sed -i s/1.0.0/1.1.0/ skill/skill.toml
        head -c 2m /dev/zero >>home/filler; "$0" publish ./skill; echo publish $?
        rm home/filler; "$0" audit verify; "$0" audit export | head -2 | cmp - before && "$0" exec test.skill --idempotency-key k"#;
    let mut unshare = Command::new("unshare");
    let unshare = unshare
        .args(["-Urm", "sh", "-c", script, BINARY])
        .env("SANDBOX_HOME", place.path("home"));
    let output = crate::support::feed(unshare.current_dir(place.path("")), b"");
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_holds(
        &said,
        &[
            "disk is full",
            "exec 3\n",
            "publish 3\n",
            "is intact",
            "\"deduplicated\":true",
        ],
    );
    assert_eq!(place.runs().len(), 1, "{said}");
}
