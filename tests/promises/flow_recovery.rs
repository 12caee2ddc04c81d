//! Undoing a flow's steps, and going on after a crash.

mod undos;

use std::process::Child;
use std::time::Instant;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};
use serde_json::json;

use crate::support::flow::{ACT, FLOW, step};
use crate::support::{Fixture, Reply, assert_holds, eventually};

const KEYED: [&str; 4] = ["--allow-write", "shared", "--idempotency-key", "k"];

fn undo(id: &str, more: &str) -> String {
    format!("undo: {{ skill: ./safe, input: {{ as: un{id}, {more} }} }}")
}

/// Returns once `last` has begun.
fn start_until(place: &Fixture, name: &str, flags: &[&str], last: &str) -> Child {
    let child = place.start(name, flags);
    eventually(|| place.runs().last().is_some_and(|run| run == last));
    child
}

fn crash(mut child: Child) {
    child.kill().unwrap();
    child.wait().unwrap();
}

#[test]
fn finished_steps_are_undone_in_reverse_whatever_one_undo_does() {
    let all = [
        step("a", "", "undo: ./show"),
        step("b", "", &undo("b", "fail: STUCK")),
        step("c", "", &undo("c", "was: '{{steps.c.payload}}'")),
        step("d", "fail: '{{.fail?}}'", &undo("d", "")),
    ];
    let place = Fixture::flow(&format!("steps:\n{}", all.concat()));
    place.part("show", "cat >>$RUNS; echo 1", "");
    let reply = place.run_flow(json!({"fail": "LATER"}), &[]);
    assert_eq!(
        place.runs(),
        [
            "a",
            "b",
            "c",
            "d",
            "unc",
            "unb",
            r#"{"input":{"as":"a"},"payload":{"as":"a"}}"#
        ]
    );
    assert_eq!(reply.fails("LATER", "")["retryable"], false);
    assert_holds(
        &reply.json["warnings"],
        &["the step b was not undone: STUCK"],
    );

    place.run_flow(json!({}), &[]).payload();
    assert_eq!(place.runs()[7..], ["a", "b", "c", "d"]);
}

#[test]
fn a_cancelled_flow_is_undone_and_stays_so() {
    let place = Fixture::flow(&format!(
        "steps:\n{}- {{ id: b, skill: ./safe, input: {{ as: b, fail: hold }}, on_failure: c }}\n{}",
        step("a", "", &undo("a", "")),
        step("c", "", "")
    ));
    let child = start_until(&place, "./skill", &KEYED, "b");
    kill(Pid::from_raw(child.id() as i32), Signal::SIGTERM).unwrap();
    Reply::from(child).fails("CANCELLED", "");
    place.release_waiting_skills();
    assert_eq!(place.dispatch("./skill", &KEYED).json["deduplicated"], true);
    assert_eq!(place.runs(), ["a", "b", "una"]);
}

#[test]
fn a_step_is_not_begun_by_a_caller_who_could_not_undo_it() {
    let place = Fixture::flow(&format!("steps:\n{}", step("a", "", "undo: ./guarded")));
    place.part("guarded", ACT, "permissions = ['undo']");
    place
        .run_flow(json!({}), &["--token", &place.token("guest", "other")])
        .fails("PERMISSION_DENIED", "undoes the step a");
    assert_eq!(place.runs().len(), 0);
}

#[test]
fn a_kill_at_any_point_never_repeats_a_finished_step() {
    let ids = ["a", "b", "c", "d"];
    let place = Fixture::flow(&ids.iter().fold("steps:\n".into(), |text: String, id| {
        text + &step(id, "", "")
    }));
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let began = Instant::now();
    place.run_flow(json!({}), &[]).payload();
    let mut whole = began.elapsed();
    let mut resumed = 0;
    for point in 0..60 {
        let before = place.runs().len();
        let key = point.to_string();
        let flags = ["--allow-write", "shared", "--idempotency-key", &key];
        let child = place.start("./skill", &flags);
        std::thread::sleep(whole.mul_f64(random.random_range(0.0..1.1)));
        crash(child);
        let began = Instant::now();
        let reply = place.dispatch("./skill", &flags);
        let runs = place.runs().split_off(before);
        let steps = reply.json["steps"].as_array().unwrap();
        assert_eq!(runs, ids[..runs.len()], "{}", reply.json);
        match reply.code() {
            "success" => assert_eq!(runs, ids),
            code => assert_eq!(
                (code, runs.len() + 1 >= steps.len()),
                ("OUTCOME_UNKNOWN", true)
            ),
        }
        resumed += usize::from(steps[0]["deduplicated"] == true);
        if steps.len() == ids.len()
            && steps.iter().all(|step| step["attempts"] == 1)
            && reply.json.get("deduplicated").is_none()
        {
            whole = began.elapsed();
        }
    }
    assert_ne!(resumed, 0);
}

