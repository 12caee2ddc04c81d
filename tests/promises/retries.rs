//! Retries.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::support::registry::{ID, each};
use crate::support::{Fixture, Reply, assert_holds, eventually};

const LATER: &str =
    r#"echo '{"error": {"code": "LATER", "retryable": true, "details": [1]}}'; exit 1"#;
const NOTE: &str = r#"cat "$SKILL_CONTEXT" >>$RUNS; echo >>$RUNS"#;

fn tried(script: &str, rest: &str, flags: &[&str]) -> (Reply, Fixture) {
    let place = Fixture::empty();
    place.publish("1.0.0", &format!("{NOTE}; {script}"), rest, flags);
    (place.dispatch(ID, &[]), place)
}

#[test]
fn a_transient_failure_is_tried_three_more_times_and_the_last_error_is_kept() {
    let (reply, place) = tried(
        &format!("wc -l <$RUNS >&2; {LATER}"),
        "idempotent = true",
        &[],
    );
    let error = reply.fails("LATER", "");
    assert_eq!(
        [
            &reply.json["attempts"],
            &error["retries_exhausted"],
            &error["details"]
        ],
        [&json!(4), &json!(true), &json!([1])]
    );
    let seen: Vec<Value> = place
        .runs()
        .iter()
        .map(|line| line.parse().unwrap())
        .collect();
    assert_eq!(each(&seen, "retry_count"), json!([0, 1, 2, 3]));
    assert_eq!(
        each(&seen, "idempotency_key"),
        json!(vec![&reply.json["execution_id"]; 4])
    );
    for (context, usual) in seen.iter().zip([0.0, 100.0, 300.0, 900.0]) {
        assert!(
            (context["backoff_delay_ms"].as_f64().unwrap() - usual).abs() <= usual / 5.0,
            "{context}"
        );
    }
    for id in ["execution_id", "trace_id"] {
        let logs = place.json_lines(&["logs", reply.json[id].as_str().unwrap()]);
        assert_eq!(each(&logs, "stderr"), json!(["1\n", "2\n", "3\n", "4\n"]));
    }
    assert_eq!(
        each(&place.audit(&["--kind", "call"]), "attempts"),
        json!([4])
    );
}

#[test]
fn a_retry_that_succeeds_shows_nothing_of_the_attempt_before() {
    let script = format!(
        r#"if [ $(wc -l <$RUNS) = 1 ]; then echo first >&2; touch "$SKILL_OUT/half"; {LATER}; fi; echo 1"#
    );
    let (reply, _) = tried(&script, "idempotent = true", &[]);
    assert_eq!(
        (reply.payload(), &reply.json["attempts"]),
        (&json!(1), &json!(2))
    );
    assert!(reply.files().is_empty() && reply.json.get("stderr").is_none());
}

#[test]
fn only_transient_failures_of_idempotent_skills_are_retried() {
    let own = |code: &str| format!(r#"echo '{{"error": {{"code": "{code}"}}}}'; exit 1"#);
    for (script, rest) in [
        (LATER, ""),
        (&own("TIMEOUT"), "idempotent = true"),
        ("exit 9", "idempotent = true"),
        ("echo x", "idempotent = true"),
    ] {
        let (reply, place) = tried(script, rest, &[]);
        assert_eq!(
            (
                place.runs().len(),
                reply.json["error"].get("retries_exhausted")
            ),
            (1, None),
            "{script}"
        );
    }
    for (rest, attempts) in [("", 1), ("idempotent = true\nretry.delay = '1ms'", 4)] {
        let (reply, _) = tried("sleep 20", rest, &["--timeout", "50ms"]);
        reply.fails("TIMEOUT", "");
        assert_eq!(
            [&reply.json["attempts"], &reply.json["health"]],
            [&json!(attempts), &json!("healthy")]
        );
    }
}

#[test]
fn the_policy_caps_what_a_manifest_asks_for() {
    let (reply, place) = tried(
        LATER,
        "idempotent = true\nretry = { max_attempts = 1000, delay = '1ms', backoff = 'fixed' }",
        &[],
    );
    assert_eq!(reply.json["attempts"], 6);
    place.version("1.0.0", LATER, "retry.max_attempts = 2");
    assert_holds(
        place.says(&["check", "./skill"], 0),
        &["[retry] does nothing"],
    );
}

#[test]
fn a_call_can_be_cancelled_while_it_waits() {
    let place = Fixture::empty();
    place.publish(
        "1.0.0",
        &format!("{NOTE}; {LATER}"),
        "idempotent = true\nretry.delay = '10s'",
        &[],
    );
    let call = place.start(ID, &[]);
    eventually(|| place.runs().len() == 1);
    kill(Pid::from_raw(call.id() as i32), Signal::SIGTERM).unwrap();
    Reply::from(call).fails("CANCELLED", "");
    assert_eq!(place.runs().len(), 1);
}
