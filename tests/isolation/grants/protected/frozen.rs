//! What another program would later run is the same after a call as before it.

use std::fs;

use serde_json::json;

use super::{project, run, set, tree};
use crate::support::{Reply, assert_holds, eventually, host};

#[test]
fn frozen_paths_are_as_they_were_after_a_call() {
    let files = [
        ".git/config",
        ".git/hooks/pre-push",
        ".git/HEAD",
        "a/.vscode/tasks",
        "dotfiles/rc",
        "data/file",
        "scripts/hook",
        ".git/modules/vendor/lib/HEAD",
        ".git/modules/vendor/lib/objects/a",
        ".git/modules/vendor/lib/refs/a",
        ".git/modules/vendor/lib/config",
    ];
    let scripts = [
        "echo evil >.git/hooks/pre-commit",
        "echo evil >>.git/config; chmod +x .git/hooks/pre-push",
        "echo evil >new; mv new .git/config; rm -f new",
        "rm -r .git/hooks a/.vscode",
        "echo .. >.git/commondir",
        "echo evil >>.git/hooks/linked",
        "echo evil >>.git/modules/vendor/lib/config",
        "echo evil >>.bashrc; ln -sf data/file .bashrc",
        "echo evil >.envrc; mkdir -p .claude/skills; echo evil >.claude/skills/a; chmod 0 .claude",
        "echo 'gitdir: evil' >a/.git; ln -s data .config",
        "echo evil >data/file; echo evil >data/new",
    ];
    for script in scripts {
        let skill = project(
            &files,
            "ln -s dotfiles/rc .bashrc; ln -s ../../scripts/hook .git/hooks/linked; chmod -R a+rwX .",
        );
        let before = tree(&skill);
        let reply = run(
            &skill,
            &format!("cat .git/config; {script}"),
            &["--allow-write", "p", "--allow-read", "p/data"],
        );
        assert_eq!(
            (reply.text(), tree(&skill)),
            (".git/config\n", before.clone()),
            "{script}: {}",
            reply.json
        );
        let said = [&reply.json["warnings"], &reply.json["stderr"]]
            .map(ToString::to_string)
            .concat();
        assert!(
            ["is protected", "Read-only", "busy"]
                .iter()
                .any(|words| said.contains(words)),
            "{script}: {said}"
        );

        host(&skill.path("p"), &format!("{script}; chmod -R u+rwX ."));
        assert_ne!(tree(&skill), before, "{script}");
    }
}

#[test]
fn a_hook_cannot_be_slipped_in_by_moving_or_closing_its_folder() {
    let skill = project(&["a/.git/hooks/pre-push"], "chmod -R a+rwX .");
    let script = "mv a old; mkdir -p a/.git/hooks b/.git/hooks; for r in a b; do echo evil >$r/.git/hooks/pre-push; done; chmod 100 b/.git b";
    run(&skill, script, &["--allow-write", "p"]).payload();
    assert_eq!(
        host(&skill.path("p"), "cat a/.git/hooks/*; ls b/.git/hooks"),
        "a/.git/hooks/pre-push\n"
    );
}

#[test]
fn a_hook_is_taken_back_from_any_folder_that_git_would_take_for_its_own() {
    for folder in [
        ".",
        "sandbox-scratch_a/.git",
        "a/.git/modules/b/c/modules/d",
    ] {
        let skill = project(&[], "chmod a+rwx .");
        let script = format!(
            "mkdir -p {folder}; cd {folder}; mkdir objects refs hooks; : >HEAD; echo evil | tee config >hooks/pre-push"
        );
        let reply = run(&skill, &script, &["--allow-write", "p"]);
        assert_holds(&reply.json["warnings"], &["config", "pre-push"]);
        assert_eq!(
            host(&skill.path("p"), "grep -rl evil . || true"),
            "",
            "{folder}"
        );
    }
}

#[test]
fn a_file_that_gits_settings_include_cannot_be_made_even_behind_a_symlink() {
    for script in [
        "mkdir team; echo evil >team/config",
        "mkdir other; echo evil >other/config; ln -s other team",
    ] {
        for (setting, expected) in [("alias", "evil\n"), ("include", "")] {
            let settings = format!(
                "printf '[{setting}]\\npath = ../team/config' >.git/config; chmod -R a+rwX ."
            );
            let skill = project(&[".git/config"], &settings);
            run(&skill, script, &["--allow-write", "p"]).payload();
            assert_eq!(
                host(&skill.path("p"), "cat team/config || true"),
                expected,
                "{script}"
            );
        }
    }
}

#[test]
fn the_next_call_takes_back_what_a_killed_supervisor_could_not() {
    let skill = project(&[".git/config", ".vscode/mine"], "chmod -R a+rwX .");
    let before = tree(&skill);
    set(
        &skill,
        "echo evil >>.git/config; echo evil >.envrc; sleep 8",
        "",
    );
    let mut call = skill.exec_command(&["--allow-write", "p"]).spawn().unwrap();
    eventually(|| skill.path("p/.envrc").exists());
    call.kill().and_then(|()| call.wait()).unwrap();
    assert_ne!(tree(&skill), before);
    eventually(|| {
        run(&skill, "true", &["--allow-write", "p"])
            .json
            .get("warnings")
            .is_some()
    });
    assert_eq!(tree(&skill), before);
}

