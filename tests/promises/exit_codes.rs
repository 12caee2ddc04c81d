//! An exit code never invites a repeat of finished work, and never hides a lost answer.

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Output, Stdio};

use serde_json::json;

use crate::support::flow::step;
use crate::support::registry::ID;
use crate::support::{Fixture, Reply, assert_holds, needs};

const NO_ANSWER: Option<i32> = Some(5);

fn full() -> Stdio {
    File::create("/dev/full").unwrap().into()
}

fn unread() -> Stdio {
    std::io::pipe().unwrap().1.into()
}

fn run_into(place: &Fixture, args: &[&str], stdout: Stdio) -> Output {
    place.sandbox(args).stdout(stdout).output().unwrap()
}

#[test]
fn a_result_that_cannot_be_written_is_no_reason_to_call_again() {
    let place = Fixture::sh("echo 1", "");
    let read_only = File::open("/dev/null").unwrap().into();
    for stdout in [full(), unread(), read_only] {
        let output = run_into(&place, &["exec", "./skill"], stdout);
        assert_eq!(output.status.code(), NO_ANSWER);
        let record = place.audit(&[]).pop().unwrap();
        assert_holds(
            String::from_utf8_lossy(&output.stderr),
            &[record["execution_id"].as_str().unwrap(), "success"],
        );
    }
}

#[test]
fn no_command_succeeds_when_its_answer_is_lost() {
    let place = Fixture::with_versions(&["1.0.0"]);
    let called = place.dispatch(ID, &[]);
    let commands: [&[&str]; 13] = [
        &["audit"],
        &["audit", "verify"],
        &["audit", "export"],
        &["logs", called.json["trace_id"].as_str().unwrap()],
        &["list"],
        &["list", "--json"],
        &["show", ID],
        &["catalog"],
        &["check", "./skill"],
        &["test", "./skill", "--generate", "1"],
        &["health"],
        &["completions", "bash"],
        &["--help"],
    ];
    for args in commands {
        place.says(args, 0);
        let output = run_into(&place, args, full());
        assert_eq!(output.status.code(), NO_ANSWER, "{args:?}");
        assert_holds(String::from_utf8_lossy(&output.stderr), &["No space left"]);
        assert_eq!(run_into(&place, args, unread()).status.code(), NO_ANSWER);
    }
    let token = run_into(&place, &["token", "create", "agent"], full());
    assert_eq!(token.status.code(), NO_ANSWER);

    let run = |stdout| {
        run_into(&place, &["run", "--", "echo", "1"], stdout)
            .status
            .code()
    };
    assert_eq!(
        [run(Stdio::null()), run(full()), run(unread())],
        [Some(0), Some(125), Some(141)]
    );
}

#[test]
fn a_stdout_that_does_not_block_gets_the_whole_answer() {
    let place = Fixture::sh(
        "head -c 900000 /dev/zero | tr '\\0' a",
        "output.format = 'text'",
    );
    let (mut reader, writer) = UnixStream::pair().unwrap();
    writer.set_nonblocking(true).unwrap();
    let child = place
        .exec_command(&[])
        .stdout(OwnedFd::from(writer))
        .spawn();
    // One byte at a time, so that the socket fills up.
    let mut stdout = Vec::new();
    let mut byte = [0];
    while stdout.len() < 50_000 && reader.read(&mut byte).unwrap() == 1 {
        stdout.push(byte[0]);
    }
    reader.read_to_end(&mut stdout).unwrap();
    let output = child.unwrap().wait_with_output().unwrap();
    assert_eq!(
        Reply::from(Output { stdout, ..output }).text().len(),
        900_000
    );
}

#[test]
fn a_temporary_failure_asks_for_another_try_only_if_no_work_can_have_been_done() {
    let exit_code = |place: &Fixture, flags: &[&str]| {
        let output = place.exec_command(flags).output().unwrap();
        let code = output.status.code();
        assert_eq!(Reply::from(output).json["status"], "temp_failure");
        code
    };
    let slow = |rest| exit_code(&Fixture::sh("sleep 20", rest), &["--timeout", "200ms"]);
    assert_eq!(slow("idempotent = true\nretry.max_attempts = 1"), Some(3));
    assert_eq!(slow(""), NO_ANSWER);

    let later = step("b", "fail: LATER", "");
    let flow = |steps: &str, flags: &[&str]| {
        let place = Fixture::flow(&format!("steps:\n{steps}"));
        exit_code(&place, &[&["--allow-write", "shared"], flags].concat())
    };
    let paid_first = step("a", "", "") + &later;
    assert_eq!(flow(&later, &[]), Some(3));
    assert_eq!(flow(&paid_first, &[]), NO_ANSWER);
    // With a key, the repeat goes on after the step that is done.
    assert_eq!(flow(&paid_first, &["--idempotency-key", "k"]), Some(3));

    let place = Fixture::empty();
    place.publish("1.0.0", "echo 1", "id = spare", &[]);
    let busy = json!({"error": {"code": "LATER", "retryable": true}});
    let busy = format!("echo '{busy}'; exit 1");
    place.version("1.0.0", &busy, "");
    assert_eq!(exit_code(&place, &[]), Some(3));
    place.version("1.0.0", &busy, "fallback.skill = 'spare'");
    assert_eq!(exit_code(&place, &["--allow-skill", "spare"]), NO_ANSWER);
}

#[test]
fn a_record_that_cannot_be_written_does_not_turn_work_into_a_reason_to_call_again() {
    needs!("sqlite");
    for config in ["", "audit.record = 'failures'"] {
        let unrecorded = |script: &str, timeout: &str| {
            let place = Fixture::sh(script, "fallback.user_message = 'Later.'");
            place.write("home/config.toml", config);
            place.says(&["token", "create", "agent"], 0);
            place.sql(
                "CREATE TRIGGER broken BEFORE INSERT ON audit BEGIN SELECT RAISE(FAIL, 'no'); END",
            );
            place.exec(&["--timeout", timeout])
        };
        unrecorded("echo 1", "10s").payload();
        let reply = unrecorded("sleep 20", "200ms");
        assert_eq!(reply.fails("TIMEOUT", "")["details"]["outcome"], "unknown");
        assert_holds(&reply.json["warnings"], &["not recorded"]);
    }
}
