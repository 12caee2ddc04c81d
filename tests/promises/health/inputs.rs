//! Which calls a failure keeps from a skill.

use serde_json::json;

use super::{CRASH, listed, obedient};
use crate::support::flow::{ACT, step};
use crate::support::{Fixture, needs};

#[test]
fn only_the_input_that_crashed_is_refused_also_after_another_has_healed_the_skill() {
    let skill = obedient();
    let crashed = skill.exec(&CRASH);
    assert_eq!(
        [&crashed.json["status"], &crashed.json["health"]],
        ["catastrophic", "unhealthy"]
    );
    assert_eq!(skill.audit(&["--alerts"]).len(), 1);
    let good = skill.exec(&[]);
    assert_eq!(good.payload(), 1);
    assert_eq!(good.json["health"], "healthy");
    let again = skill.exec(&CRASH);
    assert_eq!(
        again.fails("SKILL_UNHEALTHY", "for this input")["details"]["refused"],
        "input"
    );
    assert_eq!(listed(&skill)[0]["refused_inputs"], 1);
}

#[test]
fn three_different_inputs_with_no_good_answer_between_refuse_every_call() {
    let skill = obedient();
    let codes = [
        "crash 1", "crash 2", "a", "crash 3", "crash 4", "crash 5", "a",
    ]
    .map(|input| skill.call(json!(input), &[]).code().to_owned());
    let crashed = "EXECUTION_CRASHED";
    assert_eq!(
        codes,
        [
            crashed,
            crashed,
            "success",
            crashed,
            crashed,
            crashed,
            "SKILL_UNHEALTHY"
        ]
    );
}

#[test]
fn a_user_who_crashes_a_skill_three_times_is_the_only_one_refused() {
    let skill = obedient();
    for input in ["crash 1", "crash 2", "crash 3"] {
        let reply = skill.call(json!(input), &["--user", "mallory"]);
        reply.fails("EXECUTION_CRASHED", "");
    }
    assert_eq!(skill.exec(&["--user", "ada"]).payload(), 1);
    skill
        .exec(&["--user", "mallory"])
        .fails("SKILL_UNHEALTHY", "for this caller");
}

#[test]
fn a_skill_that_crashes_another_does_not_keep_it_from_other_callers() {
    needs!("sqlite");
    let crashing =
        |id: &str, next: &str| step(id, "fail: crash", next).replace("./act", "shared.act");
    let place = Fixture::flow(&format!(
        "steps:\n{}{}{}",
        crashing("a", "on_failure: b"),
        crashing("b", "on_failure: c"),
        crashing("c", "")
    ));
    place.publish_as("shared.act", ACT, "idempotent = true", &[]);
    assert_eq!(
        place
            .run_flow(json!({}), &["--allow-skill", "shared.act"])
            .steps(),
        "a:EXECUTION_CRASHED b:EXECUTION_CRASHED c:EXECUTION_CRASHED"
    );
    place.dispatch("shared.act", &[]).payload();
}

#[test]
fn another_input_keeps_its_retries_while_the_skill_is_unhealthy() {
    let later = r#"echo '{"error": {"code": "LATER", "retryable": true}}'; exit 1"#;
    let skill = Fixture::sh(
        &format!("grep -q crash && exit 9; {later}"),
        "idempotent = true\nretry.delay = '1ms'",
    );
    skill.exec(&CRASH);
    assert_eq!(skill.exec(&[]).json["attempts"], 4);
}
