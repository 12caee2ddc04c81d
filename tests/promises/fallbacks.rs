//! Fallbacks.

use serde_json::json;

use crate::support::registry::{ID, each};
use crate::support::{Fixture, Reply, assert_holds, eventually};

/// A script that answers until `$RUNS` exists.
const FAILING: &str =
    r#"test -e $RUNS && { echo '{"error": {"code": "DOWN"}}'; exit 1; }; echo '{"sky": "own"}'"#;
const SCHEMA: &str =
    "output.schema = { required = ['sky'], properties.sky = { type = 'string', maxLength = 12 } }";
const GRANT: [&str; 2] = ["--allow-skill", "spare"];

fn ask(place: &Fixture, city: &str, flags: &[&str]) -> Reply {
    place.dispatch(
        ID,
        &[&["--input", &json!({"city": city}).to_string()], flags].concat(),
    )
}

#[test]
fn the_tiers_come_in_order_and_the_call_still_fails() {
    let place = Fixture::empty();
    let plan = "[fallback]\ncache = '1h'\nskill = 'spare'\npayload.sky = '{{city}}?'\nuser_message = 'No sky for {{city}}: {{error.code}}'\nnext_actions = ['Look up']";
    place.version("1.0.0", FAILING, &format!("{SCHEMA}\n{plan}"));
    assert_holds(
        place.says(&["publish", "./skill"], 2),
        &["--allow-skill spare"],
    );
    place.publish("1.0.0", FAILING, &format!("{SCHEMA}\n{plan}"), &GRANT);
    assert_eq!(ask(&place, "Oslo", &[]).json.get("fallback"), None);
    place.write("shared/runs", "");
    let fallback = |city, flags: &[&str]| {
        let reply = ask(&place, city, flags);
        reply.fails("DOWN", "");
        (
            reply.json["fallback"]["tier"].as_str().unwrap().to_owned(),
            reply.json["fallback"]["payload"]["sky"].clone(),
        )
    };
    assert_eq!(fallback("Oslo", &[]), ("cache".into(), json!("own")));
    assert_eq!(
        fallback("Oslo", &["--user", "ada"]),
        ("static".into(), json!("Oslo?"))
    );
    assert_eq!(
        fallback("{{city}}", &[]),
        ("static".into(), json!("{{city}}?"))
    );
    assert_eq!(
        fallback("Longer than twelve", &[]),
        ("static".into(), json!("?"))
    );
    place.publish(
        "1.0.0",
        r#"cat >>$RUNS; echo '{"sky": "spare"}'"#,
        "id = spare",
        &[],
    );
    assert_eq!(fallback("Oslo", &[]).0, "cache");
    place.sql("UPDATE kept SET time = time - 3600000");
    assert_eq!(fallback("Oslo", &[]), ("skill".into(), json!("spare")));
    let given: serde_json::Value = place.runs()[0].parse().unwrap();
    assert_eq!(
        [&given["input"]["city"], &given["error"]["code"]],
        ["Oslo", "DOWN"]
    );

    let reply = ask(&place, "Rome", &[]);
    let fallback = &reply.json["fallback"];
    let trace = reply.json["trace_id"].as_str().unwrap();
    assert_eq!(
        [&fallback["user_message"], &fallback["next_actions"][0]],
        ["No sky for Rome: DOWN", "Look up"]
    );
    let recent = place.audit(&["--skill", ID, "--limit", "3"]);
    assert_eq!(
        fallback["alert"],
        json!({"trace_id": trace, "input_hashes": each(&recent, "input_hash")})
    );
    assert_eq!(
        place.audit(&["--alerts", "--limit", "1"])[0]["alert"],
        fallback["alert"]
    );
    assert_eq!(
        each(&place.json_lines(&["logs", trace]), "skill_id"),
        json!([ID, "spare"])
    );
}