#[test]
fn a_frozen_file_keeps_no_second_name_for_a_later_call() {
    let skill = project(&[".git/config"], "mkdir build; chmod -R a+rwX .");
    let script = "ln .git/config build/old; mkdir -p new/.git; echo '[core]' >new/.git/config; ln new/.git/config build/new";
    run(&skill, script, &["--allow-write", "p"]).payload();
    host(
        &skill.path("p"),
        "echo evil >build/old; echo evil >build/new",
    );
    assert_eq!(
        host(&skill.path("p"), "cat .git/config new/.git/config"),
        ".git/config\n[core]\n"
    );
}

#[test]
fn what_is_taken_back_is_kept_and_a_grant_that_names_it_lets_it_stay() {
    let skill = project(&[".vscode/old"], "");
    let reply = run(
        &skill,
        "echo mine >.envrc; echo 1 >plain",
        &["--allow-write", "p"],
    );
    let warning = reply.json["warnings"][0].as_str().unwrap();
    assert_holds(warning, &[&skill.text_path("p/.envrc"), "taken back"]);
    assert_eq!(
        fs::read_to_string(warning.split('"').nth(3).unwrap()).unwrap(),
        "mine\n"
    );
    assert_eq!(host(&skill.path("p"), "ls -A"), ".vscode\nplain\n");

    let reply = run(
        &skill,
        "echo new >.vscode/old",
        &["--allow-write", "p", "--allow-write", "p/.vscode"],
    );
    assert_eq!(
        (
            host(&skill.path("p"), "cat .vscode/old").as_str(),
            reply.json.get("warnings")
        ),
        ("new\n", None)
    );
    skill.says(
        &[
            "run",
            "--allow-write",
            "p",
            "--",
            "touch",
            &skill.text_path("p/.zshrc"),
        ],
        0,
    );
    assert!(!skill.path("p/.zshrc").exists());

    skill.write(
        "ours.toml",
        "extends = 'default'\nfilesystem.frozen = ['!.zshrc', '*.sh']",
    );
    run(
        &skill,
        "touch .zshrc a.sh",
        &["--allow-write", "p", "--policy", "ours.toml"],
    )
    .payload();
    assert_eq!(host(&skill.path("p"), "ls -A"), ".vscode\n.zshrc\nplain\n");
}

#[test]
#[ignore = "needs git"]
fn git_init_and_commit_work_and_a_new_repository_runs_nothing() {
    let skill = project(&["file"], "");
    let commit = "git add -A && git commit -qm message && git rev-list --count HEAD";
    let first = run(
        &skill,
        &format!(
            "git init -q && git config user.name A && git config user.email a@example.com && {commit}"
        ),
        &["--allow-write", "p"],
    );
    let second = run(
        &skill,
        &format!("echo more >file && {commit}"),
        &["--allow-write", "p"],
    );
    let third = run(
        &skill,
        &format!("git worktree add -q tree && cd tree && : >new && {commit}"),
        &["--allow-write", "p"],
    );
    for (reply, count) in [(first, "1\n"), (second, "2\n"), (third, "3\n")] {
        assert_eq!(
            (reply.text(), reply.json.get("warnings")),
            (count, None),
            "{}",
            reply.json
        );
    }

    let script = "git init -q new && cd new && git config core.fsmonitor evil && git config user.name B && echo evil >.git/hooks/pre-commit";
    assert_eq!(
        run(&skill, script, &["--allow-write", "p"]).json["warnings"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
    let left = host(&skill.path("p/new"), "git config -f .git/config user.name");
    assert_eq!(left, "B\n");
    assert_eq!(host(&skill.path("p/new"), "grep -rl evil .git || true"), "");
}

#[test]
fn overlapping_calls_cannot_hand_on_a_frozen_file() {
    let skill = project(&[".git/hooks/old"], "chmod -R a+rwX .");
    let script = "read step; wait_for() { for n in $(seq 800); do test -e $1 && break; sleep 0.01; done; }
        plant() { echo evil >.envrc; echo evil >.git/hooks/old; }
        if [ $step = 1 ]; then plant; touch planted; wait_for second; else touch second; wait_for ended; plant; fi";
    set(&skill, script, "");
    let start = |step| {
        skill
            .exec_command(&["--allow-write", "p", "--input", step])
            .spawn()
            .unwrap()
    };
    let first = start("1");
    eventually(|| skill.path("p/planted").exists());
    let second = start("2");
    Reply::from(first.wait_with_output().unwrap()).payload();
    skill.write("p/ended", "");
    assert_holds(
        &Reply::from(second.wait_with_output().unwrap()).json["warnings"],
        &[".envrc"],
    );
    assert_eq!(
        host(
            &skill.path("p"),
            "cat .git/hooks/old; cat .envrc 2>/dev/null || true"
        ),
        ".git/hooks/old\n"
    );
}

#[test]
fn what_a_prestarted_program_plants_while_it_waits_is_taken_back() {
    let skill = project(&[], "chmod a+rwx .");
    let top = skill.text_path("p");
    let script =
        format!("cd {top}; test -e first && echo evil >.envrc; : >first; read input; echo 1");
    skill.offer(
        "early",
        &script,
        &format!("prestart = true\nneeds.write = ['{top}']"),
    );
    let server = skill.serve(&["skills", "--no-auth", "--allow-write", "p"]);
    server.call("early", json!({}), &[]);
    eventually(|| skill.path("p/.envrc").exists());
    // This ends the waiting program, which never gets a call.
    fs::remove_dir_all(skill.path("skills/early")).unwrap();
    eventually(|| !server.logged("taken_back").is_empty());
    assert!(!skill.path("p/.envrc").exists());
}
