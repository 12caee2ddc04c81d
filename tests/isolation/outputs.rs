//! Files out of a call.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use serde_json::json;

use crate::support::{Fixture, assert_holds, has, host};

fn writer(script: &str) -> Fixture {
    Fixture::sh(
        &format!("cd $SKILL_OUT; {script}"),
        "output.format = 'text'\nexit_codes.1 = 'FAILED'",
    )
}

#[test]
fn files_come_back_with_their_paths_and_execute_bits() {
    let skill = writer("mkdir -p d/e empty; printf abc >d/e/a; : >run; chmod 700 run");
    let wanted = json!({
        "name": "d/e/a", "size": 3, "base64": "YWJj",
        "sha256": "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
    });
    let reply = skill.exec(&[]);
    assert_eq!(reply.files(), ["d/e/a", "run"]);
    assert_eq!(
        (
            &reply.json["files"][0],
            &reply.json["files"][1]["executable"]
        ),
        (&wanted, &json!(true))
    );

    skill.write("made/d/e/a", "old");
    let saved = &skill.exec(&["--out", "made"]).json["files"][0];
    assert_eq!(
        (&saved["path"], saved.get("base64")),
        (&json!(skill.path("made/d/e/a")), None)
    );
    assert_eq!(fs::read_to_string(skill.path("made/d/e/a")).unwrap(), "abc");
    let modes = ["made/d/e/a", "made/run"]
        .map(|file| fs::metadata(skill.path(file)).unwrap().mode() & 0o100);
    assert_eq!(modes, [0, 0o100]);
}

#[test]
fn a_results_file_can_be_the_next_calls_input() {
    let made = writer("printf '#!/bin/sh\\necho 1' >run; chmod +x run").exec(&[]);
    let skill = Fixture::command(&["env", "{{f}}"], "input.files = ['f']");
    assert_eq!(
        skill.call(json!({"f": made.json["files"]}), &[]).payload(),
        1
    );
}

#[test]
fn only_regular_files_come_back_and_never_through_a_symlink() {
    let skill = Fixture::empty();
    let secret = skill.write("data/secret", "secret");
    let script = format!(
        "cd $SKILL_OUT; ln -s {secret} a; ln -s {} b; ln -s /skill c; ln -s plain d; mkfifo e; : >\"$(printf 'f\\033')\"; : >plain; echo 1",
        skill.text_path("data")
    );
    skill.set(&["sh", "-c", &script], "");
    let reply = skill.exec(&["--out", "made"]);
    assert_eq!(reply.files(), ["plain"]);
    assert_eq!(host(&skill.path("made"), "ls -A"), "plain\n");
    assert_holds(
        &reply.json["warnings"],
        &[
            "/out/a",
            "/out/d",
            "is a symlink",
            "not a regular file",
            "not printable",
        ],
    );

    skill.set(
        &[
            "sh",
            "-c",
            &format!(
                "rmdir $SKILL_OUT && ln -s {} $SKILL_OUT; echo 1",
                skill.text_path("data")
            ),
        ],
        "",
    );
    let swapped = skill.exec(&[]);
    assert_eq!((swapped.code(), swapped.files()), ("success", vec![]));
}

#[test]
fn out_writes_nowhere_else() {
    let skill = writer(
        "mkdir folder home; for f in file folder/a hard home/state.db; do echo new >$f; done",
    );
    let victims = [
        skill.write("victims/a", "old"),
        skill.write("victims/b", "old"),
    ];
    symlink("victims/a", skill.path("file")).unwrap();
    symlink("victims", skill.path("folder")).unwrap();
    fs::hard_link(&victims[1], skill.path("hard")).unwrap();
    let reply = skill.exec(&["--out", "."]);
    assert_eq!(
        victims.map(|file| fs::read_to_string(file).unwrap()),
        ["old", "old"]
    );
    assert_eq!(fs::read_to_string(skill.path("hard")).unwrap(), "new\n");
    assert!(
        fs::read(skill.path("home/state.db"))
            .unwrap()
            .starts_with(b"SQLite")
    );
    // What could not be saved is not lost.
    let kept = reply.json["files"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|file| file["base64"] == "bmV3Cg==");
    assert_eq!(
        Vec::from_iter(kept.map(|file| &file["name"])),
        ["file", "folder/a", "home/state.db"]
    );
}

