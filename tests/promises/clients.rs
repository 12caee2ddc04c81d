//! `sandbox client` and `sandbox secret`.

use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{PermissionsExt, symlink};

use nix::sys::termios::{LocalFlags, tcgetattr};
use serde_json::{Value, json};

use crate::support::{Fixture, assert_holds, feed};

const CONFIG: &str = "home/config.toml";
const ADD: [&str; 4] = ["client", "add", "crm", "https://crm.example.com/v1"];
const BEARER: [&str; 2] = ["--header", "Authorization: Bearer {{CRM_KEY}}"];

/// Returns the exit code, and all that was printed.
fn set_secret(fixture: &Fixture, value: &[u8]) -> (i32, String) {
    let output = feed(&mut fixture.sandbox(&["secret", "set", "CRM_KEY"]), value);
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), said)
}

fn stored_secret(fixture: &Fixture) -> Option<String> {
    fs::read_to_string(fixture.path("home/secrets/CRM_KEY")).ok()
}

fn mode(fixture: &Fixture, path: &str) -> u32 {
    let metadata = fs::metadata(fixture.path(path)).unwrap();
    metadata.permissions().mode() & 0o777
}

#[test]
fn a_stored_secret_is_private_and_comes_before_the_variable() {
    let mut skill = Fixture::sh("echo ${#CRM_KEY}", "needs.secrets = ['CRM_KEY']");
    skill.env.insert("CRM_KEY", "1234567".into());
    let length = || skill.exec(&["--allow-secret", "CRM_KEY"]).payload().clone();
    assert_eq!(length(), 7);
    assert_eq!(set_secret(&skill, b"\xef\xbb\xbfs3cret-key\r\n").0, 0);
    assert_eq!(length(), 10);
    assert_eq!(mode(&skill, "home/secrets"), 0o700);
    assert_eq!(mode(&skill, "home/secrets/CRM_KEY"), 0o600);
    assert_eq!(skill.says(&["secret", "list"], 0), "CRM_KEY\n");

    let read = |folder: &str| {
        let folder = skill.text_path(folder);
        let file = format!("{folder}/CRM_KEY");
        let mut run = skill.sandbox(&["run", "--allow-read", &folder, "--", "cat", &file]);
        run.output().unwrap().stdout
    };
    skill.write("elsewhere/CRM_KEY", "s3cret-key");
    assert_eq!(read("elsewhere"), b"s3cret-key");
    assert_eq!(read("home/secrets"), b"");

    let said = skill.says(&["secret", "remove", "crm_key"], 2);
    assert_holds(said, &["did you mean \"CRM_KEY\""]);
    skill.says(&["secret", "remove", "CRM_KEY"], 0);
    assert_eq!(length(), 7);
}

#[test]
fn a_bad_secret_is_refused_unquoted_and_the_old_value_stays() {
    let home = Fixture::empty();
    set_secret(&home, b"old");
    for words in [
        &["CRM_KEY", "s3cret"][..],
        &["CRM_KEY", "--s3cret"],
        &["CRM_KEY=s3cret"],
    ] {
        let said = home.says(&[&["secret", "set"], words].concat(), 2);
        assert!(
            said.contains("cannot be an argument") && !said.contains("s3cret"),
            "{said}"
        );
    }
    home.says(&["secret", "set", "../config.toml"], 2);
    let long = vec![b'a'; 1 << 20];
    for (value, cause) in [
        (&b"\n"[..], "empty"),
        (b"a\0", "NUL"),
        (b"\xff", "UTF-8"),
        (&long, "64 KiB"),
    ] {
        let (code, said) = set_secret(&home, value);
        assert!(code == 2 && said.contains(cause), "{said}");
    }
    assert_eq!(stored_secret(&home).unwrap(), "old");

    home.write(CONFIG, "secrets.CRM_KEY.env = 'OTHER'");
    assert_holds(set_secret(&home, b"new").1, &["not used until"]);
}

#[test]
fn the_prompt_for_a_secret_has_no_echo_and_gives_the_terminal_back() {
    let long = "a".repeat(5000) + "\n";
    for (typed, stored) in [
        ("s3cret\n", Some("s3cret")),
        ("s3c\x03", None),
        (&long, None),
    ] {
        let home = Fixture::empty();
        let terminal = nix::pty::openpty(None, None).unwrap();
        let echoes = || {
            let flags = tcgetattr(&terminal.slave).unwrap().local_flags;
            flags.contains(LocalFlags::ECHO)
        };
        assert!(echoes());
        let mut command = home.sandbox(&["secret", "set", "CRM_KEY"]);
        let mut child = command
            .stdin(terminal.slave.try_clone().unwrap())
            .spawn()
            .unwrap();
        let mut stderr = BufReader::new(child.stderr.take().unwrap());
        stderr.read_line(&mut String::new()).unwrap();
        assert!(!echoes());
        let mut keyboard = File::from(terminal.master.try_clone().unwrap());
        keyboard.write_all(typed.as_bytes()).unwrap();
        assert_eq!(child.wait().unwrap().success(), stored.is_some());
        assert!(echoes());
        assert_eq!(stored_secret(&home).as_deref(), stored);
    }
}

