//! A failure names what the program was refused. Each flag that is suggested is then tried.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Stdio;

use nix::libc;
use serde_json::json;

use crate::support::server::Server;
use crate::support::{Fixture, assert_holds, has, host, needs};

/// Runs `command`, which must fail and name `flag`, and then succeed with that flag.
#[track_caller]
fn follow(place: &Fixture, flags: &[&str], command: &[&str], flag: &str) {
    let run = |more: &[&str]| {
        place
            .sandbox(&[&["run"], flags, more, &["--"], command].concat())
            .output()
            .unwrap()
    };
    let refused = run(&[]);
    assert!(!refused.status.success(), "{refused:?}");
    assert_holds(
        String::from_utf8_lossy(&refused.stderr),
        &[&format!("({flag})")],
    );
    let granted = run(&flag.splitn(2, ' ').collect::<Vec<_>>());
    assert!(granted.status.success(), "{granted:?}");
}

#[test]
fn a_file_outside_the_view_is_named_with_a_flag_that_works() {
    needs!("namespaces_or_landlock");
    let place = Fixture::empty();
    let file = place.write("data/a.txt", "");
    let elsewhere = place.write("elsewhere/b.txt", "");
    symlink("../elsewhere", place.path("data/link")).unwrap();
    let [data, through_link, new] =
        ["data", "data/link/b.txt", "data/new"].map(|path| place.text_path(path));

    follow(
        &place,
        &[],
        &["cat", &file],
        &format!("--allow-read {file}"),
    );
    follow(
        &place,
        &[],
        &["cat", "data/a.txt"],
        &format!("--allow-read {}", place.text_path("")),
    );
    follow(
        &place,
        &["--allow-read", "data"],
        &["cat", &through_link],
        &format!("--allow-read {elsewhere}"),
    );
    follow(
        &place,
        &["--allow-read", "data"],
        &["cp", &file, &new],
        &format!("--allow-write {data}"),
    );

    place.set(&["cat", &file], "output.format = 'text'");
    let reply = place.exec(&[]);
    let flag = format!("--allow-read {file}");
    assert_eq!(
        reply.json["denied"],
        json!([{"kind": "file", "name": file, "flag": flag}])
    );
    assert_holds(
        &reply.fails("EXECUTION_CRASHED", "")["suggestion"],
        &[&flag],
    );
}

#[test]
fn a_relative_path_asks_for_no_folder_above_those_that_it_names() {
    needs!("namespaces_or_landlock");
    let place = Fixture::empty();
    for file in ["work/project/.env", "work/shared/a.txt"] {
        place.write(file, "");
    }
    symlink("../shared", place.path("work/project/data")).unwrap();
    let cat = |path, granted: &[&str]| {
        let mut command = place.sandbox(&["run"]);
        for grant in granted {
            command.args(["--allow-read", &place.text_path(grant)]);
        }
        command.args(["--", "cat", path]);
        let output = command.current_dir(place.path("work/project")).output();
        output.unwrap()
    };
    let complaint = |path, granted| String::from_utf8(cat(path, granted).stderr).unwrap();
    for (path, hints) in [
        ("data/a.txt", &["work/project", "work/shared/a.txt"][..]),
        ("./../shared/a.txt", &["work"]),
    ] {
        for (followed, hint) in hints.iter().enumerate() {
            let flag = format!("(--allow-read {})", place.text_path(hint));
            assert_holds(complaint(path, &hints[..followed]), &[&flag]);
        }
        let granted = cat(path, hints);
        assert!(granted.status.success(), "{granted:?}");
    }
    let hidden = complaint(".env", &[]);
    assert!(
        hidden.contains(".env") && !hidden.contains("--allow-read"),
        "{hidden}"
    );
}

#[test]
fn what_could_hold_a_key_is_not_named_by_a_way_through_the_current_folder() {
    needs!("namespaces_or_landlock");
    let mut place = Fixture::empty();
    place.env.insert("HOME", place.text_path("user"));
    for file in ["user/project/src/a.txt", "user/.tool/token", "home/file"] {
        place.write(file, "");
    }
    symlink("../.tool", place.path("user/project/link")).unwrap();
    for (path, is_named) in [
        ("src/../src/a.txt", true),
        ("src/../../.tool/token", false),
        ("link/token", false),
        ("src/../../", false),
        ("src/../../../home/file", false),
    ] {
        let mut command = place.sandbox(&["run", "--", "cat", path]);
        let output = command.current_dir(place.path("user/project")).output();
        let said = String::from_utf8(output.unwrap().stderr).unwrap();
        assert_eq!(said.contains("Denied: file"), is_named, "{said}");
    }
}

