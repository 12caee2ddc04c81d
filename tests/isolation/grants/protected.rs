//! A grant leaves out the keys in a folder, and what another program would later run.

mod frozen;

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::json;

use crate::support::{Fixture, Reply, assert_holds, eventually, has, host, needs};

/// A fixture whose folder `p` has what `script` makes there. Each file of `files` holds its own name.
fn project(files: &[&str], script: &str) -> Fixture {
    let skill = Fixture::empty();
    fs::create_dir(skill.path("p")).unwrap();
    for file in files {
        skill.write(&format!("p/{file}"), format!("{file}\n"));
    }
    host(&skill.path("p"), script);
    skill
}

/// A skill that runs `script` in `p`, and succeeds whatever fails in it.
fn set(skill: &Fixture, script: &str, rest: &str) {
    let script = format!("cd {} || exit; {script}\ntrue", skill.text_path("p"));
    skill.set(
        &["sh", "-c", &script],
        &format!("output.format = 'text'\n{rest}"),
    );
}

fn run(skill: &Fixture, script: &str, flags: &[&str]) -> Reply {
    set(skill, script, "");
    skill.exec(flags)
}

/// Each path in `p`, with its type and mode, and then all the files' content.
fn tree(skill: &Fixture) -> String {
    host(
        &skill.path("p"),
        "find . -exec stat -c '%N %A' {} + | sort; find . -type f | sort | xargs -r cat",
    )
}

#[test]
fn a_grant_hides_keys_until_they_are_named() {
    needs!("namespaces_or_landlock");
    let hidden = [
        ".env",
        ".ssh/key",
        ".config/gh/hosts",
        "a/.env.local",
        "a/b/c/.aws/key",
        "keys/linked",
        "keys2/stowed",
    ];
    let shown = [".config/other", ".env.example", "a/b/notes"];
    let skill = project(
        &[&hidden[..], &shown].concat(),
        "ln -s keys .gnupg; ln -s ../keys2/stowed .ssh/stowed",
    );
    let script = format!("cat {} {}", hidden.join(" "), shown.join(" "));
    let read = |flags: &[&str]| {
        run(&skill, &script, &[&["--allow-read", "p"], flags].concat())
            .text()
            .replace('\n', " ")
    };

    assert_eq!(read(&[]), ".config/other .env.example a/b/notes ");
    assert_eq!(
        read(&["--deny", "p/a/b", "--deny", "p/.env.example"]),
        ".config/other "
    );
    let named = [
        "p/.env",
        "p/.ssh/key",
        "p/.config/gh",
        "p/a/.env.local",
        "p/a/b/c/.aws",
        "p/.gnupg",
        "p/keys2/stowed",
    ];
    let flags: Vec<_> = named
        .iter()
        .flat_map(|path| ["--allow-read", path])
        .collect();
    assert_eq!(
        read(&flags).trim(),
        [&hidden[..], &shown].concat().join(" ")
    );

    // A grant of one file opens no other beside it, and a grant in the middle of a pattern does not open its end.
    skill.write("p/.ssh/known_hosts", "known\n");
    assert_eq!(
        run(
            &skill,
            "cat .ssh/key .ssh/known_hosts",
            &["--allow-read", "p", "--allow-read", "p/.ssh/known_hosts"]
        )
        .text(),
        "known\n"
    );
    let config = skill.text_path("p/.config");
    assert_eq!(
        skill.lines(
            &format!("cat {config}/gh/hosts {config}/other 2>/dev/null; true"),
            &["--allow-read", &config]
        ),
        [".config/other"]
    );
    skill
        .exec(&["--deny", "p/typo"])
        .fails("INVALID_CONFIG", "p/typo: No such file");
}

#[test]
fn a_folder_from_the_file_flag_hides_its_keys_too() {
    needs!("namespaces_or_landlock");
    let skill = project(&[".env", "notes"], "");
    skill.set(
        &["sh", "-c", "cat $0/.env $0/notes; true", "{{f}}"],
        "input.files = ['f']\noutput.format = 'text'",
    );
    assert_eq!(skill.exec(&["--file", "f=p"]).text(), "notes\n");
}

