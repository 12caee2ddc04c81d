//! Calls that overlap with each other, or with the user's own edits, and calls within calls.

use std::path::PathBuf;
use std::process::Child;

use super::{call, id, in_project, listed, project};
use crate::support::{Fixture, Reply, assert_holds, eventually, needs};

/// A call that has done the first part of its work, and waits.
pub struct Paused {
    child: Child,
    signals: PathBuf,
}

impl Paused {
    pub fn start(skill: &Fixture, name: &str, first: &str, then: &str) -> Self {
        let signals = skill
            .write(&format!("{name}/signals/.keep"), "")
            .replace("/.keep", "");
        let script = format!(
            "{first}; echo >{signals}/paused; until [ -e {signals}/go ]; do sleep 0.02; done; {then}"
        );
        let command = serde_json::json!(["sh", "-ec", script]);
        skill.write(
            &format!("{name}/skill.toml"),
            format!(
                "id = '{name}'\ncommand = {command}\noutput.format = 'text'\nlimits.timeout = '25s'"
            ),
        );
        let words = [
            "exec",
            &format!("./{name}"),
            "--workspace",
            "p",
            "--allow-write",
            &signals,
        ];
        let child = skill.sandbox(&words).spawn().unwrap();
        let signals = PathBuf::from(signals);
        eventually(|| signals.join("paused").exists());
        Self { child, signals }
    }

    pub fn finish(self) -> Reply {
        std::fs::write(self.signals.join("go"), "").unwrap();
        self.child.wait_with_output().unwrap().into()
    }
}

#[test]
fn a_file_that_the_user_changed_meanwhile_is_never_overwritten() {
    needs!("namespaces_or_landlock");
    let skill = project("echo 1 >a; echo 1 >b; echo 1 >c");
    let paused = Paused::start(&skill, "one", "echo skill >a; echo skill >b", "");
    in_project(&skill, "echo user >c");
    paused.finish().payload();
    assert_eq!(in_project(&skill, "cat a b c"), "skill\nskill\nuser\n");

    let paused = Paused::start(
        &skill,
        "two",
        "echo again >a; echo again >b; echo again >new",
        "",
    );
    in_project(&skill, "echo users >b; echo users >new");
    let reply = paused.finish();
    assert_eq!(
        reply.fails("WORKSPACE_CONFLICT", "nothing was applied")["details"]["paths"],
        serde_json::json!(["b", "new"])
    );
    assert_eq!(
        (&reply.json["changes"]["applied"], &reply.json["health"]),
        (&false.into(), &"healthy".into())
    );
    assert_holds(
        skill.says(&["apply", id(&reply)], 1),
        &["WORKSPACE_CONFLICT"],
    );
    assert_eq!(in_project(&skill, "cat a b new"), "skill\nusers\nusers\n");
}

#[test]
fn parallel_calls_see_none_of_each_others_work_and_lose_no_update() {
    needs!("namespaces_or_landlock");
    let skill = project("echo 0 >n");
    let [one, two] = ["one", "two"].map(|name| {
        Paused::start(
            &skill,
            name,
            &format!("mkdir out; echo >out/{name}"),
            "ls out",
        )
    });
    let counts =
        ["three", "four"].map(|name| Paused::start(&skill, name, "echo $(($(cat n) + 1)) >n", ""));
    assert_eq!(
        [one.finish().text(), two.finish().text()],
        ["one\n", "two\n"]
    );
    assert_eq!(
        counts.map(|call| call.finish().code().to_owned()),
        ["success", "WORKSPACE_CONFLICT"]
    );
    assert_eq!(in_project(&skill, "ls out; cat n"), "one\ntwo\n1\n");
}

