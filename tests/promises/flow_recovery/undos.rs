//! An undo always gets its try.

use serde_json::json;

use super::{KEYED, undo};
use crate::support::flow::{ACT, step};
use crate::support::{Fixture, assert_holds};

const UNDO_WITH_ACT: &str = "undo: { skill: ./act, input: { as: una } }";

#[test]
fn an_undo_runs_while_every_other_call_of_its_skill_is_refused() {
    let crashes = ["b", "c", "d"].map(|id| step(id, "fail: crash", "needs: [a]"));
    let place = Fixture::flow(&format!(
        "steps:\n{}{}",
        step("a", "", UNDO_WITH_ACT),
        crashes.concat()
    ));
    let reply = place.run_flow(json!({}), &[]);
    assert_eq!(reply.json["steps"][0]["undo"]["status"], "success");
    assert_eq!(place.runs()[4..], ["una"]);
}

#[test]
fn an_undo_runs_although_the_steps_have_used_up_its_skills_rate() {
    let place = Fixture::flow(&format!(
        "steps:\n{}{}",
        step("a", "", UNDO_WITH_ACT),
        step("b", "fail: NO", "")
    ));
    place.part("act", ACT, "limits.rate = '1/s'");
    let reply = place.run_flow(json!({}), &[]);
    assert_eq!(reply.json["steps"][0]["undo"]["status"], "success");
}

#[test]
fn a_flow_that_is_overdue_is_undone() {
    let place = Fixture::flow(&format!(
        "deadline: 2s\nsteps:\n{}{}",
        step("a", "", &undo("a", "")),
        step("b", "fail: hang", &undo("b", ""))
    ));
    let reply = place.run_flow(json!({}), &[]);
    assert_eq!(place.runs(), ["a", "b", "una"]);
    assert_holds(&reply.json["warnings"], &["b may have done its work"]);
}

/// The step `a` has an undo that cannot start until the test writes its program, and `c` crashes.
fn steps_with_a_missing_undo(place: &Fixture) -> String {
    let program = place.text_path("shared/release");
    place.write(
        "skill/release/skill.toml",
        format!("id = 'release'\ncommand = [{program:?}]"),
    );
    let all = [
        step("a", "", "undo: ./release"),
        step("b", "", "undo: { skill: ./act, input: { as: unb } }"),
        step("c", "fail: crash", ""),
    ];
    format!("steps:\n{}", all.concat())
}

#[test]
fn a_repeat_finishes_an_undo_that_never_started_also_in_an_inner_flow() {
    for is_nested in [false, true] {
        let place = Fixture::flow("steps: [{ id: outer, skill: inner.yaml }]");
        let steps = steps_with_a_missing_undo(&place);
        if is_nested {
            place.write("skill/inner.yaml", format!("name: inner\n{steps}"));
        } else {
            place.set_flow(&steps);
        }
        for _ in 0..2 {
            let reply = place.dispatch("./skill", &KEYED);
            assert_eq!(reply.fails("EXECUTION_CRASHED", "")["retryable"], false);
            assert_holds(&reply.json["warnings"], &["a was not undone", "again"]);
            assert_eq!(reply.json["steps"][0]["unfinished"], true);
        }
        let runs = place.text_path("shared/runs");
        let program = format!("#!/bin/sh\necho una >>{runs}; echo 1");
        place.install("shared/release", program.as_bytes());
        for is_duplicate in [false, true] {
            let reply = place.dispatch("./skill", &KEYED);
            reply.fails("EXECUTION_CRASHED", "");
            assert_eq!(reply.json.get("warnings"), None);
            assert_eq!(reply.json["deduplicated"] == true, is_duplicate);
        }
        assert_eq!(place.runs(), ["a", "b", "c", "unb", "una"]);
    }
}

#[test]
fn an_undo_that_may_have_run_is_not_repeated_and_its_warning_stays() {
    for how in ["crash", "STUCK"] {
        let undo = UNDO_WITH_ACT.replace("una", &format!("una, fail: {how}"));
        let place = Fixture::flow(&format!(
            "steps:\n{}{}",
            step("a", "", &undo),
            step("b", "fail: NO", "")
        ));
        for is_duplicate in [false, true] {
            let reply = place.dispatch("./skill", &KEYED);
            assert_holds(&reply.json["warnings"], &["the step a was not undone"]);
            assert_eq!(reply.json["deduplicated"] == true, is_duplicate);
        }
        assert_eq!(place.runs(), ["a", "b", "una"]);
    }
}