#[test]
fn a_failed_call_names_what_was_withheld_and_the_flag_opens_it() {
    needs!("namespaces_or_landlock");
    let skill = project(&[".env", ".netrc"], "");
    let file = skill.text_path("p/.netrc");
    skill.set(&["cat", &file], "output.format = 'text'");
    let reply = skill.exec(&["--allow-read", "p"]);
    assert_holds(&reply.json["stderr"], &["Permission denied"]);
    assert_eq!(
        reply.json["denied"][0],
        json!({"kind": "path", "name": file, "flag": format!("--allow-read {file}")})
    );
    assert_eq!(
        skill
            .exec(&["--allow-read", "p", "--allow-read", &file])
            .text(),
        ".netrc\n"
    );
    let said = skill.says(&["run", "--allow-read", "p", "--", "cat", &file], 1);
    assert_holds(said, &[&format!("--allow-read {file}")]);
}

#[test]
fn a_manifest_cannot_open_a_protected_path() {
    needs!("namespaces_or_landlock");
    let skill = project(
        &[".ssh/key", ".git/hooks/a", "private/a"],
        "ln -s .ssh other",
    );
    let top = skill.text_path("p");
    skill.write(
        "ours.toml",
        format!("extends = 'default'\non_request.write = ['{top}']"),
    );
    for (need, path) in [
        ("read", ".ssh"),
        ("read", ".ssh/key"),
        ("read", "other"),
        ("write", ".git/hooks"),
        ("read", "private/a"),
    ] {
        skill.set(&["echo", "1"], &format!("needs.{need} = ['{top}/{path}']"));
        let flag = format!("--allow-{need}={top}/{path}");
        let flags = ["--policy", "ours.toml", "--deny", "p/private"];
        skill.exec(&flags).fails("GRANT_REQUIRED", path);
        skill.exec(&[&flags[..], &[&flag]].concat()).payload();
    }
}

#[test]
fn a_hidden_path_in_a_write_grant_stays_in_place_or_the_grant_is_refused() {
    let skill = project(&[".env", "a/.ssh/key", "a/file", "z"], "ln -s z .netrc");
    let before = tree(&skill);
    let script =
        "cat .env a/.ssh/key z; echo x >>.env; echo x >a/.ssh/new; ln .env hard; chmod 777 .env
        mv .env e; mv a/.ssh a/s; mv a b; rm .netrc; rm -rf a/.ssh .env";
    let reply = run(&skill, script, &["--allow-write", "p"]);
    assert_eq!(tree(&skill), before);
    if has("namespaces") {
        assert_eq!(reply.text(), "");
        // The folder that is kept in place is no boundary for a rename or a link.
        assert_eq!(
            run(
                &skill,
                "ln a/file linked && echo done",
                &["--allow-write", "p"]
            )
            .text(),
            "done\n"
        );
        return;
    }
    let error = reply.fails("ISOLATION_UNAVAILABLE", &skill.text_path("p/.env"));
    assert_holds(&error["suggestion"], &["only the folders inside"]);
    let flags = error["details"]["flags"].as_array().unwrap().iter();
    let flags: Vec<_> = flags
        .flat_map(|flag| flag.as_str().unwrap().split(' '))
        .collect();
    let reply = run(
        &skill,
        "cat .env",
        &[&["--allow-write", "p"], &flags[..]].concat(),
    );
    assert_eq!(reply.text(), ".env\n");
}

#[test]
fn a_folder_that_an_earlier_call_closed_shows_no_key() {
    needs!("namespaces");
    let skill = project(&["a/.env"], "");
    run(&skill, "chmod 100 a", &["--allow-write", "p"]).payload();
    host(&skill.path("p"), "chmod 100 a");
    let reply = run(&skill, "chmod 700 a; cat a/.env", &["--allow-write", "p"]);
    host(&skill.path("p"), "chmod 700 a");
    assert_eq!(reply.text(), "");
}

