//! A workspace is a transaction: a call's changes reach it whole, and only if the call succeeds.

mod git;
mod kills;
mod manifests;
mod parallel;
mod protected;
mod races;
mod tracer;

use std::fs;

use serde_json::{Value, json};

use crate::support::mcp::Session;
use crate::support::{Fixture, Reply, assert_holds, has, host, needs};

/// A fixture whose folder `p` has what `script` makes there.
fn project(script: &str) -> Fixture {
    let skill = Fixture::empty();
    fs::create_dir(skill.path("p")).unwrap();
    in_project(&skill, script);
    skill
}

#[track_caller]
fn in_project(skill: &Fixture, script: &str) -> String {
    host(&skill.path("p"), script)
}

/// Makes the skill a shell script. It fails if any of its commands does.
fn set(skill: &Fixture, script: &str) {
    let rest = "output.format = 'text'\nexit_codes.other = 'FAILED'\nlimits.timeout = '20s'";
    skill.set(&["sh", "-ec", script], rest);
}

fn call(skill: &Fixture, script: &str, flags: &[&str]) -> Reply {
    set(skill, script);
    skill.exec(&[&["--workspace", "p"], flags].concat())
}

/// Each path in `p`, with its type and mode, and then each file's digest.
fn tree(skill: &Fixture) -> String {
    in_project(
        skill,
        "export LC_ALL=C; find . -exec stat -c '%N %A' {} + | sort; find . -type f -exec cksum {} + | sort | cat -v",
    )
}

/// The result's changes, as in `added a, deleted b`.
fn listed(result: &Value) -> String {
    let files = result["changes"]["files"].as_array().into_iter().flatten();
    let words = files.map(|file| {
        format!(
            "{} {}",
            file["change"].as_str().unwrap(),
            file["path"].as_str().unwrap()
        )
    });
    Vec::from_iter(words).join(", ")
}

fn id(reply: &Reply) -> &str {
    reply.json["execution_id"].as_str().unwrap()
}

const FILES: &str = "mkdir -p old/sub empty was-folder; for f in edit gone mode was-file old/sub/f was-folder/f; do echo $f >$f; done; ln -s edit link";
const EDITS: &str = r#"echo more >>edit; rm gone; chmod 755 mode; mv old new; rmdir empty; mkdir made; ln -sf mode link
    rm was-file; mkdir was-file; echo >was-file/f; rm -r was-folder; echo >was-folder; echo >"$(printf 'caf\351')""#;

#[test]
fn a_success_leaves_what_the_same_script_would_and_undo_takes_it_back() {
    needs!("namespaces_or_landlock");
    let direct = project(FILES);
    in_project(&direct, EDITS);
    let skill = project(FILES);
    let before = tree(&skill);

    let reply = call(&skill, EDITS, &[]);
    assert_eq!(reply.json["changes"]["applied"], true, "{reply:?}");
    assert_eq!(
        listed(&reply.json),
        "added caf\u{fffd}, modified edit, deleted empty, deleted gone, modified link, added made, modified mode, \
         added new/sub/f, deleted old/sub/f, modified was-file, added was-file/f, modified was-folder, deleted was-folder/f"
    );
    assert_eq!(tree(&skill), tree(&direct));
    assert_holds(skill.says(&["apply"], 2), &["applied already"]);

    assert_holds(skill.says(&["undo"], 0), &[id(&reply), "added    gone"]);
    assert_eq!(tree(&skill), before);
    assert_holds(skill.says(&["undo"], 1), &["left to undo"]);
    skill.says(&["apply", id(&reply)], 0);
    assert_eq!(tree(&skill), tree(&direct));
}

