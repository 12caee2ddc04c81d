//! `run_command`.

use std::fs;

use serde_json::{Value, json};

use super::added::{add, start, write_skill};
use super::advice::get_through_proxy;
use super::{Session, WHOLE_PNG, text};
use crate::support::registry::each;
use crate::support::server::Server;
use crate::support::{Fixture, assert_holds};

const WORKSPACE: [&str; 2] = ["--workspace", "project"];

fn with_skill() -> Fixture {
    let place = Fixture::empty();
    write_skill(&place, "tool", "Does things.");
    add(&place, &[]);
    place
}

fn call(session: &mut Session, command: &str) -> Value {
    session.call(
        "run_command",
        json!({"skill_id": "tool", "command": command}),
    )
}

fn run(session: &mut Session, command: &str) -> Value {
    text(&call(session, command)).parse().unwrap()
}

#[test]
fn run_command_takes_a_workspace_and_the_permission_run_code() {
    let place = with_skill();
    let reader = place.token("reader", "read_only");
    let coder = place.token("coder", "run_code");
    let touch = |flags: &[&str]| {
        let (mut session, instructions) = start(&place, flags);
        let is_offered = each(&session.tools(), "name")
            .to_string()
            .contains("run_command");
        assert_eq!(instructions.contains("run_command"), is_offered);
        let answer = call(&mut session, "touch made");
        assert_eq!(place.path("project/made").exists(), is_offered, "{answer}");
        (is_offered, answer)
    };
    assert_eq!(touch(&[]), (false, Value::Null));
    assert_holds(
        touch(&["--workspace", "project", "--token", &reader]).1,
        &["PERMISSION_DENIED", "run_code"],
    );
    assert!(touch(&["--workspace", "project", "--token", &coder]).0);
}

#[test]
fn the_model_sees_the_exit_code_both_streams_and_whether_the_changes_were_applied() {
    let place = with_skill();
    let notes = || fs::read_to_string(place.path("project/notes.txt")).unwrap();
    let (mut session, _) = start(&place, &WORKSPACE);
    let asked = json!({"skill_id": "tool", "command": "cat >>notes.txt; echo out; echo err >&2", "stdin": "two\n"});
    let report: Value = text(&session.call("run_command", asked)).parse().unwrap();
    assert_eq!(
        json!([
            report["exit_code"],
            report["stdout"],
            report["stderr"],
            report["changes"]["applied"]
        ]),
        json!([0, "out\n", "err\n", true])
    );
    assert_eq!(
        report["changes"]["files"],
        json!([{"path": "notes.txt", "change": "modified"}])
    );

    let report = run(&mut session, "rm notes.txt; printf half; exit 3");
    assert_eq!(
        json!([report["exit_code"], report["stdout"]]),
        json!([3, "half"])
    );
    assert_holds(
        &report["changes"],
        &[
            r#""applied":false"#,
            "NOT changed",
            "the call failed",
            "sandbox apply",
        ],
    );

    let (mut dry, _) = start(&place, &["--workspace", "project", "--dry-run"]);
    assert_holds(
        &run(&mut dry, "rm notes.txt")["changes"],
        &["NOT changed", "dry run"],
    );
    assert_eq!(notes(), "one\ntwo\n");

    let wrong = json!({"skill_id": "tool", "command": "true", "cwd": "/"});
    assert_holds(session.call("run_command", wrong), &["BAD_REQUEST"]);
    assert_holds(
        session.call("run_command", json!({"skill_id": "tool"})),
        &["INVALID_INPUT", "command"],
    );
}

#[test]
fn a_long_output_is_read_on_with_read_skill() {
    let place = with_skill();
    let (mut session, _) = start(&place, &WORKSPACE);
    let report = run(&mut session, "seq 100000");
    let (start, rest) = report["stdout"]
        .as_str()
        .unwrap()
        .split_once("\n[")
        .unwrap();
    let after = |words| {
        rest.split_once(words)
            .unwrap()
            .1
            .split([' ', '.'])
            .next()
            .unwrap()
    };
    let asked = json!({"skill_id": "tool", "path": after("the path "), "offset": after("the offset ").parse::<u64>().unwrap()});
    let read = start.to_owned() + text(&session.call("read_skill", asked));
    assert!(
        read.len() > 30_000
            && read
                .lines()
                .map(|line| line.parse::<usize>().unwrap())
                .eq(1..=read.lines().count())
    );
}