#[test]
fn a_protected_file_that_the_host_replaces_during_a_call_is_reported() {
    needs!("namespaces");
    let skill = project(&[".env"], "");
    set(
        &skill,
        ": >began; for n in $(seq 800); do test -e replaced && break; sleep 0.01; done",
        "",
    );
    let call = skill.exec_command(&["--allow-write", "p"]).spawn().unwrap();
    eventually(|| skill.path("p/began").exists());
    host(&skill.path("p"), ": >new; mv new .env; : >replaced");
    let reply = Reply::from(call.wait_with_output().unwrap());
    assert_holds(&reply.json["warnings"], &[".env", "replaced from outside"]);
}

#[test]
#[ignore = "needs bubblewrap"]
fn a_second_mount_of_the_state_folder_is_hidden_too() {
    needs!("namespaces");
    let skill = project(&["other/file", "state/.keep"], "");
    skill.write("home/token", "private\n");
    let [home, top] = ["home", "p"].map(|path| skill.text_path(path));
    let script = format!("cat {top}/state/token {top}/other/file");
    let output = |command: &[&str]| {
        let mut bwrap = std::process::Command::new("bwrap");
        bwrap.args([
            "--dev-bind",
            "/",
            "/",
            "--bind",
            &home,
            &format!("{top}/state"),
        ]);
        let output = bwrap
            .args(command)
            .args(["sh", "-c", &script])
            .env("SANDBOX_HOME", &home)
            .output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    };
    assert_eq!(output(&[]), "private\nother/file\n");
    assert_eq!(
        output(&[crate::support::BINARY, "run", "--allow-read", &top, "--"]),
        "other/file\n"
    );
}

#[test]
fn a_warm_sandbox_follows_what_comes_and_goes_in_a_grant() {
    needs!("namespaces_or_landlock");
    let skill = project(&["a"], "");
    let top = skill.text_path("p");
    skill.offer(
        "cat",
        &format!("cd {top}; cat .env a b 2>/dev/null; true"),
        &format!("needs.read = ['{top}']\noutput.format = 'text'"),
    );
    let server = skill.serve(&["skills", "--no-auth", "--allow-read", "p"]);
    let read = || server.call("cat", json!({}), &[]).json["payload"]["text"].clone();
    assert_eq!([read(), read()], ["a\n", "a\n"]);
    for change in [
        "echo key >.env",
        "rm .env; echo key >.env",
        "echo key >new; mv new .env",
    ] {
        host(&skill.path("p"), change);
        assert_eq!([read(), read()], ["a\n", "a\n"], "{change}");
    }
    skill.write("p/b", "b\n");
    assert_eq!(read(), "a\nb\n");
}

#[test]
fn no_grant_shows_another_calls_scratch_space() {
    needs!("landlock");
    let mut skill = Fixture::sh("echo private >$HOME/file; sleep 20", "").lacking("namespaces");
    skill.write("tmp/ours", "private\n");
    symlink("ours", skill.path("tmp/link")).unwrap();
    host(&skill.path(""), "chmod a+rwx . tmp");
    skill.env.insert("TMPDIR", skill.text_path("tmp"));
    let mut other = skill.exec_command(&[]).spawn().unwrap();
    eventually(|| host(&skill.path("tmp"), "grep -rl private . || true").contains("/file"));

    let tmp = skill.text_path("tmp");
    let script = format!("grep -rl private {tmp} 2>/dev/null; true");
    let found = skill.says(
        &["run", "--allow-read", "tmp", "--", "sh", "-c", &script],
        0,
    );
    let refusal = skill.says(&["run", "--allow-write", "tmp", "--", "true"], 125);
    other.kill().and_then(|()| other.wait()).unwrap();
    assert_eq!(found, format!("{tmp}/ours\n"));
    assert_holds(refusal, &["other calls' scratch space"]);
}
