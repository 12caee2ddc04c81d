//! Files into a call.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use serde_json::{Value, json};

use crate::support::{Fixture, assert_holds, has, host, needs, without_call_folder};

const TAKES_FILES: &str =
    "input.files = ['f']\noutput.format = 'text'\nexit_codes.other = 'FAILED'";

/// A skill whose script gets the path of each file, and in `$0` that of `/in`.
fn reader(script: &str) -> Fixture {
    Fixture::manifest(&format!(
        "command = ['sh', '-c', {}, '/in', {{ each = 'f' }}]\n{TAKES_FILES}",
        json!(script)
    ))
}

#[test]
fn files_and_folders_in_json_appear_under_in() {
    let skill = reader(r#"echo "$@"; cat; cat $0/a.txt $0/d/e/b; $0/d/run; ls $0/d/empty"#);
    let inner = json!([
        {"name": "e", "files": [{"name": "b", "base64": "Ym\nluCg"}]},
        {"name": "run", "text": "#!/bin/sh\necho ran", "executable": true},
        {"name": "empty", "files": []},
    ]);
    let reply = skill.call(
        json!({"f": [{"name": "a.txt", "text": "é\r\n"}, {"name": "d", "files": inner}]}),
        &[],
    );
    assert_eq!(
        without_call_folder(reply.text()),
        "/in/a.txt /in/d\n{\"f\":[\"/in/a.txt\",\"/in/d\"]}\né\r\nbin\nran\n"
    );
}

#[test]
fn a_host_file_is_shown_alone_and_without_a_copy() {
    needs!("namespaces_or_landlock");
    let skill = reader(
        r#"stat -Lc %i "$1"; head -c 5 "$1"; ls $0; cat $0/../data/other "$(dirname "$(realpath "$1")")/other" || :"#,
    );
    // Larger than all of its scratch space.
    let file = skill.write("data/a b.txt", "x".repeat(2 << 20));
    fs::set_permissions(&file, fs::Permissions::from_mode(0o600)).unwrap();
    skill.write("data/other", "secret");
    let reply = skill.exec(&["--file", "f=data/a b.txt", "--disk", "1MiB"]);
    assert_eq!(
        reply.text(),
        format!("{}\nxxxxxa b.txt\n", fs::metadata(file).unwrap().ino())
    );
}

#[test]
fn a_program_can_change_its_inputs_and_the_hosts_files_stay() {
    let skill = reader(
        "set -e; cd $0; stat -c '%a %Y' a; for f in a d/b inline d/e/c; do
            mkdir $f.lock; echo more >>$f; sed -i s/old/new/ $f; gzip $f; zcat $f.gz
        done; rm -r d",
    );
    let files = ["a", "d/b", "d/e/c"].map(|name| skill.write(name, "old "));
    fs::set_permissions(&files[0], fs::Permissions::from_mode(0o744)).unwrap();
    let modified = fs::metadata(&files[0]).unwrap().mtime();
    let reply = skill.call(
        json!({"f": {"name": "inline", "text": "old "}}),
        &["--file", "f=a", "--file", "f=d"],
    );
    assert_eq!(
        reply.text(),
        format!("744 {modified}\n{}", "new more\n".repeat(4))
    );
    for file in files {
        assert_eq!(fs::read_to_string(file).unwrap(), "old ");
    }
    assert_eq!(fs::read_dir(skill.path("d")).unwrap().count(), 2);
}

#[test]
fn input_files_that_are_too_large_to_copy_cannot_be_changed() {
    needs!("namespaces_or_landlock");
    let skill = reader(
        "cd $0 || exit; for f in a d/b d/new $HOME/control; do (echo x >>$f) && basename $f; done
        chmod 777 a d/b; ln -L a hard && echo x >>hard; (echo x 1<>d/fifo) && echo fifo
        touch a.lock && echo lock; rm -rf a d/b; :",
    );
    let content = "x".repeat(2 << 20);
    let files = [skill.write("a", &content), skill.write("d/b", &content)];
    host(&skill.path(""), "mkfifo -m 666 d/fifo");
    let reply = skill.exec(&["--file", "f=a", "--disk", "1MiB"]);
    assert_eq!(reply.text(), "control\nlock\n");
    let reply = skill.exec(&["--file", "f=a", "--file", "f=d", "--disk", "1MiB"]);
    // Only Landlock guards a FIFO in a read-only mount.
    let written = match has("landlock") {
        true => "control\n",
        false => "control\nfifo\n",
    };
    assert_eq!(reply.text().replace("lock\n", ""), written);
    for file in files {
        assert_eq!(fs::metadata(&file).unwrap().mode() & 0o111, 0);
        assert!(fs::read_to_string(file).unwrap() == content);
    }
}

#[test]
fn only_what_a_program_adds_to_its_inputs_counts_against_disk() {
    for (kilobytes, is_within) in [(300, true), (600, false)] {
        let skill = reader(&format!(
            "head -c {kilobytes}k /dev/zero | tee -a $1 >$TMPDIR/other"
        ));
        skill.write("a", "x".repeat(900 << 10));
        let reply = skill.exec(&["--file", "f=a", "--disk", "1MiB"]);
        if is_within {
            assert_eq!(reply.text(), "");
        } else {
            assert_eq!(reply.code(), "DISK_LIMIT");
        }
    }
}

#[test]
fn only_a_database_brings_its_side_files_along() {
    needs!("namespaces_or_landlock");
    let skill = reader("ls $0");
    let call = || skill.exec(&["--file", "f=a"]);
    skill.write("a", "SQLite format 3\0");
    skill.write("a-wal", "one");
    skill.write("a-other", "secret");
    symlink("a-other", skill.path("a-journal")).unwrap();
    let first = call();
    assert_eq!(first.text(), "a\na-wal\n");
    skill.write("a-wal", "two");
    assert_ne!(call().json["input_hash"], first.json["input_hash"]);
    let both = skill.exec(&["--file", "f=a", "--file", "f=a-wal"]);
    assert_eq!(both.text(), "a\na-wal\n");
    skill
        .exec(&["--file", "f=a", "--deny", "a-wal"])
        .fails("INVALID_INPUT", "denied or hidden");
    skill.write("d/a", "SQLite format 3\0");
    skill.write("d/a-wal", "one");
    skill
        .exec(&["--file", "f=d", "--deny", "d/a-wal"])
        .fails("INVALID_INPUT", "denied or hidden");
    skill.write("a", "any other kind of file");
    assert_eq!(call().text(), "a\n");
}

#[test]
fn a_file_that_grows_beside_one_with_a_longer_name_is_copied() {
    let skill = reader("ls $0");
    let log = skill.write("app.log", "x".repeat(30 << 20));
    skill.write("app.log-1", "");
    let mut log = fs::File::options().append(true).open(log).unwrap();
    std::thread::scope(|scope| {
        // An emulated processor can take more than the default timeout to hash the log.
        let flags = ["--file=f=app.log", "--file=f=app.log-1", "--timeout=60s"];
        let skill = &skill;
        let call = scope.spawn(move || skill.exec(&flags));
        while !call.is_finished() {
            log.write_all(b"x").unwrap();
        }
        assert_eq!(call.join().unwrap().text(), "app.log\napp.log-1\n");
    });
}

#[test]
fn an_input_folder_has_the_modes_links_and_fifos_of_its_original() {
    let list = "find . -printf '%p %y %m %n\n' | grep -v ' d ' | sort; stat -c %a . sub";
    let skill = reader(&format!("cd $1; {list}"));
    skill.write("d/sub/a", "a");
    let changes = [
        "chmod 444 sub/a; chmod 1775 sub; chmod 555 .",
        "ln sub/a sub/b",
        "rm sub/b; mkfifo sub/b",
    ];
    for change in changes {
        let original = host(&skill.path("d"), &format!("{change}; {list}"));
        assert_eq!(
            skill.exec(&["--file", "f=d"]).text().trim(),
            original.trim()
        );
    }
    host(&skill.path("d"), "chmod 755 .");
}

#[test]
fn a_host_folder_leads_to_nothing_else() {
    needs!("namespaces_or_landlock");
    let skill = reader("cat $1/link $1/plain $1/home/state.db; :");
    let secret = skill.write("secret", "secret");
    skill.write("d/plain", "plain");
    symlink(secret, skill.path("d/link")).unwrap();
    assert_eq!(skill.exec(&["--file", "f=d"]).text(), "plain");

    assert!(skill.path("home/state.db").exists());
    assert_eq!(skill.exec(&["--file", "f=."]).text(), "");
    skill
        .exec(&["--file", "f=home/state.db"])
        .fails("INVALID_INPUT", "the sandbox's own folder");
}

#[test]
fn a_callers_json_cannot_name_a_host_path() {
    let skill = reader(r#"cat "$@""#);
    let secret = skill.write("secret", "secret");
    assert_eq!(
        skill.exec(&["--file", &format!("f={secret}")]).text(),
        "secret"
    );
    let named = |name: &str| json!({"name": name, "text": ""});
    let cases = [
        (json!(secret), "only --file takes a path"),
        (
            json!({"name": "a", "path": secret}),
            "only --file takes a path",
        ),
        (json!({"name": "a"}), "only --file takes a path"),
        (named(&secret), "not one path component"),
        (named("../a"), "not one path component"),
        (
            json!({"name": "d", "files": [named("..")]}),
            "not one path component",
        ),
    ];
    for (file, words) in cases {
        skill
            .call(json!({"f": file}), &[])
            .fails("INVALID_INPUT", words);
    }
}

#[test]
fn a_manifests_default_cannot_name_a_host_path() {
    let skill = Fixture::empty();
    let default = format!(
        "input.schema.properties.f.default = {:?}",
        skill.write("secret", "secret")
    );
    skill.set(&["cat", "{{f}}"], &format!("{TAKES_FILES}\n{default}"));
    skill
        .exec(&[])
        .fails("INVALID_INPUT", "only --file takes a path");
}

#[test]
fn a_mistake_with_files_is_named() {
    let skill = reader("true");
    let named = |name: String| json!({"name": name, "text": ""});
    skill.write("a", "");
    let cases: [(Value, &[&str], _); 7] = [
        (json!({}), &["--file", "g=a"], "\"g\" is not a file field"),
        (json!({}), &["--file", "f=none"], "none: No such file"),
        (
            json!({}),
            &["--file", "f=/dev/null"],
            "neither a file nor a folder",
        ),
        (
            json!({"f": named("a".into())}),
            &["--file", "f=a"],
            "two files in one folder have the name \"a\"",
        ),
        (
            json!({"f": {"name": "a", "base64": "*"}}),
            &[],
            "base64 is not valid",
        ),
        (
            json!({"f": {"name": "a", "base64": "", "text": ""}}),
            &[],
            "a file is",
        ),
        (
            json!({"f": Value::from_iter((0..1001).map(|n| named(n.to_string())))}),
            &[],
            "more than 1000 files",
        ),
    ];
    for (input, flags, words) in cases {
        skill.call(input, flags).fails("INVALID_INPUT", words);
    }
    assert_holds(
        skill.says(&["exec", "./skill", "--file", "a"], 2),
        &["name the input's field"],
    );
}

#[test]
fn a_schema_may_require_a_file_in_any_usual_form() {
    let forms = [
        "{}",
        "{ type = 'string' }",
        "{ type = 'array', items.type = 'object' }",
        "{ type = 'object', required = ['name', 'text'] }",
    ];
    for form in forms {
        let skill = Fixture::command(
            &["cat", "{{f}}"],
            &format!("{TAKES_FILES}\ninput.schema = {{ required = ['f'], properties.f = {form} }}"),
        );
        skill.write("a", "host");
        assert_eq!(skill.exec(&["--file", "f=a"]).text(), "host", "{form}");
        assert_eq!(
            skill
                .call(json!({"f": {"name": "a", "text": "inline"}}), &[])
                .text(),
            "inline",
            "{form}"
        );
        skill.exec(&[]).fails("INVALID_INPUT", "f: is required");
    }
}

#[test]
fn files_are_hashed_by_content_however_they_came() {
    let skill = reader("true");
    skill.write("a", "one");
    skill.write("d/e/b", "two");
    skill.write("d/e.txt", "");
    let from_host = || skill.exec(&["--file", "f=a", "--file", "f=d"]).json["input_hash"].clone();
    let inner = json!([{"name": "e.txt", "text": ""}, {"name": "e", "files": [{"name": "b", "text": "two"}]}]);
    let inline = skill.call(
        json!({"f": [{"name": "a", "base64": "b25l"}, {"name": "d", "files": inner}]}),
        &[],
    );
    assert_eq!(from_host(), inline.json["input_hash"]);
    skill.write("d/e/b", "2");
    assert_ne!(from_host(), inline.json["input_hash"]);
}

#[test]
fn the_timeout_covers_reading_a_host_file() {
    let skill = Fixture::sh("echo 1", "input.files = ['f']");
    let file = std::fs::File::create(skill.path("sparse")).unwrap();
    file.set_len(1 << 20).unwrap();
    skill.exec(&["--file", "f=sparse"]).payload();
    file.set_len(20 << 30).unwrap();
    let reply = skill.exec(&["--file", "f=sparse", "--timeout", "200ms"]);
    reply.fails("TIMEOUT", "the skill did not start");
}