#[test]
fn adding_and_removing_a_client_keeps_every_other_byte_the_mode_and_a_symlink() {
    let text = "# Mine\r\nsecrets.A.env = 'A'\r\nnode   = 'n' # this one\r\nsecrets.B.env = 'B'\r\n\r\n\
        [clients.db]\r\n\ttcp = 'db:5432'\r\n# The end\r\n";
    let marked = format!("\u{feff}{text}");
    let utf16 = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for before in [
        text.replace('\r', "").into_bytes(),
        marked.into_bytes(),
        utf16,
    ] {
        let home = Fixture::empty();
        let real = home.write("dotfiles/sandbox.toml", &before);
        fs::set_permissions(&real, Permissions::from_mode(0o640)).unwrap();
        fs::create_dir(home.path("home")).unwrap();
        symlink(&real, home.path(CONFIG)).unwrap();

        let add = [
            &ADD[..],
            &BEARER,
            &["--method", "get,post", "--path", "/me/*"],
        ]
        .concat();
        home.says(&add, 0);
        let after = fs::read(&real).unwrap();
        assert!(after.starts_with(&before));
        home.says(&add, 0);
        assert_eq!(fs::read(&real).unwrap(), after);
        assert_eq!(
            home.says(&["client", "list", "--json"], 0)
                .parse::<Value>()
                .unwrap(),
            json!([
                {"name": "crm", "url": ADD[3], "secrets": ["CRM_KEY"], "methods": ["GET", "POST"], "paths": ["/me/*"]},
                {"name": "db", "url": "tcp://db:5432", "secrets": []},
            ])
        );

        home.says(&["client", "remove", "crm"], 0);
        assert_eq!(fs::read(&real).unwrap(), before);
        assert!(home.path(CONFIG).is_symlink());
        assert_eq!(mode(&home, CONFIG), 0o640);
    }
}

#[test]
fn a_client_that_is_not_valid_changes_nothing_and_no_credential_is_printed() {
    let home = Fixture::empty();
    let before = "[clients.a-b]\nurl = 'http://a'\nheaders.Authorization = 'Bearer s3cret'\n";
    home.write(CONFIG, before);
    assert!(!home.says(&["client", "list"], 0).contains("s3cret"));
    for (words, cause) in [
        (&["a-b", "http://b"][..], "sandbox client remove a-b"),
        (&["a_b", "http://b"], "the same variable"),
        (&["c", "crm.example.com"], "not a url"),
        (&["c", "http://me:s3cret@b"], "cannot hold a password"),
        (&["c", "http://b?key=s3cret"], "has a query"),
        (
            &["c", "http://b", "--header", "Bearer s3cret"],
            "NAME:VALUE",
        ),
        (
            &["c", "http://b", "--header", "A: s3cret\nB: 1"],
            "on one line",
        ),
        (&["c", "http://b", "--header", "A: ${s3cret}"], "{{NAME}}"),
        (&["c", "http://b", "-H", "A: 1", "-H", "a: 2"], "twice"),
        (&["c", "http://b", "--method", "GET POST"], "not a method"),
        (&["c", "http://b", "--path", "me"], "begins with /"),
        (&["c", "tcp://b:1", "--path", "/me"], "no other key"),
    ] {
        let said = home.says(&[&ADD[..2], words].concat(), 2);
        assert!(said.contains(cause) && !said.contains("s3cret"), "{said}");
        assert_eq!(fs::read_to_string(home.path(CONFIG)).unwrap(), before);
    }
    let said = home.says(
        &[&ADD[..], &["-H", "Authorization: Bearer s3cret"]].concat(),
        0,
    );
    assert!(
        said.contains("seems to hold a credential") && !said.contains("s3cret"),
        "{said}"
    );

    home.write(CONFIG, "node = 'n'\nnode 'm'\n");
    assert_holds(home.says(&ADD, 2), &["config.toml:2"]);
}

#[test]
fn clients_that_are_added_at_once_are_all_kept() {
    let home = Fixture::empty();
    let add = |number| {
        let mut command = home.sandbox(&["client", "add", &format!("c{number}"), "http://a"]);
        command.spawn().unwrap()
    };
    for mut child in Vec::from_iter((0..8).map(add)) {
        assert!(child.wait().unwrap().success());
    }
    assert_eq!(home.says(&["client", "list"], 0).lines().count(), 9);
    assert_eq!(mode(&home, CONFIG), 0o600);
}