#[test]
fn a_file_is_named_when_stderr_is_a_terminal_too() {
    needs!("namespaces_or_landlock");
    let place = Fixture::empty();
    let file = place.write("data/a.txt", "");
    let terminal = nix::pty::openpty(None, None).unwrap();
    let mut command = place.sandbox(&["run", "--", "sh", "-c", &format!("cat {file}")]);
    assert!(
        !command
            .stderr(Stdio::from(terminal.slave))
            .status()
            .unwrap()
            .success()
    );
    drop(command);
    let mut said = Vec::new();
    // Reading ends with an error once the terminal has closed.
    let _ = std::io::Read::read_to_end(&mut fs::File::from(terminal.master), &mut said);
    assert_holds(
        String::from_utf8_lossy(&said),
        &[&format!("(--allow-read {file})")],
    );
}

#[test]
fn no_flag_is_offered_for_what_is_missing_or_protected() {
    needs!("namespaces_or_landlock");
    let mut place = Fixture::empty();
    place.env.insert("HOME", place.text_path("user"));
    let ordinary = place.write("user/notes.txt", "");
    for file in [
        "data/.ssh/key",
        "data/.env",
        "user/.config/tool/token",
        "home/file",
    ] {
        place.write(file, "");
    }
    let key = place.write("data/id_ed25519", "");
    fs::set_permissions(key, fs::Permissions::from_mode(0o600)).unwrap();
    place.write("other/.config/tool/token", "");
    place.write("repository/.git/HEAD", "");
    let paths = [
        "/var/lib",
        "/home",
        "data/id_ed25519",
        "other/.config/tool/token",
        "repository/.git/HEAD",
        "data/none",
        "data/.ssh/key",
        "data/.env",
        "user/.config/tool/token",
        "user",
        "home/file",
        "user/notes.txt",
    ];
    let script = paths.map(|path| {
        format!(
            "echo '{}: No such file or directory' >&2;",
            place.text_path(path)
        )
    });
    place.set(&["sh", "-c", &(script.concat() + "exit 1")], "");
    let denied =
        json!([{"kind": "file", "name": ordinary, "flag": format!("--allow-read {ordinary}")}]);
    assert_eq!(place.exec(&[]).json["denied"], denied);
}

#[test]
fn a_path_with_a_long_way_to_it_is_not_looked_for() {
    needs!("namespaces_or_landlock");
    let place = Fixture::empty();
    place.write("data/a.txt", "");
    let head = place.write("main/.git/HEAD", "");
    let is_named = |path: &str| {
        let script = format!("echo '{path}: No such file or directory' >&2; exit 1");
        let said = place.says(
            &["run", "--allow-read", "tree", "--", "sh", "-c", &script],
            1,
        );
        said.contains("(--allow-read ")
    };
    for (detours, is_looked_for) in [(1, true), (64, false), (600, false)] {
        let top = place.text_path("") + &"/data/..".repeat(detours);
        place.write("tree/.git", format!("gitdir: {top}/main/.git"));
        assert_eq!(is_named(&format!("{top}/data/a.txt")), is_looked_for);
        assert_eq!(is_named(&head), is_looked_for);
    }
    for (detours, is_looked_for) in [(1, true), (64, false)] {
        let link = place.text_path(&format!("link-{detours}"));
        symlink("data/../".repeat(detours) + "data", &link).unwrap();
        assert_eq!(is_named(&format!("{link}/a.txt")), is_looked_for);
    }
}

#[test]
fn only_an_admin_learns_that_a_file_exists_on_the_host() {
    needs!("namespaces_or_landlock");
    let place = Fixture::empty();
    let file = place.write("data/a.txt", "");
    place.set(&["cat", "{{path}}"], "exit_codes.other = 'FAILED'");
    let token = place
        .sandbox(&["token", "create", "caller"])
        .output()
        .unwrap();
    let token = String::from_utf8(token.stdout).unwrap();
    let answer = |flags: &[&str]| {
        let reply = place.call(json!({"path": file}), flags);
        (
            reply.fails("FAILED", "a.txt")["suggestion"].clone(),
            reply.json["denied"].clone(),
        )
    };
    let callers = answer(&["--token", token.trim()]);
    assert_holds(answer(&[]).0, &["--allow-read"]);
    if has("namespaces") {
        fs::remove_file(&file).unwrap();
        assert_eq!(answer(&["--token", token.trim()]), callers);
    }
    assert!(
        !format!("{callers:?}").contains("--allow-read"),
        "{callers:?}"
    );
}

