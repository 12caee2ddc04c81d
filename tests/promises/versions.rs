//! What a name means, and the commands that change that.

use std::io::Write;
use std::process::Stdio;

use sandbox::Sandbox;
use serde_json::json;

use crate::support::registry::{ID, each};
use crate::support::{Fixture, Reply, assert_holds, needs};

/// The payload of the version that `which` resolves to, or the error's code.
fn resolved(place: &Fixture, which: &str) -> String {
    let reply = place.dispatch(&format!("{ID}{which}"), &[]);
    reply.json["payload"]
        .as_str()
        .unwrap_or(reply.code())
        .into()
}

#[test]
fn only_promote_and_rollback_move_stable() {
    let place = Fixture::with_versions(&["1.2.0", "1.10.0", "2.0.0", "1.11.0-rc.1"]);
    let names = [
        "",
        "@stable",
        "@latest",
        "@1",
        "@1.2",
        "@1.11.0-rc.1",
        "@3",
        "@canary",
    ];
    assert_eq!(
        names.map(|which| resolved(&place, which)),
        [
            "1.2.0",
            "1.2.0",
            "2.0.0",
            "1.10.0",
            "1.2.0",
            "1.11.0-rc.1",
            "SKILL_NOT_FOUND",
            "SKILL_NOT_FOUND"
        ]
    );
    let steps: [(&[&str], _); 4] = [
        (&["promote", ID, "1.10.0"], "1.10.0"),
        (&["promote", ID], "2.0.0"),
        (&["rollback", ID], "1.10.0"),
        (&["rollback", ID], "1.2.0"),
    ];
    for (command, stable) in steps {
        place.says(command, 0);
        assert_eq!(resolved(&place, ""), stable);
    }
    assert_holds(
        place.says(&["rollback", ID], 2),
        &["no earlier stable version"],
    );
    assert_eq!(
        each(&place.audit(&["--kind", "rollback"]), "version"),
        json!(["1.10.0", "1.2.0"])
    );
    place
        .dispatch("test.skil", &[])
        .fails("SKILL_NOT_FOUND", "did you mean \"test.skill\"?");
}

#[test]
fn a_deprecated_version_is_called_only_by_its_number() {
    let place = Fixture::with_versions(&["1.0.0", "1.1.0"]);
    place.says(&["deprecate", "test.skill@1.1.0"], 0);
    assert_eq!(
        ["@latest", "@1", "@1.1.0"].map(|which| resolved(&place, which)),
        ["1.0.0", "1.0.0", "1.1.0"]
    );
    assert!(!place.prints(&["list", "--json"]).contains("1.1.0"));
    assert_holds(place.says(&["promote", ID, "1.1.0"], 2), &["is deprecated"]);
    assert_holds(
        place.says(&["canary", ID, "1.1.0", "--percent", "5"], 2),
        &["is deprecated"],
    );

    place.says(&["deprecate", ID], 0);
    assert_eq!(
        (resolved(&place, ""), place.json(&["list"])),
        ("SKILL_NOT_FOUND".into(), json!([]))
    );
    assert_eq!(
        place.json(&["list", "--all"])[0]["deprecated_versions"],
        json!(["1.0.0", "1.1.0"])
    );
    place.says(&["deprecate", "--undo", ID], 0);
    assert_eq!(resolved(&place, "@latest"), "1.1.0");
}

#[test]
fn removal_takes_the_files_and_spares_stable() {
    let place = Fixture::with_versions(&["1.0.0", "1.1.0"]);
    let folders = || {
        std::fs::read_dir(place.path("home/registry"))
            .unwrap()
            .count()
    };
    assert_holds(
        place.says(&["remove", "test.skill@1.0.0"], 2),
        &["is stable"],
    );
    assert_holds(place.says(&["remove", ID], 2), &["--all"]);
    assert_eq!((folders(), resolved(&place, "")), (2, "1.0.0".into()));
    place.says(&["remove", "test.skill@1.1.0"], 0);
    assert_eq!(
        (folders(), resolved(&place, "@1.1.0")),
        (1, "SKILL_NOT_FOUND".into())
    );
    place.says(&["remove", ID, "--all"], 0);
    assert_eq!((folders(), place.json(&["list", "--all"])), (0, json!([])));
}

