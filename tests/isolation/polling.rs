//! `exec --every`.

use std::io::{BufRead, BufReader};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::support::{Fixture, assert_holds};

/// The first `count` results. The poller must then stop cleanly on a signal.
fn poll(skill: &Fixture, flags: &[&str], count: usize) -> Vec<Value> {
    let mut poller = skill
        .exec_command(&[&["--every", "20ms"], flags].concat())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(poller.stdout.take().unwrap()).lines();
    let results = lines
        .by_ref()
        .take(count)
        .map(|line| serde_json::from_str(&line.unwrap()).unwrap());
    let results: Vec<_> = results.collect();
    kill(Pid::from_raw(poller.id() as i32), Signal::SIGTERM).unwrap();
    lines.for_each(drop);
    assert_eq!(
        (poller.wait().unwrap().code(), results.len()),
        (Some(0), count)
    );
    results
}

#[test]
fn polls_share_a_slot_and_never_overlap() {
    let script = r#"cd "$SKILL_STATE"; echo >>ticks; sleep 0.05; echo "[$(wc -l <ticks), \"$HOME $(readlink /proc/self/ns/user)\"]""#;
    let results = poll(&Fixture::sh(script, ""), &["--allow-state"], 4);
    for (number, result) in (1..).zip(&results) {
        assert_eq!(result["payload"][0], number, "{result}");
    }
    assert_eq!(results[1]["payload"][1], results[3]["payload"][1]);
}

#[test]
fn polling_goes_on_through_failures_that_may_pass() {
    let codes = |skill: &Fixture, flags| {
        poll(skill, flags, 2)
            .iter()
            .map(|result| result["error"]["code"].clone())
            .collect::<Vec<_>>()
    };
    let skill = Fixture::sh("exit 9", "");
    assert_eq!(
        codes(&skill, &["--allow-device", "absent"]),
        ["DEVICE_UNAVAILABLE"; 2]
    );
    assert_eq!(codes(&skill, &[]), ["EXECUTION_CRASHED", "SKILL_UNHEALTHY"]);
}

#[test]
fn polling_stops_at_what_only_the_operator_can_mend() {
    let skill = Fixture::command(&["no-such-program"], "");
    skill
        .exec(&["--every", "20ms"])
        .fails("START_FAILED", "no-such-program");
    skill
        .exec(&["--every", "20ms", "--input", "{"])
        .fails("INVALID_INPUT", "");
    assert_holds(
        skill.says(&["exec", "./skill", "--every", "5"], 2),
        &["--every"],
    );

    skill.set(&["echo", "1"], "");
    let mut poller = skill.exec_command(&["--every", "20ms"]).spawn().unwrap();
    drop(poller.stdout.take());
    assert_eq!(poller.wait().unwrap().code(), Some(3));
}
