//! `promote --trial`: a version that proves worse is replaced by the one before it.

use serde_json::{Value, json};

use crate::support::gateway::schedule;
use crate::support::registry::ID;
use crate::support::{Fixture, assert_holds, eventually};

const PROBE: &str = "health.probe = { probe = true }\nexit_codes.3 = 'NO_ANSWER'";

/// Version 1.0.0 is stable, and 1.1.0, which answers its probe and then runs `script`, is on trial.
fn on_trial(script: &str, time: &str) -> Fixture {
    let place = Fixture::with_versions(&["1.0.0"]);
    place.publish(
        "1.1.0",
        &format!("input=$(cat); case $input in *probe*) echo 1;; *) {script};; esac"),
        PROBE,
        &[],
    );
    assert_holds(
        place.says(&["promote", ID, "--trial", time], 0),
        &["on trial", "1.0.0 comes back"],
    );
    place
}

fn state(place: &Fixture) -> (Value, bool) {
    let listing = &place.json(&["list"])[0];
    (listing["stable"].clone(), listing["on_trial"] == true)
}

#[test]
fn a_version_that_fails_its_probe_is_not_promoted() {
    let place = Fixture::with_versions(&["1.0.0"]);
    place.publish("1.1.0", "exit 3", PROBE, &[]);
    assert_holds(
        place.says(&["promote", ID, "1.1.0", "--trial", "10m"], 2),
        &["failed its probe", "NO_ANSWER"],
    );
    assert_eq!(state(&place), (json!("1.0.0"), false));
}

#[test]
fn a_version_that_crashes_on_trial_is_taken_back_with_no_process_watching() {
    let place = on_trial("kill -SEGV $$", "10m");
    assert_eq!(state(&place), (json!("1.1.0"), true));
    for command in ["remove", "deprecate"] {
        assert_holds(
            place.says(&[command, "test.skill@1.0.0"], 2),
            &["would go back to"],
        );
    }
    // The operator's own mistake says nothing of the version.
    assert_eq!(
        place.dispatch(ID, &["--allow-read", "absent"]).code(),
        "INVALID_CONFIG"
    );
    assert_eq!(place.dispatch(ID, &[]).code(), "EXECUTION_CRASHED");
    assert_eq!(place.dispatch(ID, &[]).payload(), "1.0.0");
    let record = &place.audit(&["--kind", "rollback"])[0];
    assert_eq!(record["caller"], "sandbox");
    assert_holds(&record["details"], &["1.1.0", "EXECUTION_CRASHED"]);
    assert_holds(place.says(&["promote", ID], 2), &["was withdrawn"]);
}

#[test]
fn a_trial_lasts_until_a_call_has_succeeded_after_its_time() {
    let unused = on_trial("kill -SEGV $$", "1ms");
    unused.dispatch(ID, &[]);
    assert_eq!(state(&unused), (json!("1.0.0"), false));

    let place = on_trial("echo $input | grep -q bad && kill -SEGV $$; echo 2", "1ms");
    assert_eq!(place.dispatch(ID, &[]).payload(), 2);
    assert_eq!(place.audit(&["--kind", "trial_passed"]).len(), 1);
    assert_eq!(
        place.dispatch(ID, &["--input", r#"{"bad": 1}"#]).code(),
        "EXECUTION_CRASHED"
    );
    assert_eq!(state(&place), (json!("1.1.0"), false));
}

#[test]
fn a_second_trial_goes_back_to_the_last_version_that_was_not_on_trial() {
    let place = on_trial("echo 2", "10m");
    place.publish("1.2.0", "kill -SEGV $$", "", &[]);
    assert_holds(
        place.says(&["promote", ID, "--trial", "10m"], 0),
        &["no probe", "1.0.0 comes back"],
    );
    place.dispatch(ID, &[]);
    assert_eq!(state(&place), (json!("1.0.0"), false));
}

#[test]
fn a_schedule_takes_a_version_back_after_a_restart_but_not_for_a_device_that_was_dead_before() {
    let place = Fixture::empty();
    place.publish("1.0.0", "grep -q dead && exit 1; echo 1", PROBE, &[]);
    place.publish(
        "1.1.0",
        r#"grep -q dead && exit 1; [ -e "$RUNS" ] && exit 3; echo 2"#,
        PROBE,
        &[],
    );
    let often = "every = '50ms'\nto = ['log']";
    place.configure(
        &(schedule("live", often)
            + &schedule("dead", &format!("{often}\ninput = {{ dead = true }}"))),
    );
    let server = place.serve(&[]);
    eventually(|| !place.messages("dead").is_empty());
    place.says(&["promote", ID, "--trial", "10m"], 0);
    let on_new = |name| {
        place
            .messages(name)
            .iter()
            .filter(|message| message["version"] == "1.1.0")
            .count()
    };
    eventually(|| on_new("dead") > 5 && on_new("live") > 5);
    drop(server);
    assert_eq!(state(&place), (json!("1.1.0"), true));

    place.write("shared/runs", "");
    let server = place.serve(&[]);
    eventually(|| place.messages("live").last().unwrap()["payload"] == 1);
    assert_eq!(state(&place), (json!("1.0.0"), false));
    eventually(|| {
        server
            .logged("alert")
            .iter()
            .any(|line| line["alert"] == "trial_failed")
    });
}