#[test]
#[ignore = "needs git"]
fn a_git_worktree_is_told_to_grant_its_repository() {
    needs!("namespaces_or_landlock");
    let place = Fixture::empty();
    host(
        &place.path(""),
        "git init -q main; cd main; git -c user.name=a -c user.email=a@b.invalid commit -qm a --allow-empty; git worktree add -q ../tree",
    );
    place.write(
        "other/.git",
        format!("gitdir: {}", place.text_path("main/.git/worktrees/tree")),
    );
    let said = place.says(
        &[
            "run",
            "--allow-write",
            "other",
            "--",
            "git",
            "-C",
            &place.text_path("other"),
            "status",
        ],
        128,
    );
    assert_holds(
        said,
        &[&format!("(--allow-read {})", place.text_path("main/.git"))],
    );
    let command = ["git", "-C", &place.text_path("tree"), "status"];
    follow(
        &place,
        &["--allow-write", "tree"],
        &command,
        &format!("--allow-write {}", place.text_path("main/.git")),
    );
}

#[test]
fn a_system_call_gets_a_flag_only_if_that_would_allow_it() {
    let place = Fixture::probe("echo", "");
    let probe = place.text_path("skill/probe");
    let failing = |words: String| format!("{probe} {words} | grep -q ': 0'");
    let personality = failing(format!("call {} 0xffffffff", libc::SYS_personality));
    follow(
        &place,
        &["--allow-read", "skill"],
        &["sh", "-c", &personality],
        "--allow-syscall personality",
    );

    let raw = failing(format!(
        "call {} {} {} 1",
        libc::SYS_socket,
        libc::AF_INET,
        libc::SOCK_RAW
    ));
    let mut cases = vec![
        (": >a; chmod 2755 a".to_owned(), "set-gid"),
        (raw, "socket"),
    ];
    if !has("namespaces") {
        cases.push((failing("loopback".into()), "cannot listen on a TCP port"));
        cases.push((
            failing(format!("call {} 1 0 0", libc::SYS_ioprio_set)),
            "without user namespaces",
        ));
    }
    for (script, cause) in cases {
        let said = place.says(
            &["run", "--allow-read", "skill", "--", "sh", "-c", &script],
            1,
        );
        assert!(said.contains(cause) && !said.contains("--allow-"), "{said}");
    }
}

#[test]
fn a_host_is_named_although_none_was_granted() {
    needs!("namespaces_or_landlock");
    let server = Server::hello();
    let place = Fixture::probe("echo", "");
    let script = format!(
        "{} connect {} | grep -q ': 0'",
        place.text_path("skill/probe"),
        server.port
    );
    let flag = format!("--allow-host {}", server.address());
    place.set(&["sh", "-c", &script], "");
    let reply = place.exec(&["--allow-read", "skill"]);
    assert_holds(
        &reply.fails("EXECUTION_CRASHED", "")["suggestion"],
        &[&flag],
    );
    follow(
        &place,
        &["--allow-read", "skill"],
        &["sh", "-c", &script],
        &flag,
    );
}

#[test]
fn without_namespaces_a_fixed_path_to_a_private_folder_is_explained() {
    needs!("landlock");
    let place = Fixture::empty().lacking("namespaces");
    let name = uuid::Uuid::new_v4();
    for (folder, variable) in [("/out", "$SKILL_OUT"), ("/tmp", "$TMPDIR")] {
        // It does not say what it could not write.
        let script = format!("exec 2>/dev/null; echo >{folder}/{name}");
        assert_holds(
            place.says(
                &["run", "--", "sh", "-c", &format!("({script}) || exit 1")],
                1,
            ),
            &[variable, "namespaces"],
        );
    }
}

#[test]
fn a_program_with_a_sandbox_of_its_own_is_told_to_turn_that_off() {
    needs!("namespaces");
    // CLONE_FS makes a new user namespace invalid.
    let words = format!(
        "call {} {}",
        libc::SYS_clone,
        libc::CLONE_NEWUSER | libc::CLONE_FS
    );
    let reply = Fixture::probe(&words, "").exec(&[]);
    assert_holds(
        reply.fails("SYSCALL_DENIED", "clone"),
        &["own sandbox", "--no-sandbox"],
    );
}

#[test]
#[ignore = "needs gcc's address sanitizer"]
fn a_sanitizer_runs_with_the_slack_that_its_failure_names() {
    let place = Fixture::empty();
    place.write(
        "a.c",
        "int main(void) { return 0; }\nint __lsan_is_turned_off(void) { return 1; }",
    );
    host(
        &place.path(""),
        "gcc -fsanitize=address a.c -o a; chmod a+rx .",
    );
    let refused = place.sandbox(&["run", "--", "./a"]).output().unwrap();
    let said = String::from_utf8(refused.stderr).unwrap();
    let setting = said
        .find("memory.slack")
        .unwrap_or_else(|| panic!("{said}"));
    place.write(
        "p.toml",
        format!(
            "extends = 'default'\n{}",
            said[setting..].trim_end_matches(['.', '\n'])
        ),
    );
    place.says(&["run", "--policy", "p.toml", "--", "./a"], 0);
}
