//! A manifest only asks. A policy or a flag grants.

mod protected;

use std::os::unix::fs::symlink;

use serde_json::json;

use crate::support::{Fixture, assert_holds, needs};

#[test]
fn a_request_that_nothing_covers_names_the_exact_flags() {
    let skill = Fixture::empty();
    let data = skill.text_path("my data");
    let out = skill.text_path("out");
    skill.write("my data/file", "");
    skill.write("out/file", "");
    let asks = format!(
        "limits.memory = '2GiB'\n[needs]\nread = ['{data}']\nwrite = ['{out}']\nenv = ['TOKEN']\nsyscalls = ['ptrace', 'read']"
    );
    skill.set(&["echo", "1"], &asks);

    let reply = skill.exec(&[]);
    let flags = &reply.fails("GRANT_REQUIRED", "--memory 2GiB")["details"]["flags"];
    let wanted = json!([
        "--memory 2GiB",
        format!("--allow-read '{data}'"),
        format!("--allow-write {out}"),
        "--allow-env TOKEN",
        "--allow-syscall ptrace"
    ]);
    assert_eq!((flags, &reply.json["attempts"]), (&wanted, &json!(0)));
    let words: Vec<_> = flags
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|flag| shlex::split(flag.as_str().unwrap()).unwrap())
        .collect();
    assert_eq!(
        skill
            .exec(&words.iter().map(String::as_str).collect::<Vec<_>>())
            .payload(),
        1
    );
}

#[test]
fn a_read_grant_does_not_cover_a_request_to_write() {
    let skill = Fixture::empty();
    let file = skill.write("data/file", "");
    skill.set(&["echo", "1"], &format!("needs.write = ['{file}']"));
    skill
        .exec(&["--allow-read", "data"])
        .fails("GRANT_REQUIRED", "--allow-write");
}

#[test]
fn a_need_for_another_skill_is_refused_and_not_dropped() {
    Fixture::sh("echo 1", "needs.skills = ['other']")
        .exec(&[])
        .fails("GRANT_REQUIRED", "--allow-skill other");
}

#[test]
fn a_policy_gives_on_request_only_what_lies_in_its_folders() {
    needs!("namespaces_or_landlock");
    let skill = Fixture::empty();
    let (shared, file) = (skill.text_path("shared"), skill.write("shared/a/file", "5"));
    skill.write("private/file", "6");
    symlink("../private", skill.path("shared/link")).unwrap();
    skill.write(
        "ours.toml",
        format!("extends = 'default'\non_request.read = ['{shared}']"),
    );
    let asking = |needs: &str| {
        skill.set(&["cat", &file], needs);
        skill.exec(&["--policy", "ours.toml"])
    };
    assert_eq!(asking(&format!("needs.read = ['{shared}/a']")).payload(), 5);
    asking("").fails("EXECUTION_CRASHED", "exited with 1");
    asking(&format!("needs.read = ['{shared}/link']")).fails("GRANT_REQUIRED", "--allow-read");
    asking(&format!("needs.read = ['{shared}-not']")).fails("GRANT_REQUIRED", "--allow-read");
    asking(&format!("needs.read = ['{shared}/../private']")).fails("INVALID_MANIFEST", "..");
    asking(&format!("needs.write = ['{shared}/a']")).fails("GRANT_REQUIRED", "--allow-write");
}

