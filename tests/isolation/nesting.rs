//! A skill that calls others through `$SKILL_API`.

use std::thread;

use serde_json::{Value, json};

use crate::support::registry::each;
use crate::support::server::request;
use crate::support::{Fixture, assert_holds, needs};

/// The input of a skill that makes this call.
fn asking(id: &str, input: Value, context: Value) -> Value {
    let body = json!({"skill_id": id, "input_data": input, "context": context}).to_string();
    json!({"say": request("POST /dispatch", &[&format!("Content-Length: {}", body.len())]) + &body})
}

/// The last result that a skill received from `$SKILL_API`.
fn heard(payload: &Value) -> Value {
    payload["text"]
        .as_str()
        .unwrap()
        .rsplit("\r\n\r\n")
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

impl Fixture {
    /// Publishes `id`, which passes its input's `say` to `$SKILL_API`.
    fn publish_caller(&self, id: &str, callees: &[&str], rest: &str) {
        self.set_probe("talk SKILL_API", &format!("input.stdin = '{{{{say}}}}'\noutput.format = 'text'\nneeds.skills = {callees:?}\n{rest}"));
        let manifest = std::fs::read_to_string(self.path("skill/skill.toml")).unwrap();
        self.write("skill/skill.toml", manifest.replace("test.skill", id));
        self.says(
            &Vec::from_iter(
                ["publish", "./skill"]
                    .into_iter()
                    .chain(callees.iter().flat_map(|id| ["--allow-skill", id])),
            ),
            0,
        );
    }

    fn relay(&self, id: &str, input: Value, flags: &[&str]) -> Value {
        heard(
            self.dispatch(id, &[&["--input", &input.to_string()], flags].concat())
                .payload(),
        )
    }
}

#[test]
fn a_skill_calls_only_what_it_was_granted_as_its_own_caller() {
    needs!("namespaces_or_landlock");
    let place = Fixture::empty();
    place.publish_as(
        "inner",
        "echo secret >&2; cat $SKILL_CONTEXT",
        "permissions = ['money']",
        &[],
    );
    place.publish_as("sure", "echo 1", "confirm = true", &[]);
    place.publish_as("other", "echo other >>$RUNS; echo 1", "", &[]);
    place.publish_caller("outer", &["inner", "sure"], "limits.timeout = '5s'");

    let result = place.relay(
        "outer",
        asking("inner", json!({}), json!({"user_id": "eve"})),
        &["--user", "ada"],
    );
    assert_eq!(
        (&result["payload"]["user_id"], result.get("stderr")),
        (&json!("ada"), None)
    );
    assert!(result["payload"]["timeout_ms"].as_u64().unwrap() < 5000);
    assert_eq!(
        each(
            &place.json_lines(&["logs", result["trace_id"].as_str().unwrap()]),
            "skill_id"
        ),
        json!(["outer", "inner"])
    );

    let guest = ["--token", &place.token("guest", "other")];
    assert_eq!(
        place.relay("outer", asking("inner", json!({}), json!({})), &guest)["error"]["code"],
        "PERMISSION_DENIED"
    );
    let confirmed = asking("sure", json!({}), json!({"confirm": true}));
    assert_eq!(
        place.relay("outer", confirmed.clone(), &[])["error"]["code"],
        "CONFIRMATION_REQUIRED"
    );
    assert_eq!(
        place.relay("outer", confirmed, &["--confirm"])["payload"],
        1
    );

    let refused = place.dispatch(
        "outer",
        &[
            "--input",
            &asking("other", json!({}), json!({})).to_string(),
        ],
    );
    assert_holds(
        refused.text(),
        &["403 Forbidden", "outer may not call other"],
    );
    assert_eq!(
        (&refused.json["denied"], place.runs().len()),
        (&json!([{"kind": "skill", "name": "other"}]), 0)
    );
}

#[test]
fn a_skill_that_asks_for_no_skill_has_no_address() {
    assert_eq!(
        Fixture::empty().lines("echo ${SKILL_API-none}", &["--allow-skill", "other"]),
        ["none"]
    );
}

#[test]
fn a_cycle_is_named_and_depth_and_fan_out_are_bounded() {
    needs!("namespaces_or_landlock");
    let place = Fixture::empty();
    let ids = Vec::from_iter((0..9).map(|number| format!("s{number}")));
    for (index, id) in ids.iter().enumerate() {
        place.publish_caller(id, &["s0", &ids[(index + 1) % 9]], "limits.timeout = '60s'");
    }
    let innermost = |chain: &[&str]| {
        let input = chain
            .iter()
            .rfold(json!({"say": ""}), |input, id| asking(id, input, json!({})));
        chain[1..]
            .iter()
            .fold(place.relay("s0", input, &[]), |result, _| {
                heard(&result["payload"])
            })["error"]
            .take()
    };
    let cycle = innermost(&["s1", "s2", "s0"]);
    assert_eq!(
        (&cycle["code"], &cycle["details"]["chain"]),
        (
            &json!("CALL_CYCLE_DETECTED"),
            &json!(["s0", "s1", "s2", "s0"])
        )
    );
    assert_holds(
        innermost(&Vec::from_iter(ids[1..].iter().map(String::as_str))),
        &["CALL_LIMIT", "more than 8 deep"],
    );
    // A server's threads have smaller stacks than a command's.
    let deepest = ids[1..]
        .iter()
        .rfold(json!({"say": ""}), |input, id| asking(id, input, json!({})));
    assert_holds(
        place.serve(&[]).call("s0", deepest, &[]).text,
        &["more than 8 deep"],
    );

    let before = place.audit(&[]).len();
    let flood =
        json!({"say": asking("x", json!({}), json!({}))["say"].as_str().unwrap().repeat(1010)});
    let reply = place.dispatch(
        "s0",
        &[
            "--input",
            &format!("@{}", place.write("flood.json", flood.to_string())),
        ],
    );
    assert_eq!(
        (
            reply.text().matches("CALL_LIMIT").count(),
            place.audit(&[]).len() - before
        ),
        (10, 1001)
    );
}

#[test]
fn a_callers_short_deadline_ends_the_call_and_spoils_no_health() {
    needs!("namespaces_or_landlock");
    let place = Fixture::empty();
    place.publish_as("slow", "sleep 20", "", &[]);
    place.publish_caller("outer", &["slow"], "limits.timeout = '2s'");
    for _ in 0..3 {
        let result = place.relay("outer", asking("slow", json!({}), json!({})), &[]);
        assert_eq!(
            (&result["error"]["code"], &result["health"]),
            (&json!("TIMEOUT"), &json!("healthy"))
        );
    }
}

#[test]
fn nesting_cannot_deadlock_on_a_servers_limits() {
    needs!("namespaces_or_landlock");
    let place = Fixture::empty();
    place.publish_as("leaf", "echo 1", "limits.concurrency = 1", &[]);
    place.publish_caller("middle", &["leaf"], "");
    place.publish_caller("outer", &["middle"], "");
    place.write(
        "home/config.toml",
        "[serve]\nconcurrency = 2\nmemory = '512MiB'\nqueue_wait = '60s'",
    );
    let server = place.serve(&[]);
    let input = asking("middle", asking("leaf", json!({}), json!({})), json!({}));
    thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| {
                assert_eq!(
                    heard(
                        &heard(&server.call("outer", input.clone(), &[]).json["payload"])["payload"]
                    )["payload"],
                    1
                )
            });
        }
    });
}

