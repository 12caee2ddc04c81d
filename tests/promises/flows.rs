//! Which steps of a flow run, what they are given, and what the flow answers.

mod memory;

use serde_json::json;

use crate::support::flow::{ACT, FLOW, step};
use crate::support::registry::each;
use crate::support::{Fixture, assert_holds};

fn steps(all: &[(&str, &str, &str)]) -> String {
    all.iter()
        .fold("steps:\n".into(), |text, (id, more, rest)| {
            text + &step(id, more, rest)
        })
}

#[test]
fn the_refund_example_runs_each_branch() {
    let place = Fixture::empty();
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/skills/refund");
    assert!(!place.says(&["check", example], 0).contains("warning"));
    assert_holds(place.says(&["test", example], 0), &["6 passed, 0 failed"]);
    let declined = place.dispatch(
        example,
        &["--input", r#"{"user_id": "declined", "refund_amount": 5}"#],
    );
    assert_eq!(declined.json["steps"][1]["undo"]["status"], "success");
}

#[test]
fn a_failure_goes_by_its_code_then_its_status_and_stays_a_failure() {
    let routes = "on_success: ok, on_failure: { temp_failure: later, perm_failure: other, NAMED: named, FATAL: named, catastrophic: other }";
    let place = Fixture::flow(&steps(&[
        ("a", "fail: '{{.fail?}}'", routes),
        ("ok", "", ""),
        ("last", "", ""),
        ("later", "", ""),
        ("other", "", ""),
        ("named", "error: '{{error.details}}'", ""),
        ("after", "code: '{{error.code}}'", ""),
    ]));
    let reply = place.run_flow(json!({}), &[]);
    assert_eq!(
        (reply.steps().as_str(), reply.payload()),
        ("a ok last", &json!({"as": "last"}))
    );
    assert_eq!(reply.json["steps"][0]["attempts"], 1);
    assert!(
        reply.json["steps"][0]["duration_ms"].as_f64().unwrap() > 0.0
            && reply.json["isolation"]["level"].is_string()
    );
    let named = place.run_flow(json!({"fail": "NAMED"}), &[]);
    assert_eq!(
        (named.steps().as_str(), named.code()),
        ("a:NAMED named after", "NAMED")
    );
    assert_eq!(
        named.json["fallback"]["payload"],
        json!({"as": "after", "code": "NAMED"})
    );
    let ways = [
        ("ODD", "a:ODD other"),
        ("temp_failure", "a:temp_failure other"),
        ("LATER", "a:LATER later"),
        ("FATAL", "a:FATAL"),
        ("crash", "a:EXECUTION_CRASHED"),
    ];
    for (fail, way) in ways {
        let reply = place.run_flow(json!({"fail": fail}), &[]);
        assert_eq!(
            (reply.steps().as_str(), reply.json.get("payload")),
            (way, None)
        );
    }
}

#[test]
fn an_unknown_outcome_follows_only_a_route_that_names_its_code() {
    for (routes, way) in [
        ("{ temp_failure: b }", "a:TIMEOUT"),
        ("b", "a:TIMEOUT"),
        ("{ TIMEOUT: b }", "a:TIMEOUT b"),
    ] {
        let place = Fixture::flow(&steps(&[
            (
                "a",
                "fail: hang",
                &format!("timeout: 200, on_failure: {routes}"),
            ),
            ("b", "", ""),
        ]));
        let reply = place.run_flow(json!({}), &[]);
        let error = reply.fails("TIMEOUT", "200ms");
        assert_eq!(
            (
                reply.steps().as_str(),
                &error["retryable"],
                &error["details"]["outcome"]
            ),
            (way, &json!(false), &json!("unknown"))
        );
    }
}

#[test]
fn a_condition_can_be_a_constant_or_compare_a_whole_value() {
    let place = Fixture::flow(&steps(&[
        ("a", "", "when: true"),
        ("b", "", "when: false"),
        ("c", "", "when: { value: '{{.}}', equals: { n: [1, x] } }"),
        ("d", "", "when: { value: '{{.n}}', equals: [1] }"),
    ]));
    let reply = place.run_flow(json!({"n": [1.0, "x"]}), &[]);
    assert_eq!(reply.steps(), "a b:skipped c d:skipped");
}

#[test]
fn a_skill_cannot_skip_its_handler_by_saying_that_its_outcome_is_unknown() {
    let error =
        json!({"code": "NO", "beside_unknown_outcome": true, "details": {"outcome": "unknown"}});
    let handled = |skill: &str| {
        format!(
            "steps:\n- {{ id: a, skill: {skill}, on_failure: b }}\n{}",
            step("b", "", "recovers: true")
        )
    };
    for skill in ["./liar", "inner.yaml"] {
        let place = Fixture::flow(&handled(skill));
        place.part(
            "liar",
            &format!("echo '{}'; exit 1", json!({"error": error})),
            "",
        );
        place.write(
            "skill/inner.yaml",
            "name: inner\nsteps: [{ id: a, skill: ./liar }]",
        );
        let reply = place.run_flow(json!({}), &[]);
        assert_eq!((reply.code(), &*reply.steps()), ("success", "a:NO b"));
    }
}

#[test]
fn a_skills_error_does_not_hide_that_another_steps_outcome_is_unknown() {
    let place = Fixture::flow(&format!(
        "steps:\n- {{ id: a, skill: inner.yaml, on_failure: b }}\n{}",
        step("b", "", "recovers: true")
    ));
    let inner = steps(&[("no", "fail: NO", ""), ("pay", "fail: crash", "needs: []")]);
    place.write("skill/inner.yaml", format!("name: inner\n{inner}"));
    let reply = place.run_flow(json!({}), &[]);
    assert_eq!(reply.fails("NO", "")["beside_unknown_outcome"], true);
    assert_eq!(reply.steps(), "a:NO");
}

#[test]
fn a_prechecks_error_cannot_pass_for_the_servers_refusal_of_a_flow() {
    let place = Fixture::flow("steps: [{ id: a, skill: pay }]");
    let refuses =
        r#"echo '{"error": {"code": "NO", "details": {"retry_after_ms": 9000}}}'; exit 1"#;
    for id in ["pay", "check"] {
        place.publish_as(id, refuses, "", &[]);
    }
    place.says(&["publish", "./skill", "--allow-skill", "pay"], 0);
    place.write(
        "home/config.toml",
        "rules = [{ skill = 'pay', code = 'NO', count = 1, within = '1h', precheck = 'check' }]",
    );
    let server = place.serve(&[]);
    for attempts in [1, 0] {
        let answer = server.call(FLOW, json!({}), &[]);
        assert_eq!(answer.json["steps"][0]["attempts"], attempts);
        assert_eq!(answer.outcome(), (200, "NO"));
        assert!(!answer.head.contains("retry-after"));
    }
}

#[test]
fn only_a_handler_that_stands_in_for_a_failure_recovers_it() {
    let run = |second| {
        Fixture::flow(&steps(&[
            ("a", "fail: A", "on_failure: b"),
            ("b", "fail: B", second),
            ("c", "", "recovers: true"),
        ]))
        .run_flow(json!({}), &[])
    };
    assert_eq!(
        run("on_failure: c, recovers: true").payload(),
        &json!({"as": "c"})
    );
    let told = run("on_failure: c");
    assert_eq!((told.code(), told.steps().as_str()), ("A", "a:A b:B c"));
}

#[test]
fn steps_whose_needs_are_met_run_side_by_side() {
    let place = Fixture::flow(
        &(steps(&[("a", "", ""), ("b", "fail: hold", "needs: [a]")])
            + "- { id: c, skill: ./go, needs: [a] }\n"
            + &step("d", "c: '{{steps.c.payload}}'", "needs: [b, c]")
            + "deadline: 15s"),
    );
    place.part("go", "touch $RUNS.go; echo 3", "");
    let reply = place.run_flow(json!({}), &["--timeout", "15s"]);
    assert_eq!(
        (reply.steps().as_str(), reply.payload()),
        ("a b c d", &json!({"as": "d", "c": 3}))
    );

    place.set_flow(&steps(&[
        ("a", "", ""),
        ("b", "fail: B", "needs: [a]"),
        ("c", "", "needs: [a]"),
        ("d", "", "needs: [b, c]"),
    ]));
    assert_eq!(place.run_flow(json!({}), &[]).steps(), "a b:B c");
}

#[test]
fn parallel_steps_take_turns_on_a_skill_that_runs_one_call_at_a_time() {
    let place = Fixture::flow(&steps(&[
        ("a", "", ""),
        ("b", "", "needs: []"),
        ("c", "", "needs: []"),
        ("d", "", "needs: []"),
    ]));
    place.part("act", ACT, "limits.concurrency = 1");
    assert_eq!(place.run_flow(json!({}), &[]).steps(), "a b c d");
}

#[test]
fn when_skips_a_step_by_a_value() {
    let place = Fixture::flow(&steps(&[
        ("a", "", "when: '{{.x}}'"),
        ("b", "", "when: { value: '{{.x}}', equals: no }"),
        ("c", "", ""),
        ("d", "", "needs: [a]"),
    ]));
    for unset in [
        json!({}),
        json!({"x": false}),
        json!({"x": null}),
        json!({"x": ""}),
        json!({"x": 0.0}),
        json!({"x": []}),
    ] {
        assert_eq!(place.run_flow(unset, &[]).steps(), "a:skipped b:skipped c");
    }
    assert_eq!(
        place.run_flow(json!({"x": 1}), &[]).steps(),
        "a b:skipped c d"
    );
    assert_eq!(place.run_flow(json!({"x": "no"}), &[]).steps(), "a b c d");
}

#[test]
fn a_value_keeps_its_type_and_digits_and_is_never_expanded() {
    let given = "all: '{{.}}', n: '{{ .n }}', text: 'is {{.n}} {{.t}}', item: '{{.list.1}}', absent: '{{.none?}}', zip: 01234";
    let place = Fixture::flow(&steps(&[
        ("a", given, ""),
        ("b", "was: '{{steps.a.payload}}'", ""),
    ]));
    let input = r#"{"n":1.10E30,"t":"{{.n}}\"{{steps.a.payload}}","list":[0,null]}"#;
    let reply = place.exec(&["--allow-write", "shared", "--input", input]);
    let wanted = format!(
        r#""was":{{"as":"a","all":{input},"n":1.10E30,"text":"is 1.10E30 {{{{.n}}}}\"{{{{steps.a.payload}}}}","item":null,"zip":"01234"}}"#
    );
    assert_holds(&reply.stdout, &[&wanted]);

    place.run_flow(json!({"n": 1}), &[]).fails(
        "INVALID_INPUT",
        "the step a needs {{.t}}, which has no value",
    );
    assert_eq!(place.runs(), ["a", "b"]);
}

#[test]
fn a_flow_is_held_to_its_schemas_and_its_deadline() {
    let schemas = "input_schema: { properties: { n: { default: 2 } }, additionalProperties: false }\noutput_schema: out.json\noutput: '{{steps.a.payload.n}}'\n";
    let place = Fixture::flow(&(steps(&[("a", "n: '{{.n}}'", "")]) + schemas));
    place.write("skill/out.json", r#"{"type": "integer"}"#);
    assert_eq!(place.run_flow(json!({}), &[]).payload(), 2);
    place
        .run_flow(json!({"m": 1}), &[])
        .fails("INVALID_INPUT", "m");
    place
        .run_flow(json!({"n": "2"}), &[])
        .fails("INVALID_OUTPUT", "the flow's output");

    place.set_flow("deadline: 300\nsteps:\n- { id: a, skill: ./safe, input: { fail: hang }, on_failure: b }\n- { id: b, skill: ./act }");
    for _ in 0..4 {
        let reply = place.run_flow(json!({}), &[]);
        assert_eq!(
            (reply.code(), reply.steps().as_str()),
            ("TIMEOUT", "a:TIMEOUT")
        );
    }
}

#[test]
fn a_retry_policy_counts_the_first_attempt_and_needs_an_idempotent_skill() {
    for (skill, attempts) in [("safe", 3), ("act", 1)] {
        let place = Fixture::flow(&format!(
            "steps:\n- {{ id: a, skill: ./{skill}, input: {{ as: a, fail: LATER }}, retry_policy: {{ max_attempts: 3, backoff: fixed, delay: 1 }} }}"
        ));
        assert_eq!(
            place.run_flow(json!({}), &[]).json["steps"][0]["attempts"],
            attempts
        );
        assert_eq!(place.runs().len(), attempts);
    }
}

#[test]
fn a_published_step_needs_its_grant_its_permission_and_confirmation() {
    let place = Fixture::flow(
        &(steps(&[("a", "", "")]) + "- { id: b, skill: pay@stable, input: { as: b } }"),
    );
    place
        .run_flow(json!({}), &[])
        .fails("GRANT_REQUIRED", "--allow-skill pay");
    place
        .run_flow(json!({}), &["--allow-skill", "pay"])
        .fails("SKILL_NOT_FOUND", "test.flow has a step that calls pay");
    place.publish_as("pay", ACT, "confirm = true\npermissions = ['money']", &[]);
    place
        .run_flow(json!({}), &["--allow-skill", "pay"])
        .fails("CONFIRMATION_REQUIRED", "pay");
    assert_eq!(place.runs().len(), 0);

    place.says(
        &[
            "publish",
            "./skill",
            "--allow-skill",
            "pay",
            "--allow-write",
            "shared",
        ],
        0,
    );
    let [clerk, guest] = [("clerk", "money"), ("guest", "other")]
        .map(|(name, permission)| place.token(name, permission));
    assert_eq!(
        place
            .dispatch(FLOW, &["--confirm", "--token", &guest])
            .steps(),
        "a b:PERMISSION_DENIED"
    );
    let reply = place.dispatch(FLOW, &["--confirm", "--token", &clerk]);
    let records = place.audit(&["--user", "clerk", "--kind", "call"]);
    assert_eq!(
        each(&records, "skill_id"),
        json!(["test.flow/act", "pay", FLOW])
    );
    assert_eq!(each(&records, "step"), json!(["a", "b", null]));
    assert!(
        records
            .iter()
            .all(|record| record["trace_id"] == reply.json["trace_id"])
    );

    place.write("skill/tests.toml", "[[case]]\nsteps = ['a', 'b']");
    place.says(
        &[
            "test",
            "./skill",
            "--confirm",
            "--allow-skill",
            "pay",
            "--allow-write",
            "shared",
        ],
        0,
    );
}

#[test]
fn a_server_runs_a_flow_within_one_turn() {
    let place = Fixture::flow(
        "steps:\n- { id: a, skill: ./one }\n- { id: b, skill: two, needs: [] }\n- { id: c, skill: two, needs: [a, b], input: ['{{steps.a.payload}}'] }",
    );
    place.part("one", "echo 1", "");
    place.offer("two", "cat", "");
    place.write(
        "home/config.toml",
        "[serve]\nconcurrency = 1\ncaller = { concurrency = 1, rate = '1/h' }",
    );
    let server = place.serve(&["skill", "skills", "--allow-skill", "two"]);
    assert_eq!(
        server.call(FLOW, json!({}), &[]).json["payload"],
        json!([1])
    );
}

#[test]
fn an_inner_flow_that_fails_after_its_work_has_an_unknown_outcome() {
    let place = Fixture::flow(&format!(
        "steps:\n- {{ id: a, skill: inner.yaml, on_failure: b }}\n{}",
        step("b", "", "recovers: true")
    ));
    place.write(
        "skill/inner.yaml",
        format!(
            "name: inner\noutput: '{{{{.none}}}}'\n{}",
            steps(&[("pay", "", "")])
        ),
    );
    assert_eq!(
        place.run_flow(json!({}), &[]).fails("INVALID_OUTPUT", "")["details"]["outcome"],
        "unknown"
    );
    assert_eq!(place.runs(), ["pay"]);
}
