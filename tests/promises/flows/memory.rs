//! What a flow holds in the supervisor's memory.

use serde_json::{Value, json};

use crate::support::Fixture;
use crate::support::flow::FLOW;
use crate::support::http::kilobytes;

/// A flow of `count` steps that run `script`. `rest` gives what else the step with that number has.
fn flow_of(count: usize, script: &str, rest: impl Fn(usize) -> String) -> Fixture {
    let step = |number| format!("- {{ id: s{number}, skill: ./each, {} }}\n", rest(number));
    let place = Fixture::flow(&format!(
        "steps:\n{}",
        String::from_iter((0..count).map(step))
    ));
    place.part("each", script, "");
    place
}

#[test]
fn a_value_that_passes_through_many_steps_is_not_held_for_each() {
    let place = flow_of(100, "cat", |number| match number {
        0 => "input: '{{.}}'".into(),
        _ => format!("input: '{{{{steps.s{}.payload}}}}'", number - 1),
    });
    place.says(&["publish", "./skill"], 0);
    let server = place.serve(&[]);
    let peak = || kilobytes(&server.tree()[0], "status", "VmHWM");
    server.call(FLOW, json!(1), &[]);
    let before = peak();
    let value = json!(["x".repeat(1 << 20), vec![json!({"a": 0}); 2000]]);
    let answer = server.call(FLOW, value.clone(), &[]);
    assert!(answer.json["payload"] == value, "{}", answer.json["error"]);
    assert!(peak() - before < 48 << 10, "{before} to {} kB", peak());
}

#[test]
fn results_that_must_be_kept_are_bounded() {
    let large = r#"printf '"'; head -c 4000000 /dev/zero | tr '\0' x; printf '"'"#;
    let kept = flow_of(20, large, |_| "undo: ./safe".into());
    kept.part("safe", "echo 1", "");
    kept.run_flow(json!({}), &[]).fails("CALL_LIMIT", "64MiB");
    let dropped = flow_of(20, large, |_| String::new());
    assert_eq!(dropped.run_flow(json!({}), &[]).code(), "success");
}

#[test]
fn an_errors_details_count_by_the_memory_that_they_take() {
    let details = Value::from(vec![json!({"a": 0}); 1600]);
    let place = flow_of(60, "cat error.json; exit 1", |number| match number {
        59 => String::new(),
        _ => format!("on_failure: s{}", number + 1),
    });
    let error = json!({"error": {"code": "NO", "details": details}});
    place.write("skill/each/error.json", error.to_string());
    let reply = place.run_flow(json!({}), &[]);
    reply.fails("NO", "");
    let reached = reply.json["steps"].as_array().unwrap().len();
    assert!((10..50).contains(&reached), "{reached}");
}

#[test]
fn a_value_too_large_to_copy_does_not_pass_for_an_absent_one() {
    let script = "head -c 13000000 /dev/zero >$SKILL_OUT/f; echo 1";
    let place = flow_of(2, script, |number| match number {
        0 => String::new(),
        _ => "when: '{{steps.s0.files}}'".into(),
    });
    let flags = ["--output", "32MB", "--out", "out"];
    assert_eq!(place.run_flow(json!({}), &flags).steps(), "s0 s1");
}
