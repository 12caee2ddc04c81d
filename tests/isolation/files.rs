//! Which files a skill sees, and which it can change.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, symlink};
use std::os::unix::net::UnixListener;

use nix::libc;
use nix::sys::stat::Mode;

use crate::support::layers::root_cannot_idmap;
use crate::support::{Fixture, has, needs};

#[test]
fn host_files_are_out_of_sight_until_granted() {
    needs!("namespaces_or_landlock");
    let skill = Fixture::empty();
    let secret = skill.write("data/secret", "treasure");
    symlink(&secret, skill.path("skill/link")).unwrap();
    let script = format!(
        "for f in {secret} link ../data/secret /proc/1/root{secret}; do cat $f 2>/dev/null; echo; done"
    );
    assert_eq!(
        skill.lines(&script, &["--allow-read", "data"])[..2],
        ["treasure"; 2]
    );
    assert_eq!(skill.lines(&script, &[]), ["", "", "", ""]);
}

#[test]
fn nothing_of_the_host_can_be_changed_without_a_write_grant() {
    needs!("namespaces_or_landlock");
    let skill = Fixture::empty();
    let file = skill.write("data/file", "old");
    skill.write("skill/file", "old");
    let tries = r#"for try in "echo new >file" "chmod 600 file" "touch file" "mv file moved" "mkdir made"; do
        sh -c "$try" 2>/dev/null && echo "$try"; done; true"#;
    let in_data = format!("cd {}; {tries}", skill.text_path("data"));
    assert_eq!(skill.lines(tries, &[]), [""; 0]);
    assert_eq!(skill.lines(&in_data, &["--allow-read", "data"]), [""; 0]);
    assert_eq!(fs::read_to_string(&file).unwrap(), "old");

    assert_eq!(skill.lines(&in_data, &["--allow-write", "data"]).len(), 5);
    let moved = skill.path("data/moved");
    assert_eq!(fs::read_to_string(&moved).unwrap(), "new\n");
    let operator = nix::unistd::geteuid().as_raw();
    let owner = if has("root") && (!has("namespaces") || root_cannot_idmap()) {
        65534
    } else {
        operator
    };
    assert_eq!(skill.path("data/made").metadata().unwrap().uid(), owner);
}

#[test]
fn system_folders_are_mounted_read_only() {
    needs!("namespaces");
    let writable = Fixture::empty().lines(
        "grep -v ' ro,' /proc/self/mounts | cut -d' ' -f2 | sort",
        &[],
    );
    assert_eq!(writable, ["/", "/dev/pts"]);
}

#[test]
fn a_write_grant_inside_a_read_grant_opens_only_itself() {
    needs!("namespaces_or_landlock");
    let skill = Fixture::empty();
    skill.write("data/out/old", "");
    let script = format!(
        "cd {}; touch out/new; touch new 2>/dev/null; ls . out",
        skill.text_path("data")
    );
    let listed = skill.lines(
        &script,
        &["--allow-read", "data", "--allow-write", "data/out"],
    );
    assert_eq!(listed, [".:", "out", "", "out:", "new", "old"]);
}

#[test]
fn a_grant_works_under_the_name_it_was_given() {
    let skill = Fixture::empty();
    skill.write("data/file", "found");
    symlink("data", skill.path("alias")).unwrap();
    let script = format!("cat {}/file", skill.text_path("alias"));
    assert_eq!(skill.lines(&script, &["--allow-read", "alias"]), ["found"]);
}

#[test]
fn a_socket_file_in_a_granted_folder_cannot_be_reached() {
    let skill = Fixture::empty();
    skill.write("data/file", "");
    let _listener = UnixListener::bind(skill.path("data/socket")).unwrap();
    let connect = format!("connect {}", skill.text_path("data/socket"));
    skill.set_probe(&connect, "");
    assert_eq!(skill.outside(&connect)["errno"], 0);
    for grant in ["--allow-read", "--allow-write"] {
        let errno = skill.exec(&[grant, "data"]).errno();
        assert!([libc::EACCES, libc::EPERM].contains(&errno), "{errno}");
    }
}

#[test]
fn a_fifo_in_a_read_grant_cannot_be_written() {
    needs!("namespaces_or_landlock");
    let skill = Fixture::empty();
    skill.write("data/file", "");
    let fifo = skill.text_path("data/fifo");
    nix::unistd::mkfifo(fifo.as_str(), Mode::S_IRWXU).unwrap();
    let _reader = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(&fifo)
        .unwrap();
    skill.set_probe(
        &format!(
            "call {} {} {fifo} {}",
            libc::SYS_openat,
            libc::AT_FDCWD,
            libc::O_WRONLY
        ),
        "",
    );
    assert_eq!(skill.exec(&["--allow-write", "data"]).errno(), 0);
    let reply = skill.exec(&["--allow-read", "data"]);
    let has_landlock = reply.json["isolation"]["layers"]
        .as_array()
        .unwrap()
        .contains(&"landlock".into());
    assert_eq!(reply.errno(), if has_landlock { libc::EACCES } else { 0 });
}

