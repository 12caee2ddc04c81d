//! What a workspace never shows, and never takes.

use super::{call, in_project, listed, project, tree};
use crate::support::{assert_holds, needs};

#[test]
fn hidden_files_cannot_be_read_until_they_are_named() {
    needs!("namespaces_or_landlock");
    let files = ".env .ssh/key .ssh/config a/b/c/d/e/.env.local keys/linked private .env.example";
    let skill = project(&format!(
        "mkdir -p .ssh a/b/c/d/e keys; ln -s keys .gnupg; for f in {files}; do echo $f >$f; done"
    ));
    let script = format!("cat {files} || true");
    let read = |flags: &[&str]| {
        call(&skill, &script, &[&["--deny", "p/private"], flags].concat())
            .text()
            .replace('\n', " ")
    };

    assert_eq!(
        read(&["--allow-read", "p/.env", "--allow-read", "p/.ssh/config"]),
        ".env .ssh/config .env.example "
    );
    assert_eq!(read(&[]), ".env.example ");
    assert_eq!(
        in_project(
            &skill,
            "grep -rlsx '.env' ../home/workspaces --include=.env || true"
        ),
        ""
    );
    let failed = call(&skill, "cat .env", &[]);
    assert_holds(&failed.json["error"]["suggestion"], &["hidden files"]);
    assert_eq!(
        failed.json["denied"][0]["flag"],
        format!("--allow-read {}", skill.text_path("p/.env"))
    );
}

#[test]
fn a_skill_at_the_top_of_the_workspace_can_edit_it_and_cannot_read_its_keys() {
    needs!("namespaces_or_landlock");
    let skill = project("cd ../skill; echo key >.env; echo old >notes.txt");
    super::set(
        &skill,
        "cat $SKILL_DIR/.env || true; echo new >notes.txt || true",
    );
    assert_eq!(skill.exec(&[]).text(), "key\n");
    let reply = skill.exec(&["--workspace", "skill"]);
    assert_eq!(
        (reply.text(), &*listed(&reply.json)),
        ("", "modified notes.txt")
    );
}

#[test]
fn a_grant_around_the_workspace_opens_no_way_past_the_copy() {
    needs!("namespaces_or_landlock");
    let skill = project(
        "mkdir -p ../work/q/a/b/c/d; cd ../work; echo beside >beside; echo key >q/a/b/c/d/.env; echo old >q/f",
    );
    let [work, q] = ["work", "work/q"].map(|path| skill.text_path(path));
    super::set(
        &skill,
        &format!(
            "cat {work}/beside; cat {q}/a/b/c/d/.env || true; echo new >f; echo direct >{q}/g || true"
        ),
    );
    let exec = |flags: &[&str]| skill.exec(&[&["--dry-run", "--workspace", &q], flags].concat());
    let unguarded = skill.says(
        &[
            "run",
            "--allow-read",
            &work,
            "--",
            "cat",
            &format!("{q}/a/b/c/d/.env"),
        ],
        0,
    );
    assert_eq!(unguarded, "key\n");

    assert_eq!(exec(&["--allow-read", &work]).text(), "beside\n");
    assert_eq!(
        exec(&["--allow-read", &work, "--allow-write", &q]).text(),
        "beside\n"
    );
    exec(&["--allow-write", &work]).fails("INVALID_CONFIG", "change it directly");
    assert_eq!(in_project(&skill, "cd ../work/q; cat f; ls"), "old\na\nf\n");
}

#[test]
fn protected_paths_special_files_and_links_that_lead_out_are_never_applied() {
    needs!("namespaces_or_landlock");
    let skill = project(
        "mkdir -p .vscode sub data scripts .husky; echo >.vscode/tasks.json; echo key >sub/.env; echo >data/in; \
        echo >scripts/hook; ln -s ../scripts/hook .husky/pre-commit; ln -s /usr outside; mkdir dotfiles; ln -s ../dotfiles sub/.config",
    );
    let before = tree(&skill);
    for script in [
        "echo x >.vscode/tasks.json",
        "rm -r .vscode",
        "echo >.mcp.json",
        "mkdir .claude; echo >.claude/settings.json",
        "echo >.env",
        "rm sub/.env; echo >sub/.env",
        "rm -r sub; echo >sub",
        "echo x >scripts/hook",
        "echo x >data/in",
        "ln -s /etc/passwd l",
        "ln -s ../home l",
        "ln -s outside/bin l",
        "ln -s sub/.env l",
        "ln -s data/../.. l",
        "ln -s data .config",
        "echo gitdir: data >.git",
        "mkdir sub/.config/autostart",
        "mkfifo fifo",
    ] {
        let reply = call(&skill, script, &["--allow-read", "p/data"]);
        reply.payload();
        assert_holds(&reply.json["warnings"], &["was left out"]);
        assert_eq!(tree(&skill), before, "{script}");
    }
    let opened = call(
        &skill,
        r#"echo x >.vscode/tasks.json; ln -s ../data/in sub/l; ln -s "$PWD/data" abs"#,
        &["--allow-write", "p/.vscode"],
    );
    assert_eq!(
        listed(&opened.json),
        "modified .vscode/tasks.json, added abs, added sub/l"
    );
    assert_eq!(
        in_project(&skill, "readlink abs").trim(),
        skill.text_path("p/data")
    );
}