#[test]
fn more_calls_than_there_are_copies_all_get_their_turn() {
    needs!("namespaces_or_landlock");
    let skill = project("");
    let run = |number| {
        let script = format!("sleep 0.3; mkdir -p out; echo >out/{number}");
        skill
            .sandbox(&["run", "--workspace", "p", "--", "sh", "-c", &script])
            .spawn()
            .unwrap()
    };
    for child in Vec::from_iter((0..12).map(run)) {
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
    assert_eq!(
        in_project(
            &skill,
            "ls out | wc -l; ls ../home/workspaces/*/copies | grep -c '^[89]' || true"
        ),
        "12\n0\n"
    );
}

#[test]
fn a_server_gives_each_call_the_files_as_they_are_even_if_its_skill_can_be_prestarted() {
    needs!("namespaces_or_landlock");
    let skill = project("echo 0 >n");
    skill.offer(
        "count",
        "n=$(cat n); read -r input; echo $((n + 1)) | tee n",
        "prestart = true",
    );
    let server = skill.serve(&["skills", "--workspace", "p"]);
    for (users, expected) in [("", 1), ("", 2), ("echo 10 >n", 11)] {
        in_project(&skill, users);
        let request = server.dispatch("count", serde_json::json!({}), &[]);
        let result: serde_json::Value = server.connect().ask(&request).text.parse().unwrap();
        assert_eq!(
            (&result["payload"], &*listed(&result)),
            (&expected.into(), "modified n")
        );
    }
}

#[test]
fn what_a_call_left_when_its_supervisor_was_killed_is_never_seen() {
    needs!("namespaces_or_landlock");
    let skill = project("echo 1 >a");
    let mut paused = Paused::start(&skill, "one", "echo half >a; echo >b", "");
    paused.child.kill().unwrap();
    paused.child.wait().unwrap();
    let next = call(&skill, "cat a; ls", &[]);
    assert_eq!((next.text(), next.json.get("changes")), ("1\na\n", None));
}

#[test]
fn a_retry_starts_from_the_workspace_and_not_from_the_failed_attempt() {
    needs!("namespaces_or_landlock");
    let skill = project("");
    let script = r#"if grep -q '"retry_count":0' $SKILL_CONTEXT; then echo >half; echo '{"error":{"code":"X","level":"transient","retryable":true,"message":"x"}}'; exit 1; fi
        test ! -e half && echo >whole && echo 1"#;
    skill.set(&["sh", "-c", script], "idempotent = true");
    let reply = skill.exec(&["--workspace", "p"]);
    assert_eq!(
        (&reply.json["attempts"], &*listed(&reply.json)),
        (&2.into(), "added whole"),
        "{reply:?}"
    );
    assert_eq!(in_project(&skill, "ls"), "whole\n");
}

#[test]
fn each_step_of_a_flow_sees_what_the_steps_before_it_applied() {
    needs!("namespaces_or_landlock");
    let skill = project("");
    for (name, script) in [
        ("write", "echo 7 >a; echo >temporary; echo 1"),
        ("read", "rm temporary; cp a b; cat a"),
    ] {
        skill.offer(name, script, "");
        skill.says(&["publish", &format!("skills/{name}")], 0);
    }
    skill.write(
        "skill/flow.yaml",
        "name: both\nsteps:\n- { id: one, skill: write }\n- { id: two, skill: read }\n",
    );
    let words = [
        "exec",
        "skill/flow.yaml",
        "--workspace",
        "p",
        "--allow-skill",
        "write",
        "--allow-skill",
        "read",
    ];
    let reply = Reply::from(skill.sandbox(&words).output().unwrap());
    assert_eq!(
        (reply.payload(), &*listed(&reply.json)),
        (&7.into(), "added a, added b")
    );
    skill.says(
        &[
            "undo",
            reply.json["steps"][1]["execution_id"].as_str().unwrap(),
        ],
        0,
    );
    assert_eq!(in_project(&skill, "ls"), "a\ntemporary\n");
}

#[test]
fn a_skills_own_call_is_a_transaction_of_its_own() {
    needs!("namespaces_or_landlock");
    if crate::support::has("vm") {
        return;
    }
    let skill = project("");
    skill.offer("inner", "test ! -e outer && echo >inner && echo 1", "");
    skill.says(&["publish", "skills/inner"], 0);
    let script = r#"echo >outer; curl -sf "$SKILL_API/dispatch" -d '{"skill_id": "inner"}'"#;
    skill.set(&["sh", "-c", script], "needs.skills = ['inner']");
    let reply = skill.exec(&["--workspace", "p", "--allow-skill", "inner"]);
    assert_eq!(
        [listed(&reply.json), listed(reply.payload())],
        ["added outer", "added inner"]
    );
    assert_holds(&reply.json["warnings"], &["inner changed the workspace"]);
    assert_eq!(in_project(&skill, "ls"), "inner\nouter\n");
}