#[test]
fn a_stand_in_has_the_callers_rights_no_fallback_and_the_same_schema() {
    let cases = [
        (
            "exit 9",
            "fallback.payload.sky = 'its own'",
            "EXECUTION_CRASHED",
        ),
        (r#"echo '{"sky": 1}'"#, "", "does not meet"),
        (
            r#"echo '{"sky": "x"}'"#,
            "permissions = ['pay']",
            "PERMISSION_DENIED",
        ),
        (
            r#"echo '{"sky": "x"}'"#,
            "confirm = true",
            "CONFIRMATION_REQUIRED",
        ),
    ];
    for (script, rest, words) in cases {
        let place = Fixture::empty();
        place.publish("1.0.0", script, &format!("id = spare\n{rest}"), &[]);
        place.publish(
            "1.0.0",
            FAILING,
            &format!("{SCHEMA}\nfallback = {{ skill = 'spare', payload.sky = 'ours' }}"),
            &GRANT,
        );
        place.write("shared/runs", "");
        let reply = place.dispatch(
            ID,
            &["--confirm", "--token", &place.token("agent", "read_only")],
        );
        assert_holds(&reply.json["warnings"], &[words]);
        assert_eq!(
            (
                &reply.json["fallback"]["payload"]["sky"],
                reply.json["fallback"].get("alert")
            ),
            (&json!("ours"), None)
        );
    }
}

#[test]
fn no_skill_stands_in_for_work_that_may_be_done() {
    for (script, rest, runs) in [
        ("exit 9", "", 0),
        ("echo x", "", 0),
        ("exit 9", "idempotent = true", 1),
    ] {
        let place = Fixture::empty();
        place.publish("1.0.0", "echo >>$RUNS; echo 1", "id = spare", &[]);
        place.publish(
            "1.0.0",
            script,
            &format!("{rest}\nfallback.skill = 'spare'"),
            &GRANT,
        );
        for _ in 0..2 {
            place.dispatch(ID, &["--idempotency-key", "k"]);
            assert_eq!(place.runs().len(), runs, "{script}");
        }
    }
}

#[test]
fn a_refusal_gets_no_fallback_and_an_unhealthy_skill_does() {
    let place = Fixture::sh("exit 9", "confirm = true\nfallback.payload = 0");
    assert_eq!(place.exec(&[]).json.get("fallback"), None);
    for code in ["EXECUTION_CRASHED", "SKILL_UNHEALTHY"] {
        let reply = place.exec(&["--confirm"]);
        assert_eq!(
            (reply.code(), &reply.json["fallback"]["payload"]),
            (code, &json!(0))
        );
    }
}

#[test]
fn a_template_that_could_fail_is_a_mistake_in_the_manifest() {
    let place = Fixture::sh("echo 1", &format!("{SCHEMA}\nfallback.payload.sun = 1"));
    place.exec(&[]).fails(
        "INVALID_MANIFEST",
        "skill.toml:4: the fallback's payload must meet",
    );
    place.says(&["check", "./skill"], 2);
}

#[test]
fn a_stand_in_works_once_under_the_calls_own_claim() {
    let place = Fixture::empty();
    place.publish("1.0.0", "cat >>$RUNS; sleep 20", "id = spare", &[]);
    let rest = "idempotent = true\ndedupe = '1h'\nfallback.skill = 'spare'\ninput.schema.properties.n = { maximum = 9, default = 7 }";
    place.publish("1.0.0", "echo x", rest, &GRANT);
    assert_holds(
        &place.dispatch(ID, &["--input", r#"{"n": 10}"#]).json["warnings"],
        &["was not called"],
    );

    let mut first = place.start(ID, &[]);
    eventually(|| !place.runs().is_empty());
    first.kill().and_then(|()| first.wait()).unwrap();
    place.dispatch(ID, &[]).fails("OUTCOME_UNKNOWN", "");
    assert!(matches!(&place.runs()[..], [one] if one.starts_with(r#"{"input":{"n":7},"#)));
}

#[test]
fn a_stand_in_that_did_nothing_leaves_the_key_free() {
    let place = Fixture::empty();
    let later = r#"echo '{"error": {"code": "DOWN", "retryable": true}}'; exit 1"#;
    place.publish("1.0.0", &format!("touch $RUNS; {later}"), "id = spare", &[]);
    place.publish(
        "1.0.0",
        &format!("test -e $RUNS && echo 1 && exit; {later}"),
        "fallback.skill = 'spare'",
        &GRANT,
    );
    assert_eq!(
        [(); 2].map(|()| place
            .dispatch(ID, &["--idempotency-key", "k"])
            .code()
            .to_owned()),
        ["DOWN", "success"]
    );
}