#[test]
fn a_failure_or_a_dry_run_keeps_its_changes_aside_and_the_next_call_sees_none() {
    needs!("namespaces_or_landlock");
    let skill = project(FILES);
    let before = tree(&skill);
    let look = "ls -lAR --time-style=+ . | grep -v '^total' | cut -d' ' -f1; cat edit";
    let seen = call(&skill, look, &[]);
    assert_eq!(seen.json.get("changes"), None);

    let failed = call(
        &skill,
        &format!("{EDITS}; mkfifo fifo; chmod 0 new/sub made .; exit 1"),
        &[],
    );
    let dry = call(&skill, "printf 'two\\033[2J\\n' >>edit", &["--dry-run"]);
    assert_eq!([failed.code(), dry.code()], ["FAILED", "success"]);
    assert_eq!(failed.json["changes"]["applied"], false);
    assert_eq!(
        dry.json["changes"],
        json!({"applied": false, "files": [{"path": "edit", "change": "modified"}]})
    );
    assert_eq!(tree(&skill), before);
    assert_eq!(call(&skill, look, &[]).text(), seen.text());

    let diff = skill.says(&["diff"], 0);
    assert_holds(
        diff,
        &[
            "not applied",
            "--- a/edit\n+++ b/edit\n@@ -1 +1,2 @@\n edit\n+two\\u{1b}[2J\n",
        ],
    );
    assert_holds(
        skill.says(&["diff", id(&failed)], 0),
        &["deleted gone", "-gone"],
    );
    skill.says(&["apply"], 0);
    assert_eq!(in_project(&skill, "cat edit"), "edit\ntwo\x1b[2J\n");
    assert_holds(skill.says(&["diff", "../x"], 1), &["no changes are kept"]);
}

#[test]
fn output_that_is_not_valid_applies_nothing() {
    needs!("namespaces_or_landlock");
    let skill = project("");
    skill.set(&["sh", "-c", "echo >made; echo banner"], "");
    let reply = skill.exec(&["--workspace", "p"]);
    assert_eq!(
        (reply.code(), &*listed(&reply.json)),
        ("INVALID_OUTPUT", "added made")
    );
    assert_eq!(in_project(&skill, "ls"), "");
}

