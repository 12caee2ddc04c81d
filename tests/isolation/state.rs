//! `$SKILL_STATE`.

use serde_json::json;

use crate::support::{Fixture, Reply, assert_holds, host};

const COUNT: &str = r#"cd "$SKILL_STATE"; n=$(($(cat n 2>/dev/null) + 1)); echo $n >n; echo $n"#;
const STATE: &str = "--allow-state";

#[test]
fn state_lasts_between_calls_once_it_is_granted() {
    let skill = Fixture::sh(COUNT, "needs.state = true");
    skill.exec(&[]).fails("GRANT_REQUIRED", STATE);
    assert_eq!(skill.exec(&[STATE]).payload(), 1);
    skill.write("p.toml", "extends = 'default'\non_request.state = true");
    assert_eq!(skill.exec(&["--policy", "p.toml"]).payload(), 2);
    assert_eq!(skill.exec(&[STATE, "--no-state"]).payload(), 1);
    skill.set(&["sh", "-c", COUNT], "version = '2.0.0'");
    assert_eq!(skill.exec(&[STATE]).payload(), 3);
}

#[test]
fn a_skill_that_copies_an_id_gets_none_of_its_state() {
    let skill = Fixture::sh(COUNT, "needs.state = true");
    assert_eq!(skill.exec(&[STATE]).payload(), 1);
    host(
        &skill.path(""),
        "cp -r skill copy; mkdir linked; ln -s ../skill/skill.toml linked",
    );
    let exec = |path| Reply::from(skill.sandbox(&["exec", path, STATE]).output().unwrap());
    assert_eq!(exec("./copy").payload(), 1);
    exec("./linked").fails("INVALID_MANIFEST", "leads outside");
    assert_eq!(exec("./copy/../skill").payload(), 2);
}

#[test]
fn parallel_calls_take_turns_on_the_state() {
    let skill = Fixture::sh(COUNT, "limits.timeout = '60s'");
    let calls = [(); 6].map(|()| skill.exec_command(&[STATE]).spawn().unwrap());
    let mut counts = calls.map(|call| {
        Reply::from(call.wait_with_output().unwrap())
            .payload()
            .as_u64()
            .unwrap()
    });
    counts.sort();
    assert_eq!(counts, [1, 2, 3, 4, 5, 6]);
}

#[test]
fn state_keeps_files_as_they_were_and_nothing_else() {
    let skill = Fixture::empty();
    let secret = skill.write("secret", "secret");
    let script = format!(
        "cd $SKILL_STATE; mkdir -p a/b; echo 'echo ran' >a/f; chmod +x a/f; touch -t 200102030405 a/f; : >gone; ln -s {secret} link; echo 1"
    );
    skill.set(&["sh", "-c", &script], "");
    assert_holds(
        &skill.exec(&[STATE]).json["warnings"],
        &["1 entries were left out"],
    );
    assert_eq!(
        skill.lines(
            "cd $SKILL_STATE; rm gone; a/f; stat -c %y a/f | cut -c-10",
            &[STATE]
        ),
        ["ran", "2001-02-03"]
    );
    assert_eq!(
        skill.lines("cd $SKILL_STATE; find . | sort", &[STATE]),
        [".", "./a", "./a/b", "./a/f"]
    );
}

#[test]
fn state_stays_within_the_disk_limit_and_a_call_over_it_changes_nothing() {
    let script = r#"cd "$SKILL_STATE"; echo "\"$(echo *)\""; eval "$0""#;
    let skill = Fixture::command(&["sh", "-c", script, "{{do}}"], "limits.disk = '1MB'");
    let call = |script: &str| skill.call(json!({"do": script}), &[STATE, "--force"]);
    call("head -c 600000 /dev/zero >a").payload();
    for more in ["head -c 600000 /dev/zero >b", "ln a b"] {
        call(more).fails("DISK_LIMIT", "1MB");
    }
    assert_eq!(call(":").payload(), "a");
    skill
        .call(json!({"do": ":"}), &[STATE, "--disk", "100KB"])
        .fails("START_FAILED", "larger than its disk limit");
}

#[test]
fn a_call_that_is_killed_or_leaves_too_many_files_changes_no_state() {
    let skill = Fixture::command(
        &[
            "sh",
            "-c",
            r#"cd "$SKILL_STATE"; eval "$0"; cat n"#,
            "{{do}}",
        ],
        "",
    );
    let call = |script: &str| skill.call(json!({"do": script}), &[STATE, "--force"]);
    call("echo 1 >n").payload();
    call(": >n; kill -KILL $$").fails("EXECUTION_CRASHED", "SIGKILL");
    assert_holds(
        &call("echo 2 >n; touch $(seq 256)").json["warnings"],
        &["not kept", "256"],
    );
    assert_eq!(call(":").payload(), 1);
}

#[test]
fn state_is_kept_only_after_a_payload_or_an_error_that_the_skill_printed() {
    let script = r#"cd "$SKILL_STATE"; cat n >&2; echo "$0" >n; eval "$0""#;
    let skill = Fixture::command(&["sh", "-c", script, "{{do}}"], "exit_codes.3 = 'FAILED'");
    let call = |script: &str| skill.call(json!({"do": script}), &[STATE, "--force"]);
    let endings = [
        ("exit 1", "EXECUTION_CRASHED", false),
        ("exit 3", "FAILED", false),
        ("echo not JSON", "INVALID_OUTPUT", false),
        (r#"echo '{"error": {"code": "NO"}}'; exit 1"#, "NO", true),
        ("echo 2", "success", true),
    ];
    call("echo 1").payload();
    for (ending, code, is_kept) in endings {
        assert_eq!(call(ending).code(), code);
        let kept = if is_kept { ending } else { "echo 1" };
        assert_eq!(call("echo 1").json["stderr"], format!("{kept}\n"));
    }
}