#[test]
fn a_flow_cannot_make_a_step_crash_by_starving_the_calls_that_it_makes() {
    needs!("namespaces_or_landlock");
    let place = Fixture::probe("talk SKILL_API", "");
    place.publish_as("slow", "sleep 20", "", &[]);
    std::fs::create_dir(place.path("victim")).unwrap();
    std::fs::rename(place.path("skill/probe"), place.path("victim/probe")).unwrap();
    place.write("victim/skill.toml", "id = 'victim'\ncommand = ['sh', '-c', './probe talk SKILL_API; exit 9']\ninput.stdin = '{{say}}'\nneeds.skills = ['slow', 'victim']");
    place.says(
        &[
            "publish",
            "./victim",
            "--allow-skill",
            "slow",
            "--allow-skill",
            "victim",
        ],
        0,
    );
    place.write(
        "flow.yaml",
        "name: hostile\nsteps: [{ id: a, skill: victim, input: '{{.}}', timeout: 900 }]",
    );
    for (callee, codes) in [
        ("slow", &["TIMEOUT", "EXECUTION_CRASHED"][..]),
        ("victim", &["EXECUTION_CRASHED", "TIMEOUT"]),
    ] {
        let reply = place.dispatch(
            "flow.yaml",
            &[
                "--allow-skill",
                "victim",
                "--input",
                &asking(callee, json!({}), json!({})).to_string(),
            ],
        );
        assert!(codes.contains(&reply.code()), "{reply:?}");
        assert_eq!(place.json(&["show", "victim"])["health"], "healthy");
    }
    assert_eq!(
        place
            .dispatch("victim", &["--input", r#"{"say": ""}"#])
            .json["health"],
        "unhealthy"
    );
}