#[test]
fn a_flow_that_dies_between_any_two_steps_goes_on() {
    for gap in 1..4 {
        let mut all = ["a", "b", "c", "d"].map(|id| step(id, "", "")).to_vec();
        all.insert(
            gap,
            "- { id: gap, skill: ./safe, input: { as: gap, fail: hold } }\n".into(),
        );
        let place = Fixture::flow(&format!(
            "steps:\n{}output: '{{{{steps.a.payload}}}}'",
            all.concat()
        ));
        crash(start_until(&place, "./skill", &KEYED, "gap"));
        place.release_waiting_skills();
        assert_eq!(
            place.dispatch("./skill", &KEYED).payload(),
            &json!({"as": "a"})
        );
        assert_eq!(place.runs().concat().replace("gap", ""), "abcd");
    }
}

#[test]
fn a_crash_keeps_the_route_that_was_taken_and_the_undoing_that_was_begun() {
    let first = step("a", "", &undo("a", "fail: '{{.undo?}}'"))
        + &step("b", "", &undo("b", ""))
        + &step("c", "fail: LATER", "on_failure: d");
    for (input, last) in [
        (r#"{"handler": "hold"}"#, "d"),
        (r#"{"undo": "hold"}"#, "una"),
    ] {
        let place = Fixture::flow(&format!(
            "steps:\n{first}- {{ id: d, skill: ./safe, input: {{ as: d, fail: '{{{{.handler?}}}}' }} }}"
        ));
        let flags = [&KEYED[..], &["--input", input]].concat();
        crash(start_until(&place, "./skill", &flags, last));
        place.release_waiting_skills();
        assert_eq!(place.dispatch("./skill", &flags).steps(), "a b c:LATER d");
        let mut runs = place.runs();
        runs.dedup();
        assert_eq!(runs, ["a", "b", "c", "d", "unb", "una"]);
    }
}

#[test]
fn a_transient_failure_is_retryable_only_where_no_step_would_repeat() {
    let place = Fixture::flow(&format!(
        "steps:\n{}{}",
        step("a", "", ""),
        step("b", "fail: LATER", "")
    ));
    assert_eq!(
        place.run_flow(json!({}), &[]).fails("LATER", "")["retryable"],
        false
    );
    assert_eq!(
        place.dispatch("./skill", &KEYED).fails("LATER", "")["retryable"],
        true
    );
    place
        .dispatch("./skill", &[&KEYED[..], &["--input", "1"]].concat())
        .fails("IDEMPOTENCY_CONFLICT", "");
    place.release_waiting_skills();
    place.dispatch("./skill", &KEYED).payload();
    assert_eq!(place.dispatch("./skill", &KEYED).json["deduplicated"], true);
    assert_eq!(place.runs(), ["a", "b", "a", "b", "b"]);
}

#[test]
fn a_flow_whose_result_is_gone_or_whose_file_was_edited_does_not_begin_again() {
    let text = format!(
        "steps:\n{}{}",
        step("a", "", ""),
        step("b", "fail: LATER", "")
    );
    let place = Fixture::flow(&text);
    place.dispatch("./skill", &KEYED).fails("LATER", "");
    place.set_flow(&text.replace("id: a", "id: first"));
    place
        .dispatch("./skill", &KEYED)
        .fails("OUTCOME_UNKNOWN", "edited");
    place.set_flow(&text);
    place.release_waiting_skills();
    place.dispatch("./skill", &KEYED).payload();
    place.sql("DELETE FROM kept");
    place
        .dispatch("./skill", &KEYED)
        .fails("OUTCOME_UNKNOWN", "");
    assert_eq!(place.runs(), ["a", "b", "b"]);
}

#[test]
fn a_running_flow_keeps_its_versions_through_a_promotion_and_a_crash() {
    for crashes in [false, true] {
        let text = "steps:\n- { id: a, skill: ./safe, input: { as: a, fail: hold } }\n- { id: b, skill: pay }";
        let place = Fixture::flow(&format!("version: 1.0.0\n{text}"));
        let publish = || {
            place.says(
                &[
                    "publish",
                    "./skill",
                    "--promote",
                    "--allow-skill",
                    "pay",
                    "--allow-write",
                    "shared",
                ],
                0,
            )
        };
        place.publish_as("pay", "echo 1", "version = '1.0.0'", &[]);
        publish();
        let mut child = start_until(&place, FLOW, &KEYED[2..], "a");
        place.publish_as("pay", "echo 2", "version = '2.0.0'", &["--promote"]);
        place.set_flow(&format!(
            "version: 2.0.0\n{text}\noutput: ['{{{{steps.b.payload}}}}']"
        ));
        publish();
        if crashes {
            crash(child);
            child = place.start(FLOW, &KEYED[2..]);
        }
        place.release_waiting_skills();
        let reply = Reply::from(child);
        assert_eq!(
            (reply.payload(), &reply.json["version"]),
            (&json!(1), &json!("1.0.0"))
        );
        assert_eq!(place.dispatch(FLOW, &[]).payload(), &json!([2]));
    }
}

#[test]
fn a_step_that_another_way_reaches_in_a_later_run_is_not_repeated() {
    for (recovers, retryable) in [(true, true), (false, false)] {
        let other = format!(
            "- {{ id: other, skill: ./safe, input: {{ as: other }}, on_success: pay, recovers: {recovers} }}\n"
        );
        let place = Fixture::flow(
            &[
                "steps:\n",
                &step("a", "fail: LATER", "on_success: pay, on_failure: other"),
                &other,
                &step("pay", "", ""),
                &step("z", "fail: LATER", ""),
            ]
            .concat(),
        );
        assert_eq!(
            place.dispatch("./skill", &KEYED).fails("LATER", "")["retryable"],
            retryable
        );
        place.release_waiting_skills();
        assert_eq!(
            place.dispatch("./skill", &KEYED).code() == "success",
            retryable
        );
        assert_eq!(place.runs().iter().filter(|run| *run == "pay").count(), 1);
    }
}

#[test]
fn after_a_crash_each_parallel_step_is_accounted_for() {
    let place = Fixture::flow(
        &[
            "steps:\n- { id: a, skill: ./late }\n",
            &step("b", "", &format!("needs: [], {}", undo("b", ""))),
            &step("c", "fail: hold", ""),
        ]
        .concat(),
    );
    place.part("late", r#"for _ in $(seq 999); do grep -qs c $RUNS && break; sleep 0.01; done; echo '{"error": {"code": "NO"}}'; exit 1"#, "");
    let child = start_until(&place, "./skill", &KEYED, "c");
    eventually(|| !place.audit(&["--status", "NO"]).is_empty());
    crash(child);
    let reply = place.dispatch("./skill", &KEYED);
    assert_eq!(
        (
            reply.steps().as_str(),
            reply.json["error"]["details"]["outcome"].as_str()
        ),
        ("a:NO b c:OUTCOME_UNKNOWN", Some("unknown"))
    );
    assert_eq!(place.runs(), ["b", "c", "unb"]);
}

#[test]
fn a_run_that_cannot_ask_how_a_step_went_undoes_nothing() {
    let place = Fixture::flow(&["steps:\n", &step("a", "", &undo("a", "")), "- { id: b, skill: ./guarded, input: { as: b } }\n- { id: c, skill: ./safe, input: { as: c, fail: hold } }"].concat());
    place.part("guarded", ACT, "permissions = ['money']");
    let role = |holds: &str| place.write("home/config.toml", format!("roles.clerk = ['{holds}']"));
    let token = place.token("ada", "clerk");
    let flags = [&KEYED[..], &["--token", &token]].concat();
    role("money");
    crash(start_until(&place, "./skill", &flags, "c"));
    role("nothing");
    place
        .dispatch("./skill", &flags)
        .fails("PERMISSION_DENIED", "");
    role("money");
    place.release_waiting_skills();
    place.dispatch("./skill", &flags).payload();
    assert_eq!(place.runs(), ["a", "b", "c", "c"]);
}

#[test]
fn a_step_that_could_be_a_duplicate_cannot_be_undone() {
    let place = Fixture::flow(&format!("steps:\n{}", step("a", "", &undo("a", ""))));
    place.part("act", ACT, "dedupe = '1m'");
    assert_holds(
        place.says(&["check", "./skill"], 2),
        &["flow.yaml:3: the step \"a\" has an undo"],
    );
    place
        .run_flow(json!({}), &[])
        .fails("INVALID_MANIFEST", "dedupe");
}