#[test]
fn run_applies_only_what_a_command_that_exits_with_zero_did() {
    needs!("namespaces_or_landlock");
    let skill =
        project(r#"printf '#!/bin/sh\necho $2 >"$1"; exit $2\n' >write.sh; chmod +x write.sh"#);
    let file = skill.text_path("p/made");
    let run = |code: &str| {
        skill.says(
            &["run", "--workspace", "p", "--", "./write.sh", &file, code],
            code.parse().unwrap(),
        )
    };
    assert_holds(run("3"), &["not applied: added made"]);
    assert_eq!(in_project(&skill, "ls"), "write.sh\n");
    assert_holds(run("0"), &["sandbox: applied: added made"]);
    assert_eq!(in_project(&skill, "cat made"), "0\n");
    skill.says(&["undo"], 0);
    assert_eq!(in_project(&skill, "ls"), "write.sh\n");
}

#[test]
fn programs_start_in_the_workspace_which_has_its_own_path_where_there_are_namespaces() {
    needs!("namespaces_or_landlock");
    let skill = project("echo here >file");
    let reply = call(
        &skill,
        r#"test "$PWD" = "$SKILL_WORKSPACE"; test -f "$SKILL_DIR/skill.toml"; cat file; pwd"#,
        &[],
    );
    assert!(
        reply.text().starts_with("here\n") && reply.text().ends_with("/p\n"),
        "{reply:?}"
    );
    assert_eq!(
        reply.text() == format!("here\n{}\n", skill.text_path("p")),
        has("namespaces")
    );
}

#[test]
fn undo_goes_back_call_by_call_and_never_over_a_later_edit() {
    needs!("namespaces_or_landlock");
    let skill = project("echo 0 >n");
    let first = call(&skill, "echo 1 >n; mkdir out; echo >out/a", &[]);
    call(&skill, "echo 2 >n", &[]).payload();
    assert_holds(
        skill.says(&["undo", id(&first)], 1),
        &["WORKSPACE_CONFLICT", "\"n\""],
    );
    assert_eq!(in_project(&skill, "cat n; ls out"), "2\na\n");

    in_project(&skill, "echo >out/mine");
    skill.says(&["undo"], 0);
    assert_eq!(in_project(&skill, "cat n"), "1\n");
    skill.says(&["undo"], 0);
    assert_eq!(in_project(&skill, "cat n; ls out"), "0\nmine\n");
}

#[test]
fn an_edit_that_keeps_the_size_and_the_time_is_seen_on_both_sides() {
    needs!("namespaces_or_landlock");
    let edit = |text| format!("echo {text} >f; touch -d '2020-01-01 00:00:00' f");
    let skill = project(&edit("aa"));
    assert_eq!(listed(&call(&skill, &edit("bb"), &[]).json), "modified f");
    assert_eq!(call(&skill, "cat f", &[]).text(), "bb\n");
    in_project(&skill, &edit("cc"));
    assert_eq!(call(&skill, "cat f", &[]).text(), "cc\n");
}

#[test]
fn a_write_through_a_mapping_is_seen_even_if_the_state_folder_is_in_memory() {
    needs!("namespaces_or_landlock");
    if has("vm") {
        return;
    }
    let mut skill = project("printf aa >f");
    let memory = tempfile::tempdir_in("/dev/shm").unwrap();
    for (home, expected) in [(skill.path("home"), "ba"), (memory.path().into(), "ca")] {
        skill
            .env
            .insert("SANDBOX_HOME", home.to_str().unwrap().into());
        let script =
            r#"python3 -c 'import mmap; f = open("f", "r+b"); mmap.mmap(f.fileno(), 0)[0] += 1'"#;
        call(&skill, script, &[]).payload();
        assert_eq!(in_project(&skill, "cat f"), expected);
    }
}

#[test]
fn times_are_kept_for_make() {
    needs!("namespaces_or_landlock");
    let skill = project("echo >a; echo >b; touch -d @1000 a b");
    let reply = call(
        &skill,
        "stat -c %Y a; touch -d @2000 b; echo >c; touch -d @3000 c",
        &[],
    );
    assert_eq!((reply.text(), &*listed(&reply.json)), ("1000\n", "added c"));
    assert_eq!(in_project(&skill, "stat -c %Y a b c"), "1000\n2000\n3000\n");
}

#[test]
fn a_hard_link_carries_no_change_out_of_the_workspace() {
    needs!("namespaces_or_landlock");
    let skill = project("echo old >../store; ln ../store a; ln a b");
    call(&skill, "echo new >>a; echo new >>b", &[]).payload();
    assert_eq!(in_project(&skill, "cat a ../store"), "old\nnew\nold\n");
}

#[test]
fn what_root_applies_belongs_to_the_projects_owner_and_has_no_set_id_bit() {
    needs!("namespaces_or_landlock", "root");
    let skill = project("echo >a; chown -R 1234:1234 .; chmod 4755 a");
    call(&skill, "echo more >>a; mkdir d; echo >d/b", &[]).payload();
    assert_eq!(
        in_project(&skill, "stat -c '%u %a' a d d/b"),
        "1234 755\n1234 755\n1234 644\n"
    );
    skill.says(&["undo"], 0);
    assert_eq!(in_project(&skill, "stat -c '%u %a' a"), "1234 4755\n");
}

#[test]
fn a_folder_that_cannot_be_changed_leaves_everything_as_it_was() {
    needs!("namespaces_or_landlock");
    if nix::unistd::geteuid().is_root() {
        return;
    }
    let skill = project("mkdir a; echo >a/f; echo >z; echo >closed; chmod 555 a");
    let before = tree(&skill);
    in_project(&skill, "chmod 0 closed");
    let reply = call(&skill, "! cat closed; rm z a/f; echo >new", &[]);
    reply.fails("WORKSPACE_UNAVAILABLE", "\"a/f\": Permission denied");
    in_project(&skill, "chmod 644 closed");
    assert_eq!(tree(&skill), before);
    in_project(&skill, "chmod 755 a");
    skill.says(&["apply"], 0);
    assert_eq!(in_project(&skill, "ls . a"), ".:\na\nclosed\nnew\n\na:\n");
}

#[test]
fn disk_growth_bounds_what_a_call_adds_even_with_sparse_files() {
    needs!("namespaces_or_landlock");
    let skill = project("head -c 3000000 /dev/zero >large");
    let flags = ["--disk-growth", "2MB", "--force"];
    call(&skill, "mv large moved; truncate -s 1M sparse", &flags).payload();
    call(&skill, "truncate -s 5M sparse", &flags).fails("DISK_LIMIT", "more in the workspace");
    assert_eq!(
        call(&skill, "stat -c %s sparse", &flags).text(),
        "1048576\n"
    );
}

#[test]
fn a_workspace_that_cannot_be_one_is_refused_with_the_way_out() {
    needs!("namespaces_or_landlock");
    let skill = project("mkdir target; truncate -s 9G target/huge");
    let refused = call(&skill, "true", &[]);
    let target = skill.text_path("p/target");
    assert_holds(
        &refused.fails("INVALID_CONFIG", "more than 8.0 GiB")["suggestion"],
        &[&format!("--deny {target}")],
    );
    call(&skill, "true", &["--deny", &target]).payload();

    for (folder, words) in [
        ("missing", "No such file"),
        ("skill/skill.toml", "Not a directory"),
        ("/", "its own"),
        ("home", "own folder"),
    ] {
        skill
            .exec(&["--workspace", folder])
            .fails("INVALID_CONFIG", words);
    }
    call(&skill, "true", &["--no-state"]).fails("INVALID_CONFIG", "needs a state folder");
}

#[test]
fn what_is_kept_goes_after_a_week() {
    needs!("namespaces_or_landlock");
    let skill = project("mkdir ../other");
    let old = call(&skill, "echo >a", &[]);
    let count_copies = || host(&skill.path("home"), "find workspaces -name tree | wc -l");
    skill.exec(&["--workspace", "other"]).payload();
    skill.says(&["diff", id(&old)], 0);
    assert_eq!(count_copies(), "2\n");

    host(
        &skill.path("home"),
        "find workspaces -maxdepth 3 -exec touch -d '8 days ago' {} +",
    );
    skill.exec(&["--workspace", "other"]).payload();
    skill.says(&["diff", id(&old)], 1);
    assert_eq!(count_copies(), "1\n");
}

#[test]
fn a_dry_run_is_no_duplicate_of_the_real_call() {
    needs!("namespaces_or_landlock");
    let skill = project("");
    skill.set(&["sh", "-c", "echo x >>log; echo 1"], "dedupe = '1h'");
    skill.exec(&["--workspace", "p", "--dry-run"]).payload();
    let [real, repeat] = [(); 2].map(|()| skill.exec(&["--workspace", "p"]).json);
    assert_eq!(
        (real.get("deduplicated"), &repeat["deduplicated"]),
        (None, &json!(true))
    );
    assert_eq!(repeat["changes"], real["changes"]);
    assert_eq!(in_project(&skill, "cat log"), "x\n");
}

#[tokio::test]
async fn the_library_takes_a_workspace() {
    needs!("namespaces_or_landlock");
    let skill = project("");
    set(&skill, "echo >made");
    let sandbox = sandbox::Sandbox::with_home(skill.path("home"));
    let loaded = sandbox
        .load(skill.path("skill"), &sandbox::Grants::new())
        .unwrap();
    let workspace = sandbox::Workspace::new(skill.path("p")).unwrap();
    let result = sandbox
        .call(&loaded, sandbox::Request::default().workspace(&workspace))
        .await;
    assert_eq!(
        result.changes.unwrap().files[0].change,
        sandbox::Change::Added
    );
    assert_eq!(in_project(&skill, "ls"), "made\n");
    sandbox.undo(&result.execution_id).await.unwrap();
    assert_eq!(in_project(&skill, "ls"), "");
    assert!(sandbox.apply(&result.execution_id).await.unwrap().applied);
    assert_eq!(in_project(&skill, "ls"), "made\n");
}

#[test]
fn a_folders_mode_that_the_user_changed_is_a_conflict_and_undo_names_only_what_it_did() {
    needs!("namespaces_or_landlock");
    let skill = project("mkdir d; echo >f; touch -d @1000 f");
    call(&skill, "chmod 777 d", &["--dry-run"]).payload();
    in_project(&skill, "chmod 700 d");
    assert_holds(skill.says(&["apply"], 1), &["WORKSPACE_CONFLICT"]);

    call(&skill, "mkdir kept; touch -d @4000000000 f new", &[]).payload();
    let times = in_project(&skill, "echo >kept/mine; stat -c %Y f new");
    assert!(
        times
            .lines()
            .all(|time| (1001..4_000_000_000).contains(&time.parse::<u64>().unwrap())),
        "{times}"
    );
    let said = skill.says(&["undo"], 0);
    assert!(said.contains("new") && !said.contains("kept"), "{said}");
}

#[test]
fn no_tool_is_read_only_where_it_can_change_a_workspace() {
    let place = project("touch file");
    place.offer("a", "echo 1", "");
    let is_read_only = |flags: &[&str]| {
        let tools = Session::start(&place, flags, json!({})).tools();
        let tool = tools.iter().find(|tool| tool["name"] == "a").unwrap();
        tool["annotations"]["readOnlyHint"] == true
    };
    // Under weak isolation no tool is read-only.
    assert_eq!(is_read_only(&[]), has("namespaces_or_landlock"));
    assert!(!is_read_only(&["--workspace", "p"]));
}