#[test]
fn out_does_not_write_to_the_folders_that_commands_share() {
    for (prefix, is_saved) in [
        ("other-", true),
        ("sandbox-etc-", false),
        ("sandbox-frozen-", false),
    ] {
        let folder = tempfile::Builder::new()
            .prefix(prefix)
            .tempdir_in("/dev/shm")
            .unwrap();
        let name = folder.path().file_name().unwrap().to_str().unwrap();
        let skill = writer(&format!("mkdir {name}; echo x >{name}/survey"));
        skill.exec(&["--out", "/dev/shm"]).text();
        assert_eq!(folder.path().join("survey").exists(), is_saved);
    }
}

#[test]
fn an_out_folder_that_cannot_be_made_stops_the_call_before_it_runs() {
    let skill = writer("true");
    skill.write("file", "");
    let reply = skill.exec(&["--out", "file/below"]);
    reply.fails("INVALID_CONFIG", "cannot write to --out file/below");
    assert_eq!(reply.json["attempts"], 0);
}

#[test]
fn files_are_bounded_in_count_and_size() {
    let many = writer("touch $(seq 1001)");
    assert_eq!(many.exec(&["--output-files", "1001"]).files().len(), 1001);
    let reply = many.exec(&["--out", "made"]);
    reply.fails("OUTPUT_LIMIT", "more than 1000 files");
    assert_eq!(fs::read_dir(many.path("made")).unwrap().count(), 0);

    let large = writer("head -c 2000 /dev/zero >a");
    assert_eq!(
        large.exec(&["--output", "1KiB", "--out", "made"]).files(),
        ["a"]
    );
    assert_holds(
        large
            .exec(&["--output", "1KiB"])
            .fails("OUTPUT_LIMIT", "1KiB"),
        &["--out DIR"],
    );

    // Neither of these takes scratch space, but a copy would.
    for script in [
        "truncate -s 900K a b c",
        "head -c 500K /dev/zero >a; ln a b; ln a c",
    ] {
        let skill = writer(script);
        skill
            .exec(&["--disk", "1MiB", "--out", "made"])
            .fails("DISK_LIMIT", "1MiB in files");
        assert_eq!(fs::read_dir(skill.path("made")).unwrap().count(), 0);
    }
}

#[test]
fn a_skills_own_failure_keeps_its_files_and_a_crash_does_not() {
    assert_eq!(writer(": >report; exit 1").exec(&[]).files(), ["report"]);
    let crashed = writer(": >half; exit 2").exec(&[]);
    assert_eq!(
        (crashed.code(), crashed.files()),
        ("EXECUTION_CRASHED", vec![])
    );
}

#[test]
fn a_script_that_writes_where_it_stands_gets_its_files_back() {
    let skill = Fixture::sh(
        "cat data/a >copy; echo x >>data/a; rm data; echo 1",
        "output.cwd = true",
    );
    let own = skill.write("skill/data/a", "abc");
    let reply = skill.exec(&[]);
    assert_eq!(
        (reply.files(), &reply.json["files"][0]["base64"]),
        (vec!["copy"], &json!("YWJj"))
    );
    // At `weak`, nothing keeps a skill from changing its user's files.
    if has("namespaces_or_landlock") {
        assert_eq!(fs::read_to_string(own).unwrap(), "abc");
    }
    assert!(!skill.path("skill/copy").exists());
}

