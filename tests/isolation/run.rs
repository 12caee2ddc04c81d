//! `sandbox run`.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;

use crate::support::{Fixture, feed, needs};

fn exit_code(args: &[&str]) -> i32 {
    Fixture::empty()
        .sandbox(&[&["run"], args].concat())
        .output()
        .unwrap()
        .status
        .code()
        .unwrap()
}

#[test]
fn stdio_and_the_exit_code_pass_through_and_no_state_is_kept() {
    let place = Fixture::empty();
    let bytes = (0..=255).cycle().take(20 << 20).collect::<Vec<u8>>();
    let output = feed(
        &mut place.sandbox(&["run", "--", "sh", "-c", "cat; echo log >&2; exit 7"]),
        &bytes,
    );
    assert!(output.stdout == bytes);
    assert_eq!(
        (output.status.code(), &output.stderr[..]),
        (Some(7), &b"log\n"[..])
    );
    assert!(!place.path("home").exists());
}

#[test]
fn what_the_program_does_not_read_stays_in_stdin() {
    let place = Fixture::empty();
    let text = String::from_iter((0..3000).map(|number| format!("line {number}\n")));
    let path = place.write("list", &text);
    for count in [0, 7, 5000] {
        let (pipe, mut writer) = std::io::pipe().unwrap();
        writer.write_all(text.as_bytes()).unwrap();
        drop(writer);
        for mut stdin in [File::open(&path).unwrap(), OwnedFd::from(pipe).into()] {
            let count_flag = format!("count={count}");
            let mut run = place.sandbox(&["run", "--", "dd", "bs=1", &count_flag]);
            let output = run.stdin(stdin.try_clone().unwrap()).output().unwrap();
            assert_eq!(output.stdout, text.as_bytes()[..count]);
            let mut rest = String::new();
            stdin.read_to_string(&mut rest).unwrap();
            assert!(rest == text[count..], "{} bytes are left", rest.len());
        }
    }

    let large = text.repeat(50);
    let mut run = place.sandbox(&["run", "--", "cat"]);
    run.stdin(File::open(place.write("list", &large)).unwrap());
    assert!(run.output().unwrap().stdout == large.as_bytes());
}

#[test]
fn exit_codes_tell_our_endings_apart() {
    assert_eq!(exit_code(&["--timeout", "50ms", "--", "sleep", "20"]), 124);
    assert_eq!(exit_code(&["--", "no-such-program"]), 125);
    assert_eq!(exit_code(&["--memory", "5", "--", "true"]), 125);
    assert_eq!(exit_code(&["--no-such-flag", "--", "true"]), 125);
    assert_eq!(exit_code(&["--", "sh", "-c", "kill -TERM $$"]), 143);
    assert_eq!(
        exit_code(&[
            "--output",
            "1KB",
            "--",
            "head",
            "-c",
            "10000000",
            "/dev/zero"
        ]),
        137
    );
}

#[test]
fn there_is_no_time_limit_unless_one_is_given() {
    let place = Fixture::empty();
    place.write(
        "p.toml",
        "extends = 'default'\nlimits.timeout = '1ms'\nlimits.cpu = '1ms'",
    );
    let output = place
        .sandbox(&[
            "run",
            "--policy",
            "p.toml",
            "--",
            "sh",
            "-c",
            "sleep 0.1; ulimit -t",
        ])
        .output();
    assert_eq!(output.unwrap().stdout, b"unlimited\n");
}

#[test]
fn a_reader_that_goes_away_ends_the_writer() {
    let place = Fixture::empty();
    let mut run = place
        .sandbox(&["run", "--timeout", "20s", "--", "yes"])
        .spawn()
        .unwrap();
    run.stdout.take().unwrap().read_exact(&mut [0; 2]).unwrap();
    assert_eq!(run.wait().unwrap().code(), Some(141));
}

#[test]
fn a_redirected_file_keeps_its_order_and_is_otherwise_out_of_reach() {
    let place = Fixture::empty();
    let log = place.write("log", "before\n");
    let file = File::options().append(true).open(&log).unwrap();
    let mode = fs::metadata(&log).unwrap().mode();
    let script = "echo 1; echo 2 >&2; chmod 666 /dev/stdout 2>/dev/null; echo 3 >/dev/stdout";
    let mut run = place.sandbox(&["run", "--", "sh", "-c", script]);
    assert!(
        run.stdout(file.try_clone().unwrap())
            .stderr(file)
            .status()
            .unwrap()
            .success()
    );
    assert_eq!(fs::read_to_string(&log).unwrap(), "before\n1\n2\n3\n");
    assert_eq!(fs::metadata(&log).unwrap().mode(), mode);
}

#[test]
fn a_terminal_is_passed_on_and_its_settings_restored() {
    let place = Fixture::empty();
    let terminal = nix::pty::openpty(None, None).unwrap();
    let before = nix::sys::termios::tcgetattr(&terminal.slave).unwrap();
    let mut run = place.sandbox(&[
        "run",
        "--",
        "sh",
        "-c",
        "test -t 0 && { dd iflag=nonblock count=0; :; } && stty -echo && stty -a | tr ' ' '\\n' | grep -x -- -echo",
    ]);
    assert_eq!(
        run.stdin(terminal.slave.try_clone().unwrap())
            .output()
            .unwrap()
            .stdout,
        b"-echo\n"
    );
    assert_eq!(
        nix::sys::termios::tcgetattr(&terminal.slave)
            .unwrap()
            .local_flags,
        before.local_flags
    );
    let flags = nix::fcntl::fcntl(&terminal.slave, nix::fcntl::FcntlArg::F_GETFL).unwrap();
    assert_eq!(flags & nix::libc::O_NONBLOCK, 0);
}

#[test]
fn a_program_named_by_its_path_runs_without_its_neighbours() {
    needs!("namespaces_or_landlock");
    let place = Fixture::empty();
    place.write("work/secret", "secret\n");
    place.install(
        "work/tool",
        b"#!/bin/sh\ncat \"$(dirname \"$0\")/secret\"; basename \"$PWD\"\n",
    );
    let output = |flags: &[&str]| {
        let mut run = place.sandbox(&[&["run"], flags, &["--", "./tool"]].concat());
        String::from_utf8(run.current_dir(place.path("work")).output().unwrap().stdout).unwrap()
    };
    assert_eq!(output(&[]), "skill\n");
    assert_eq!(output(&["--allow-read", "."]), "secret\nwork\n");
}
