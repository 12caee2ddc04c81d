//! Whatever stops a command in the middle of a flow, the flow is undone.

use std::process::{Child, Command, Stdio};

use nix::libc;
use serde_json::json;

use crate::support::flow::{FLOW, step};
use crate::support::http::Served;
use crate::support::mcp::Session;
use crate::support::{Fixture, Reply, assert_holds, eventually, host};

/// Its second step waits for 20 seconds, or until it is released.
fn waiting_flow() -> Fixture {
    let undo = "undo: { skill: ./safe, input: { as: undo } }";
    let place = Fixture::flow(&format!(
        "steps:\n{}- {{ id: b, skill: ./safe, input: {{ as: b, fail: hold }} }}",
        step("a", "", undo),
    ));
    place.write(
        "skill/tests.toml",
        "[[case]]\ninput = {}\n[[case]]\ninput = {}",
    );
    place.write("home/config.toml", "serve.drain = '1ms'");
    place
}

/// The command under `env`, whose `option` sets what it does with signals. This process may itself ignore some.
fn command(place: &Fixture, option: &str, args: &[&str]) -> Command {
    let inner = place.sandbox(&[args, &["--allow-write", "shared"]].concat());
    let mut outer = Command::new("env");
    outer
        .arg(option)
        .arg(inner.get_program())
        .args(inner.get_args());
    for (name, value) in inner.get_envs() {
        match value {
            Some(value) => outer.env(name, value),
            None => outer.env_remove(name),
        };
    }
    outer.current_dir(place.path("")).stdin(Stdio::null());
    outer.stdout(Stdio::piped()).stderr(Stdio::piped());
    outer
}

/// A served flow's steps get only what they ask for.
fn served_flow() -> Fixture {
    let place = waiting_flow();
    for part in ["act", "safe"] {
        let manifest = format!("skill/{part}/skill.toml");
        let text = std::fs::read_to_string(place.path(&manifest)).unwrap();
        place.write(
            &manifest,
            format!("{text}needs.write = [{:?}]", place.path("shared")),
        );
    }
    place
}

fn signal_in_the_middle(place: &Fixture, child: &Child, signal: i32) {
    eventually(|| place.runs() == ["a", "b"]);
    host(&place.path(""), &format!("kill -{signal} {}", child.id()));
}

#[test]
fn any_signal_that_would_end_exec_undoes_its_flow() {
    let signals = [
        libc::SIGHUP,
        libc::SIGQUIT,
        libc::SIGUSR1,
        libc::SIGALRM,
        libc::SIGXCPU,
        libc::SIGRTMAX(),
    ];
    for signal in signals {
        let place = waiting_flow();
        let mut exec = command(&place, "--default-signal", &["exec", "./skill"]);
        let child = exec.spawn().unwrap();
        signal_in_the_middle(&place, &child, signal);
        Reply::from(child).fails("CANCELLED", "");
        assert_eq!(place.runs(), ["a", "b", "undo"], "{signal}");
    }
}

#[test]
fn a_signal_that_was_ignored_stays_so() {
    let place = waiting_flow();
    let mut exec = command(&place, "--ignore-signal=HUP", &["exec", "./skill"]);
    let child = exec.spawn().unwrap();
    signal_in_the_middle(&place, &child, libc::SIGHUP);
    place.release_waiting_skills();
    Reply::from(child).payload();
}

#[test]
fn a_signal_undoes_a_test_case_and_runs_no_other() {
    let place = waiting_flow();
    let mut test = command(&place, "--default-signal", &["test", "./skill"]);
    let mut child = test.spawn().unwrap();
    signal_in_the_middle(&place, &child, libc::SIGINT);
    assert_eq!(child.wait().unwrap().code(), Some(128 + libc::SIGINT));
    assert_eq!(place.runs(), ["a", "b", "undo"]);
}

#[test]
fn a_hangup_stops_a_server_as_sigterm_does() {
    let place = served_flow();
    let args = ["serve", "skill", "--listen", "0"];
    let mut serve = command(&place, "--default-signal", &args);
    let mut server = Served::start(&mut serve, &place.path("serve.log"));
    let mut connection = server.connect();
    connection.send(&server.dispatch(FLOW, json!({}), &[]));
    signal_in_the_middle(&place, &server.child, libc::SIGHUP);
    assert_eq!(connection.answer().outcome().1, "CANCELLED");
    assert!(server.child.wait().unwrap().success());
    assert_eq!(place.runs(), ["a", "b", "undo"]);
}

#[test]
fn a_request_that_is_piped_in_has_time_for_its_answer() {
    let place = Fixture::sh("sleep 2; echo '\"late\"'", "");
    let mut session = Session::of(place.sandbox(&["mcp", "skill"]), json!({}));
    session.send(json!({"id": 2, "method": "tools/call", "params": {"name": "test__skill"}}));
    drop(session.child.stdin.take());
    assert_holds(session.next(), &["late"]);
    assert!(session.child.wait().unwrap().success());
}

#[test]
fn a_flow_is_undone_however_its_mcp_client_leaves() {
    for way in ["signal", "stdin", "stdout"] {
        let place = served_flow();
        let mcp = command(&place, "--default-signal", &["mcp", "skill"]);
        let mut session = Session::of(mcp, json!({}));
        session.send(json!({"id": 2, "method": "tools/call", "params": {"name": "test__flow"}}));
        eventually(|| place.runs() == ["a", "b"]);
        match way {
            "signal" => signal_in_the_middle(&place, &session.child, libc::SIGUSR2),
            "stdin" => {
                drop(session.child.stdin.take());
                let pid = nix::unistd::Pid::from_raw(session.child.id() as i32);
                nix::sys::signal::kill(pid, nix::sys::signal::SIGTERM).unwrap();
            }
            _ => session.from = None,
        }
        let exit_code = if session.from.is_some() {
            assert!(session.next().to_string().contains("CANCELLED"));
            0
        } else {
            5
        };
        assert_eq!(session.child.wait().unwrap().code(), Some(exit_code));
        assert_eq!(place.runs(), ["a", "b", "undo"], "{way}");
        assert_eq!(
            place
                .audit(&["--status", "CANCELLED", "--skill", FLOW])
                .len(),
            1
        );
    }
}