#[test]
fn a_success_keeps_a_replaced_files_mode_and_names_it_and_leaves_a_read_only_one() {
    let skill = writer("for f in fresh key locked tool; do echo new >$f; done; chmod +x key");
    let old = [("key", 0o600), ("locked", 0o444), ("tool", 0o775)];
    for (name, mode) in old {
        let file = skill.write(&format!("kept/{name}"), "old\n");
        fs::set_permissions(&file, fs::Permissions::from_mode(mode)).unwrap();
    }
    let reply = skill.exec(&["--out", "kept"]);
    assert_eq!(
        host(
            &skill.path("kept"),
            "ls -A; stat -c %a key locked tool; cat key locked tool"
        )
        .replace('\n', " "),
        "fresh key locked tool 600 444 775 new old new "
    );
    let files = reply.json["files"].as_array().unwrap();
    let replaced = files.iter().filter(|file| file["replaced"] == true);
    assert_eq!(
        Vec::from_iter(replaced.map(|file| &file["name"])),
        ["key", "tool"]
    );
    assert_eq!(files[2]["base64"], "bmV3Cg==");
    assert_holds(
        &reply.stderr,
        &["a read-only file", r#"--out replaced "key", "tool""#],
    );
}

#[test]
fn a_failed_call_replaces_nothing_and_its_files_stay_in_the_result() {
    let failures = [
        ("exit 1", "exit_codes.1 = 'FAILED'", "FAILED"),
        (r#"echo '{"error": {"code": "NO"}}'; exit 1"#, "", "NO"),
        ("echo not JSON", "", "INVALID_OUTPUT"),
    ];
    for (ending, rest, code) in failures {
        let skill = Fixture::sh(
            &format!("cd $SKILL_OUT; printf half | tee good >new; {ending}"),
            rest,
        );
        skill.write("kept/good", "whole");
        // The second call is a duplicate.
        for _ in 0..2 {
            let reply = skill.exec(&["--out", "kept", "--idempotency-key", "k"]);
            assert_eq!(
                (reply.code(), &reply.json["files"][0]["base64"]),
                (code, &json!("aGFsZg=="))
            );
            assert_eq!(host(&skill.path("kept"), "ls -A; cat good"), "good\nwhole");
        }
    }
}

#[test]
fn out_leaves_protected_paths_alone_unless_a_grant_names_them() {
    let script = r"mkdir -p .git/hooks new/.git/hooks sub dotfiles; printf '[core]\n\tbare = false\n' | tee .git/config >new/.git/config
        for f in .env .git/hooks/pre-commit dotfiles/rc new/.git/hooks/a.sample plain sub/.git sub/HEAD; do echo new >$f; done";
    let skill = writer(script);
    skill.write("p/dotfiles/rc", "old");
    host(
        &skill.path("p"),
        "ln -s dotfiles/rc .bashrc; mkdir -p .git/hooks; echo old >.git/config",
    );
    let saved = |flags: &[&str]| {
        let reply = skill.exec(&[&["--out", "p"], flags].concat());
        assert_holds(&reply.json["warnings"], &["is protected"]);
        let files = reply.json["files"].as_array().unwrap().iter();
        let saved = files.filter(|file| file.get("base64").is_none());
        Vec::from_iter(saved.map(|file| file["name"].as_str().unwrap().to_owned()))
    };
    assert_eq!(
        saved(&[]),
        ["new/.git/config", "new/.git/hooks/a.sample", "plain"]
    );
    assert_eq!(
        host(&skill.path("p"), "ls .git/hooks; cat .git/config .bashrc"),
        "old\nold"
    );
    assert_eq!(
        saved(&["--allow-write", "p/.git/hooks"]),
        [".git/hooks/pre-commit", "plain"]
    );
}

#[test]
fn a_duplicate_delivers_its_files_or_says_that_it_cannot() {
    let skill = writer("head -c 2000 /dev/zero >a");
    let call = |key, flags: &[&str]| skill.exec(&[&["--idempotency-key", key], flags].concat());
    let size = |path| fs::metadata(skill.path(path)).unwrap().len();

    call("small", &["--out", "first"]).payload();
    fs::remove_file(skill.path("first/a")).unwrap();
    assert_eq!(
        call("small", &["--out", "second"]).json["deduplicated"],
        true
    );
    assert_eq!(size("second/a"), 2000);
    assert!(call("small", &[]).json["files"][0]["base64"].is_string());

    // A file that is larger than a result can be is not stored.
    let large = |out| call("large", &["--output", "1KiB", "--out", out]);
    large("third").payload();
    assert_eq!(
        large("fourth").json["files"][0]["path"],
        json!(skill.path("fourth/a"))
    );
    assert_eq!(size("fourth/a"), 2000);
    skill.write("third/a", "edited");
    let reply = large("fifth");
    assert!(reply.files().is_empty() && !skill.path("fifth/a").exists());
    assert_holds(&reply.stderr, &["\"a\" cannot be delivered"]);
}

#[test]
fn a_steps_files_come_back_when_the_deadline_cuts_its_retries() {
    let script =
        r#": >$SKILL_OUT/report; echo '{"error": {"code": "LATER", "retryable": true}}'; exit 1"#;
    let skill = Fixture::sh(script, "idempotent = true\nretry.delay = '10s'");
    skill.write(
        "flow.yaml",
        "name: f\ndeadline: 7s\nsteps:\n  - {id: a, skill: skill/skill.toml}\n",
    );
    host(&skill.path(""), "mkdir flow; mv skill flow.yaml flow");
    let reply = crate::support::Reply::from(skill.sandbox(&["exec", "./flow"]).output().unwrap());
    assert_eq!((reply.code(), reply.files()), ("LATER", vec!["report"]));
}