#[test]
fn limits_come_from_the_flag_then_the_manifest_then_the_policy() {
    let timeout = |rest, flags| {
        Fixture::sh(r#"cat "$SKILL_CONTEXT""#, rest)
            .exec(flags)
            .payload()["timeout_ms"]
            .clone()
    };
    assert_eq!(timeout("", &[]), 10_000);
    assert_eq!(timeout("", &["--policy", "edge"]), 3000);
    assert_eq!(timeout("limits.timeout = '1 min'", &[]), 60_000);
    assert_eq!(timeout("limits.timeout = '1h'", &["--timeout", "7s"]), 7000);
}

#[test]
fn edge_holds_a_skill_to_fifty_megabytes() {
    Fixture::probe("hold 60 1", "")
        .exec(&["--policy", "edge"])
        .fails("MEMORY_LIMIT", "50MB");
    Fixture::sh("echo 1", "limits.memory = '50MiB'")
        .exec(&["--policy", "edge"])
        .fails("GRANT_REQUIRED", "--memory 50MiB");
}

#[test]
fn nothing_is_picked_up_from_the_current_folder() {
    let skill = Fixture::sh("echo 1", "limits.memory = '2GiB'");
    for name in [
        "default",
        "default.toml",
        "policies/default.toml",
        "config.toml",
        "lax",
    ] {
        skill.write(name, "extends = 'edge'\nceiling.memory = '9GiB'");
    }
    assert_eq!(skill.exec(&["--policy", "./default"]).payload(), 1);
    skill
        .exec(&["--policy", "default"])
        .fails("GRANT_REQUIRED", "--memory");
    skill
        .exec(&["--policy", "lax"])
        .fails("INVALID_CONFIG", "unknown policy");
    let by_bare_name = skill.sandbox(&["exec", "skill"]).output().unwrap();
    crate::support::Reply::from(by_bare_name).fails("SKILL_NOT_FOUND", "id");
}

#[test]
fn the_operators_mistakes_are_named() {
    let skill = Fixture::sh("echo 1", "");
    let policies = [
        (
            "extends = 'default'\n[limits]\nmemroy = '1GiB'",
            "p.toml:3: unknown key \"memroy\"; did you mean \"memory\"?",
        ),
        (
            "extends = 'default'\n[syscalls]\nallow = ['ptarce']",
            "p.toml:3: unknown system call \"ptarce\"; did you mean \"ptrace\"?",
        ),
        (
            "extends = 'default'\n[syscalls]\nallow = ['bpf']\nkill = ['bpf']",
            "p.toml:4: bpf is in two lists",
        ),
        (
            "extends = 'default'\nsyscalls.kill = ['mmap']",
            "does not allow mmap",
        ),
        ("extends = 'p.toml'", "loop"),
        ("limits.memory = '1GiB'", "extends = \"default\""),
    ];
    for (policy, words) in policies {
        skill.write("p.toml", policy);
        skill
            .exec(&["--policy", "p.toml"])
            .fails("INVALID_CONFIG", words);
    }
    let flags = [
        (["--memory", "50"], "\"50MiB\""),
        (["--timeout", "0s"], "at least"),
        (["--allow-read", "absent"], "absent: No such file"),
        (["--allow-read", "/"], "name the folders"),
        (["--allow-read", "/proc"], "its own /proc"),
        (["--allow-env", "A=secret"], "\"A=\" is not the name"),
    ];
    for (flags, words) in flags {
        skill.exec(&flags).fails("INVALID_CONFIG", words);
    }
}

#[test]
fn a_skills_symlink_cannot_redirect_a_flag() {
    let skill = Fixture::command(&["echo", "1"], "input.files = ['f']");
    skill.write("private/bin/key", "{}");
    skill.write("skill/own/bin/key", "{}");
    for (link, target) in [
        ("skill/out", "../private"),
        ("skill/in", "own"),
        ("mine", "skill/out"),
    ] {
        symlink(target, skill.path(link)).unwrap();
    }
    let flags = [
        "--runtime=@",
        "--allow-read=@",
        "--allow-write=@/bin",
        "--out=@/new",
        "--file=f=@/bin/key",
        "--input=@@/bin/key",
    ];
    for flag in flags {
        let (before, after) = flag.rsplit_once('@').unwrap();
        let exec = |path: &str| skill.exec(&[&format!("{before}{path}{after}")]);
        for path in ["skill/out", "mine", "skill/own/../out"] {
            assert_holds(
                &exec(path).json["error"],
                &["leads it to", &skill.text_path("private")],
            );
        }
        for path in ["private", "skill/in", "skill/../private"] {
            exec(path).payload();
        }
    }
}
