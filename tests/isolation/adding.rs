//! Running an added skill's scripts, and commands with `run --skill`.

use serde_json::json;

use crate::support::{Fixture, assert_holds};

fn call(place: &Fixture, id: &str, args: &[&str], flags: &[&str]) -> String {
    let input = json!({ "args": args }).to_string();
    place
        .dispatch(id, &[&["--input", &input], flags].concat())
        .text()
        .into()
}

#[test]
fn an_added_script_starts_in_the_workspace_and_is_not_replaced_by_a_file_there() {
    let place = Fixture::with_demo(r#"cat "$1" "$SKILL_DIR/own"; echo done >report"#);
    place.write("source/demo/own", "own\n");
    place.write("project/data", "data\n");
    place.write("project/scripts/say.sh", "echo the project has one too");
    place.says(&["add", "source"], 0);
    assert_eq!(
        call(&place, "demo.say", &["data"], &["--workspace", "project"]),
        "data\nown\n"
    );
    assert!(place.path("project/report").exists());

    let reply = place.dispatch("demo.say", &["--input", r#"{"args": ["own"]}"#]);
    assert_eq!(
        (reply.text(), reply.files()),
        ("own\nown\n", vec!["report"])
    );
}

#[test]
#[ignore = "needs python3"]
fn an_added_script_finds_its_own_modules_and_not_the_projects() {
    let place = Fixture::empty();
    let show = "\nif __name__ == '__main__':\n    print(N)\n";
    let scripts = [
        ("absolute", "from scripts.util import N"),
        ("relative", "from .util import N"),
        ("sibling", "from util import N"),
        ("both", "import util\nfrom .util import N"),
    ];
    place.agent_skill("demo", "demo", &[("scripts/util.py", "N = 7")]);
    for (name, imports) in scripts {
        place.write(
            &format!("source/demo/scripts/{name}.py"),
            format!("{imports}{show}"),
        );
    }
    for path in ["util.py", "scripts/util.py", "scripts/__init__.py"] {
        place.write(&format!("project/{path}"), "N = 0");
    }
    place.says(&["add", "source"], 0);
    for (name, _) in scripts {
        for flags in [&[][..], &["--workspace", "project"]] {
            assert_eq!(
                call(&place, &format!("demo.{name}"), &[], flags),
                "7\n",
                "{name}"
            );
        }
    }
}

#[test]
fn run_with_a_skill_has_its_folder_and_grants_and_is_recorded() {
    let mut place = Fixture::with_demo("echo $REGION; : >made; exit $1");
    place.env.insert("REGION", "north".into());
    place.write("project/.keep", "");
    place.says(&["add", "source", "--allow-env", "REGION"], 0);
    let run = |exit: i32| {
        let script = format!(r#"sh "$SKILL_DIR/scripts/say.sh" {exit}"#);
        place.says(
            &[
                "run",
                "--skill",
                "demo",
                "--workspace",
                "project",
                "--",
                "sh",
                "-c",
                &script,
            ],
            exit,
        )
    };
    assert!(run(7).starts_with("north\n") && !place.path("project/made").exists());
    assert!(run(0).starts_with("north\n") && place.path("project/made").exists());

    let records = place.audit(&["--kind", "call"]);
    let facts = records
        .iter()
        .map(|record| json!([record["skill_id"], record["status"], record["details"]]));
    assert_eq!(
        Vec::from_iter(facts),
        [
            json!(["demo", "perm_failure", {"program": "sh", "exit_code": 7}]),
            json!(["demo", "success", {"program": "sh", "exit_code": 0}]),
        ]
    );
    place.says(&["undo", records[1]["execution_id"].as_str().unwrap()], 0);
    assert!(!place.path("project/made").exists());
}

#[test]
fn run_with_a_skill_takes_the_permission_run_code() {
    let place = Fixture::with_demo("true");
    place.says(&["add", "source"], 0);
    place.publish("1.0.0", "echo 1", "", &[]);
    let run = |skill: &str, token: &str, exit| {
        place.says(
            &["run", "--skill", skill, "--token", token, "--", "true"],
            exit,
        )
    };
    let coder = place.token("coder", "run_code");
    run("demo", &coder, 0);
    assert_holds(
        run("demo", &place.token("reader", "other"), 125),
        &["it lacks run_code"],
    );
    assert_holds(run("test.skill", &coder, 125), &["it lacks admin"]);
    assert_holds(run("absent", &coder, 125), &["SKILL_NOT_FOUND"]);
}