#[test]
fn no_set_uid_file_can_be_made() {
    let skill = Fixture::empty();
    let file = skill.write("data/file", "");
    let script =
        format!("chmod 4700 {file} 2>/dev/null; chmod 2710 {file} 2>/dev/null; chmod u+x {file}");
    fs::set_permissions(&file, Permissions::from_mode(0o600)).unwrap();
    skill.lines(&script, &["--allow-write", "data"]);
    assert_eq!(fs::metadata(&file).unwrap().mode() & 0o7777, 0o700);
}

#[test]
fn a_folder_keeps_its_set_gid_bit() {
    let skill = Fixture::empty();
    let data = skill.write("data/file", "").replace("/file", "");
    let script =
        format!("cd {data}; mkdir a; chmod 2775 a && chmod g-w a && cp -a a b && stat -c %a a b");
    assert_eq!(
        skill.lines(&script, &["--allow-write", "data"]),
        ["2755"; 2]
    );
}

#[test]
fn no_grant_shows_the_state_folder() {
    needs!("namespaces_or_landlock");
    let skill = Fixture::empty();
    let all = skill.text_path("");
    let home = skill.text_path("deep/er/home");
    skill.write("deep/er/home/config.toml", "# secret");
    let script = format!(
        "cd {all}; mv deep/er deep/other; mv deep other; touch {home}/new; echo $(cat {home}/config.toml) $(ls deep)"
    );
    for grant in ["--allow-read", "--allow-write"] {
        let mut run = skill.sandbox(&["run", grant, &all, "--", "sh", "-c", &script]);
        assert_eq!(
            run.env("SANDBOX_HOME", &home).output().unwrap().stdout,
            b"er\n"
        );
    }
    assert_eq!(fs::read_dir(&home).unwrap().count(), 1);

    skill.write("home/config.toml", "");
    skill.set(&["true"], "");
    skill
        .exec(&["--allow-read", "home"])
        .fails("INVALID_CONFIG", "the sandbox's own folder");
    skill
        .exec(&["--allow-read", "home/config.toml"])
        .fails("INVALID_CONFIG", "the sandbox's own folder");
}

#[test]
fn a_state_folder_inside_the_skills_own_is_hidden_too() {
    needs!("namespaces_or_landlock");
    let skill = Fixture::sh("echo \\\"$(head -c 6 state/state.db)\\\"", "");
    let output = skill
        .exec_command(&[])
        .env("SANDBOX_HOME", skill.path("skill/state"))
        .output();
    assert_eq!(crate::support::Reply::from(output.unwrap()).payload(), "");
    assert!(skill.path("skill/state/state.db").exists());
}

#[test]
fn a_folder_that_only_its_owner_can_enter_still_runs() {
    let skill = Fixture::command(&["sh", "main.sh"], "");
    let script = skill.write("skill/main.sh", "echo 7");
    fs::set_permissions(script, Permissions::from_mode(0o600)).unwrap();
    for folder in ["skill", ""] {
        fs::set_permissions(skill.path(folder), Permissions::from_mode(0o700)).unwrap();
    }
    assert_eq!(skill.exec(&[]).payload(), 7);
}

#[test]
fn scratch_space_starts_empty_and_behaves_like_a_disk() {
    let (tmp, shm) = if has("namespaces") {
        ("/tmp", "/dev/shm")
    } else {
        ("$TMPDIR", "$TMPDIR")
    };
    let script = &format!(
        r#"find "$HOME" "$TMPDIR" {tmp} {shm} "$SKILL_OUT" -mindepth 1
        mkdir -p {tmp}/a/b && echo 'echo ran' >{tmp}/a/b/f && chmod +x {tmp}/a/b/f && inode=$(stat -c %i {tmp}/a/b/f) &&
        mv {tmp}/a "$HOME" && ln "$HOME/a/b/f" {shm}/f && mv {shm}/f "$SKILL_OUT" &&
        test "$inode" = "$(stat -c %i "$SKILL_OUT/f")" && "$SKILL_OUT/f""#
    );
    let skill = Fixture::empty();
    assert_eq!(skill.lines(script, &[]), ["ran"]);
    assert_eq!(skill.lines(script, &[]), ["ran"]);
}