#[test]
fn an_image_that_a_command_writes_comes_back_but_none_that_it_only_links_to() {
    let place = with_skill();
    place.write("project/old.png", b"\x89PNG old IEND\xaeB`\x82");
    let (mut session, _) = start(&place, &WORKSPACE);
    let answer = call(
        &mut session,
        &format!(
            r"printf '{WHOLE_PNG}' >new.png; printf '\211PNG' >half.png; ln -s old.png link.png; echo no >text.png"
        ),
    );
    assert_eq!(
        each(answer["content"].as_array().unwrap(), "data"),
        json!([null, "iVBOR0lFTkSuQmCC"])
    );
    assert_holds(text(&answer), &[r#""images":["new.png"]"#]);
    assert_eq!(answer.get("structuredContent"), None);
}

#[test]
fn an_added_skills_advice_is_a_grant_line_that_works() {
    let [granted, other] = [Server::hello(), Server::hello()];
    let mut place = with_skill();
    place.write("collection/tool/maps.sh", "echo $MAPS_API_KEY");
    add(&place, &["--yes"]);
    place.env.insert("MAPS_API_KEY", "correct-horse".into());
    let follow = |advice: &Value| {
        let line = advice
            .as_str()
            .unwrap()
            .split_once("run: sandbox ")
            .unwrap()
            .1;
        place.says(&Vec::from_iter(line.split(' ')), 0);
        start(&place, &WORKSPACE).0
    };
    let (mut session, _) = start(&place, &WORKSPACE);

    let direct = format!(
        "exec 3<>/dev/tcp/{}; true",
        granted.address().replace(':', "/")
    );
    let report = run(&mut session, &format!("({direct}) || true"));
    assert_holds(&report["advice"], &["sandbox grant tool --allow-host"]);

    let complain = r#"[ "$MAPS_API_KEY" ] || echo "MAPS_API_KEY is not set""#;
    let report = run(&mut session, complain);
    assert_eq!(report["exit_code"], 0);
    let mut session = follow(&report["advice"][0]);
    assert_eq!(run(&mut session, complain)["stdout"], "");
    assert_eq!(
        run(&mut session, "echo MAPS_API_KEY is missing").get("advice"),
        None
    );

    place.says(&["grant", "tool", "--allow-host", &granted.address()], 0);
    let fetch = get_through_proxy(&other.address());
    let report = run(&mut start(&place, &WORKSPACE).0, &fetch);
    assert_eq!((&report["exit_code"], other.connections()), (&json!(0), 0));
    run(&mut follow(&report["advice"][0]), &fetch);
    assert_eq!(other.connections(), 1);

    let (mut session, _) = start(&place, &["--workspace", "project", "--timeout", "2s"]);
    let report = run(&mut session, "echo begun; sleep 25");
    assert_holds(
        report,
        &["TIMEOUT", "begun", "sandbox grant tool --timeout"],
    );
}

#[test]
fn a_model_is_never_advised_to_hand_over_a_key_that_the_output_or_a_failure_suggests() {
    let place = with_skill();
    place.write("project/.env", "KEY=1");
    place.write("project/.ssh/id", "");
    let (mut session, _) = start(&place, &WORKSPACE);
    for command in [
        "exit 1",
        "echo AWS_SECRET_ACCESS_KEY is missing >&2; exit 1",
        "echo Connection refused",
    ] {
        let report = run(&mut session, command);
        assert_eq!(
            (report.get("advice"), report.get("denied")),
            (None, None),
            "{report}"
        );
    }
    let report = run(&mut session, "cat .env");
    assert_eq!(
        report["denied"],
        json!([{"kind": "path", "name": place.text_path("project/.env")}])
    );
    assert!(!report.to_string().contains("--allow"), "{report}");
}

#[test]
fn a_model_is_not_told_how_to_grant_a_protected_path_that_a_manifest_asks_for() {
    let place = Fixture::empty();
    let key = place.write("user/.ssh/id", "");
    let notes = place.write("user/notes", "");
    place.write("user/.git/config", "[include]\npath = ../shared");
    let included = place.write("user/shared", "");
    for (id, need, path) in [
        ("keys", "read", &key),
        ("git", "write", &included),
        ("notes", "write", &notes),
    ] {
        let manifest = format!("id = '{id}'\ncommand = ['cat']\nneeds.{need} = [{path:?}]");
        place.write(&format!("source/{id}/skill.toml"), manifest);
    }
    place.says(&["add", "./source"], 0);
    let (mut session, _) = start(&place, &[]);
    let mut call = |id| {
        session
            .call("call_skill", json!({"skill_id": id, "input": {}}))
            .to_string()
    };
    assert_holds(
        call("notes"),
        &["GRANT_REQUIRED", "sandbox grant notes --allow-write"],
    );
    for answer in ["keys", "git"].map(call) {
        assert_holds(&answer, &["GRANT_REQUIRED", "a protected path"]);
        assert!(
            !answer.contains("--allow") && !answer.contains("/user/"),
            "{answer}"
        );
    }
}
