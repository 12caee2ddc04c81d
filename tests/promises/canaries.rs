//! Canaries and probes.

use serde_json::{Value, json};

use crate::support::registry::{ID, each};
use crate::support::{Fixture, assert_holds, needs};

const REFUSES: &str = r#"echo '{"error": {"code": "NO"}}'; exit 1"#;

fn versions(place: &Fixture, name: &str, users: std::ops::Range<u32>) -> Vec<Value> {
    users
        .map(|user| place.dispatch(name, &["--user", &user.to_string()]).json["version"].clone())
        .collect()
}

fn with_canary(script: &str, rest: &str, flags: &[&str]) -> Fixture {
    let place = Fixture::with_versions(&["1.0.0"]);
    place.publish("1.1.0", script, rest, &[]);
    place.says(&[&["canary", ID, "1.1.0", "--percent"], flags].concat(), 0);
    place
}

#[test]
fn a_canary_keeps_its_users_and_an_exact_version_takes_no_part() {
    let place = with_canary("echo 1", "", &["50"]);
    let first = versions(&place, ID, 0..12);
    assert!(first.contains(&json!("1.0.0")) && first.contains(&json!("1.1.0")));
    assert_eq!(versions(&place, ID, 0..12), first);
    place.says(&["canary", ID, "1.1.0", "--percent", "100%"], 0);
    assert_eq!(
        [
            versions(&place, ID, 0..2),
            versions(&place, "test.skill@1.0.0", 0..2)
        ],
        [["1.1.0"; 2], ["1.0.0"; 2]]
    );
    place.says(&["canary", ID, "1.1.0", "--percent", "0"], 0);
    assert_eq!(
        [
            versions(&place, ID, 0..2),
            versions(&place, "test.skill@canary", 0..2)
        ],
        [["1.0.0"; 2], ["1.1.0"; 2]]
    );
    place.says(&["promote", ID], 0);
    let shown = place.json(&["show", ID]);
    assert_eq!(
        [&shown["stable"], &shown["canary"]],
        [&json!("1.1.0"), &Value::Null]
    );
}

#[test]
fn a_canary_that_crashes_is_withdrawn_and_not_promoted_by_mistake() {
    let place = with_canary("exit 9", "", &["100"]);
    assert_eq!(versions(&place, ID, 0..2), ["1.1.0", "1.0.0"]);
    assert_eq!(
        each(&place.audit(&["--kind", "canary_withdrawn"]), "details"),
        json!([{"reason": "it turned unhealthy"}])
    );
    assert_holds(place.says(&["promote", ID], 2), &["was withdrawn"]);
    assert_holds(
        place.says(&["canary", ID, "1.1.0", "--percent", "1"], 2),
        &["unhealthy"],
    );
}

#[test]
fn a_canary_that_fails_more_is_withdrawn() {
    let place = with_canary(REFUSES, "", &["100"]);
    assert_eq!(versions(&place, ID, 0..21)[19..], ["1.1.0", "1.0.0"]);
    assert_holds(
        place.says(&["show", ID], 0),
        &["20 of its last 20 calls failed"],
    );
}

#[test]
fn a_canary_that_is_slower_is_withdrawn() {
    needs!("sqlite");
    let place = Fixture::with_versions(&["1.0.0"]);
    versions(&place, ID, 0..10);
    // Whatever this host's load, the stable version is on record as quick.
    place.sql("UPDATE audit SET body = json_replace(body, '$.duration_ms', 1)");
    place.publish("1.1.0", "sleep 0.03; echo 1", "", &[]);
    place.says(&["canary", ID, "1.1.0", "--percent", "100"], 0);
    assert_eq!(versions(&place, ID, 0..21)[19..], ["1.1.0", "1.0.0"]);
    assert_holds(place.says(&["show", ID], 0), &["and stable's 1 ms"]);
}

#[test]
fn a_canary_that_will_not_load_costs_no_call() {
    let place = Fixture::with_versions(&["1.0.0"]);
    let gone = place.write("gone", "");
    place.publish("1.1.0", "echo 1", "", &["--allow-read", "gone"]);
    place.says(&["canary", ID, "1.1.0", "--percent", "100"], 0);
    std::fs::remove_file(gone).unwrap();
    assert_eq!(place.dispatch(ID, &[]).payload(), "1.0.0");
    assert_holds(place.says(&["show", ID], 0), &["it would not load"]);
}

#[test]
fn a_good_canary_gains_share_and_rollback_withdraws_it() {
    let place = with_canary("echo 1", "", &["10", "--ramp"]);
    versions(&place, "test.skill@canary", 0..40);
    assert_eq!(
        place.json(&["list"])[0]["canary"],
        json!({"version": "1.1.0", "percent": 20, "ramp": true})
    );
    assert_holds(
        place.says(&["rollback", ID], 0),
        &["withdrawn; 1.0.0 is still stable"],
    );
}

#[test]
fn three_failed_probes_make_a_version_unhealthy_and_one_good_one_heals_it() {
    let script = format!("grep -q ping && test -e $RUNS && echo 1 && exit; {REFUSES}");
    let place = with_canary(&script, "health.probe = { say = 'ping' }", &["0"]);
    let said = [(); 3].map(|()| {
        place
            .says(&["health", "probe"], 1)
            .contains("1.1.0 is unhealthy")
    });
    assert_eq!(said, [false, false, true]);
    assert_eq!(place.json(&["show", ID])["withdrawn"]["version"], "1.1.0");
    place
        .dispatch("test.skill@1.1.0", &["--input", r#"{"say": "ping"}"#])
        .fails("SKILL_UNHEALTHY", "PROBE_FAILED");
    place.write("shared/runs", "");
    assert_holds(
        place.says(&["health", "probe", "test.skill@1.1.0"], 0),
        &["is healthy"],
    );
    assert_holds(place.says(&["health", "probe", ID], 2), &["has no probe"]);
}

#[test]
fn a_canary_gets_no_call_that_it_would_refuse_and_stable_would_not() {
    for rest in ["confirm = true", "permissions = ['pay']"] {
        let place = with_canary("echo 1", rest, &["100"]);
        assert_eq!(
            place
                .dispatch(ID, &["--token", &place.token("agent", "read_only")])
                .payload(),
            "1.0.0"
        );
        assert_eq!(place.dispatch(ID, &["--confirm"]).payload(), 1);
    }
}