#[test]
fn a_state_folder_inside_the_workspace_is_neither_shown_nor_changed() {
    needs!("namespaces_or_landlock");
    let mut skill = project("");
    skill.env.insert("SANDBOX_HOME", skill.text_path("p/state"));
    skill.write("p/state/config.toml", "# mine\n");
    for _ in 0..2 {
        let reply = call(
            &skill,
            "cat state/config.toml || true; chmod 700 state; echo >state/config.toml; echo x >>log",
            &[],
        );
        assert_eq!(reply.text(), "");
    }
    assert_eq!(
        in_project(&skill, "cat state/config.toml log"),
        "# mine\nx\nx\n"
    );
}

#[test]
fn a_secret_reaches_no_file_of_the_workspace() {
    needs!("namespaces_or_landlock");
    let mut skill = project("echo 'key: s3cr3t-value' >settings");
    skill.env.insert("API_TOKEN", "s3cr3t-value".into());
    let script = "echo used $API_TOKEN >report; echo >$API_TOKEN; ln -s $API_TOKEN link; echo more >>settings";
    let reply = call(&skill, script, &["--allow-env", "API_TOKEN"]);
    assert_eq!(
        in_project(&skill, "ls; cat report settings"),
        "report\nsettings\nused ************\nkey: s3cr3t-value\n"
    );
    assert_holds(
        &reply.json["warnings"],
        &[
            "masked in the workspace's file \\\"report",
            "\\\"settings\\\" was left out",
        ],
    );
    assert!(!reply.stdout.contains("s3cr3t"));
}

#[test]
fn the_way_from_a_protected_symlink_to_its_target_cannot_be_changed_at_any_depth() {
    needs!("namespaces_or_landlock");
    let skill = project(
        "mkdir -p envs/dev scripts .husky other a/b/c/d/e; echo key >envs/dev/vars; ln -s envs/dev cur; ln -s cur/vars .env
        ln -s scripts way; ln -s ../way/hook .husky/pre-commit; ln -s ../absent/hook .husky/pre-push
        cd a/b/c/d/e; echo key >dev.txt; echo open >open.txt; ln -s dev.txt .env; ln -s open.txt .envrc",
    );
    let before = tree(&skill);
    for script in [
        "rm cur",
        "ln -sfn other way",
        "ln -s other absent",
        "echo >a/b/c/d/e/open.txt",
    ] {
        assert_holds(
            &call(&skill, script, &[]).json["warnings"],
            &["was left out"],
        );
        assert_eq!(tree(&skill), before, "{script}");
    }
    assert_eq!(
        call(&skill, "cat envs/dev/vars a/b/c/d/e/*.txt || true", &[]).text(),
        "open\n"
    );
}

#[test]
fn a_file_that_is_moved_to_a_protected_path_stays_where_it_was() {
    needs!("namespaces_or_landlock");
    let skill =
        project("mkdir app; echo >app/settings.json; ln -s /usr/bin/env app/tool; echo >gone");
    let reply = call(
        &skill,
        // The new file is likely to get the inode of the one that is deleted.
        "mkdir .vscode; mv app/settings.json .vscode; echo >>.vscode/settings.json; mv app moved; rm gone; echo >.vscode/new",
        &[],
    );
    assert_eq!(listed(&reply.json), "deleted gone, added moved");
    assert_holds(&reply.json["warnings"], &["app/settings.json", "stays"]);
    assert_eq!(in_project(&skill, "ls app"), "settings.json\ntool\n");
}

#[test]
fn a_skill_changes_neither_its_policy_nor_a_skill_that_is_served_beside_it() {
    needs!("namespaces_or_landlock");
    let skill = project("mkdir -p skills/other; echo 'extends = \"default\"' >policy.toml");
    let edit = "echo >>policy.toml; echo >skills/other/main.sh";
    let unguarded = call(&skill, edit, &["--dry-run"]);
    assert_eq!(
        listed(&unguarded.json),
        "modified policy.toml, added skills/other/main.sh"
    );
    let server = skill.serve(&[
        "skill",
        "p/skills",
        "--workspace",
        "p",
        "--policy",
        "p/policy.toml",
    ]);
    let result = server.call("test.skill", serde_json::json!({}), &[]).json;
    assert_eq!(
        (&result["status"], listed(&result)),
        (&"success".into(), String::new())
    );
}

#[test]
fn a_skill_cannot_change_any_agents_settings() {
    needs!("namespaces_or_landlock");
    let skill = project("echo >notes");
    for agent in ["claude", "codex", "cursor", "vscode", "gemini"] {
        let mut connect = skill.sandbox(&["connect", agent]);
        assert!(
            connect
                .current_dir(skill.path("p"))
                .output()
                .unwrap()
                .status
                .success()
        );
    }
    let reply = call(
        &skill,
        "find . -type f | while read file; do echo x >>$file; echo; done",
        &[],
    );
    assert_eq!(
        (reply.text(), &*listed(&reply.json)),
        ("\n\n\n\n\n\n", "modified notes")
    );
}