#[test]
fn publishing_again_without_a_flag_takes_the_grant_away() {
    let place = Fixture::empty();
    place.version("1.0.0", "echo run >> $RUNS; echo '\"own\"'", "");
    let publish = ["publish", "./skill/skill.toml", "--force"];
    place.says(&[&publish[..], &["--allow-write", "shared"]].concat(), 0);
    assert_eq!(resolved(&place, ""), "own");
    assert_eq!(place.runs().len(), 1);

    place.says(&publish, 0);
    assert_eq!(
        (resolved(&place, ""), place.runs().len()),
        ("own".into(), 1)
    );
}

#[test]
fn a_grant_that_is_withdrawn_while_the_input_comes_is_not_used() {
    let place = Fixture::empty();
    place.version("1.0.0", "cat >/dev/null; echo run >> $RUNS; echo 1", "");
    place.says(&["publish", "./skill"], 0);
    let grant = format!("skills.'{ID}'.allow_write = [{:?}]", place.path("shared"));
    place.write("home/config.toml", grant);
    place.dispatch(ID, &[]).payload();
    assert_eq!(place.runs().len(), 1);

    let mut command = place.sandbox(&["exec", ID]);
    let mut call = command.stdin(Stdio::piped()).spawn().unwrap();
    // More than a pipe holds, so this returns once the command is reading.
    let input = format!("{{{}}}", " ".repeat(2 << 20));
    let mut stdin = call.stdin.take().unwrap();
    stdin.write_all(input.as_bytes()).unwrap();
    place.write("home/config.toml", "");
    drop(stdin);
    Reply::from(call).payload();
    assert_eq!(place.runs().len(), 1);
}

#[test]
fn each_version_has_its_own_health_and_no_folder_can_spoil_it() {
    let place = Fixture::with_versions(&["1.0.0"]);
    place.publish("1.1.0", "exit 9", "description = \"a\\u001b[2Jb\"", &[]);
    assert_eq!(
        [(); 2].map(|()| resolved(&place, "@latest")),
        ["EXECUTION_CRASHED", "SKILL_UNHEALTHY"]
    );
    place.version("1.0.0", "exit 9", "");
    assert_eq!(place.exec(&[]).json["health"], "unhealthy");
    assert_eq!(resolved(&place, ""), "1.0.0");
    assert_holds(
        place.says(&["show", "test.skill@1.1.0"], 0),
        &["unhealthy", r"a\u{1b}[2Jb"],
    );
    place.says(&["health", "reset", "test.skill@1.1.0"], 0);
    assert_eq!(resolved(&place, "@latest"), "EXECUTION_CRASHED");
}

#[test]
fn looking_creates_no_state_folder() {
    needs!("sqlite");
    let place = Fixture::empty();
    for command in [&["list"][..], &["audit"], &["token", "list"], &["health"]] {
        assert_eq!(place.json(command), json!([]));
    }
    assert!(!place.path("home").exists());
}

#[tokio::test]
async fn a_running_program_sees_a_promotion_and_new_terms_at_once() {
    needs!("sqlite");
    let place = Fixture::with_versions(&["1.0.0", "1.1.0"]);
    let sandbox = Sandbox::with_home(place.path("home"));
    let token = place.token("agent", "read_only");
    let call = async || {
        sandbox
            .dispatch(ID, sandbox::Request::from(json!({})).token(&token))
            .await
    };
    assert_eq!(*call().await.payload.unwrap(), "1.0.0");
    place.says(&["promote", ID], 0);
    assert_eq!(*call().await.payload.unwrap(), "1.1.0");
    place.says(&["publish", "./skill", "--force", "--permission", "pay"], 0);
    assert_eq!(call().await.error.unwrap().code, "PERMISSION_DENIED");
}
