//! A server under load, and at its end.

mod cores;
mod memory;
mod shares;

use std::fs;
use std::net::TcpStream;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;

use crate::support::http::{Connection, Served};
use crate::support::registry::each;
use crate::support::{Fixture, assert_holds, eventually};
pub use memory::peak;
pub use shares::serve_with_descriptors;

/// A script that answers once the test has removed `shared/runs.shut`.
const WAITS: &str = "echo >>$RUNS; while test -e $RUNS.shut; do sleep 0.02; done; echo 1";

/// A server with two skills, whose calls wait until `unblock`.
fn blocked_server(config: &str, rest: &str) -> (Fixture, Served) {
    let place = Fixture::empty();
    for id in ["one", "two"] {
        place.offer(id, WAITS, &format!("limits.timeout = '30s'\n{rest}"));
    }
    place.write("shared/runs.shut", "");
    place.write("home/config.toml", config);
    let server = place.serve(&["skills", "--allow-write", "shared"]);
    (place, server)
}

fn unblock(place: &Fixture) {
    fs::remove_file(place.path("shared/runs.shut")).unwrap();
}

fn begin(server: &Served, id: &str, headers: &[&str]) -> Connection {
    let mut connection = server.connect();
    connection.send(&server.dispatch(id, json!({}), headers));
    connection
}

/// How many calls are running, and how many waiting.
fn in_progress(server: &Served) -> [usize; 2] {
    let metrics = server.get("/metrics", &[]).text;
    ["running", "waiting"].map(|state| {
        let label = format!("{{state=\"{state}\"}} ");
        let mut lines = metrics.lines();
        lines
            .find_map(|line| line.split_once(&label)?.1.parse().ok())
            .unwrap()
    })
}

fn signal(server: &Served, signal: Signal) {
    kill(Pid::from_raw(server.child.id() as i32), signal).unwrap();
}

#[test]
fn ten_times_the_concurrency_gets_a_bounded_queue_and_then_busy() {
    let (place, server) = blocked_server("serve.queue_wait = '30s'", "limits.concurrency = 4");
    let mut calls: Vec<_> = (0..40).map(|_| begin(&server, "one", &[])).collect();
    eventually(|| server.logged("call").len() == 28 && place.runs().len() == 4);
    assert_holds(
        server.get("/metrics", &[]).text,
        &["{state=\"running\"} 4", "{state=\"waiting\"} 8"],
    );
    unblock(&place);
    let answers: Vec<_> = calls.iter_mut().map(Connection::answer).collect();
    let busy = answers.iter().filter(|answer| {
        answer.outcome() == (429, "BUSY") && answer.head.contains("retry-after: 1")
    });
    assert_eq!(
        (
            busy.count(),
            answers
                .iter()
                .filter(|answer| answer.json["payload"] == 1)
                .count()
        ),
        (28, 12)
    );
}

#[test]
fn each_limit_holds_and_a_caller_over_theirs_holds_up_no_other() {
    let limits = [
        (
            "serve.concurrency = 1",
            "",
            "the server already has its limit of 1",
            false,
        ),
        ("serve.memory = '300MiB'", "", "the server's memory", false),
        (
            "serve.rate = '1/h'",
            "",
            "the server is over its rate",
            false,
        ),
        (
            "serve.caller.concurrency = 1",
            "",
            "the caller already has",
            true,
        ),
        (
            "serve.caller.rate = '1/h'",
            "",
            "the caller is over its rate",
            true,
        ),
        (
            "",
            "limits.rate = '1/h'",
            "the skill is over its rate",
            true,
        ),
    ];
    for (config, rest, words, spares_others) in limits {
        let (place, server) = blocked_server(&format!("serve.queue_wait = '50ms'\n{config}"), rest);
        let mut first = begin(&server, "one", &[]);
        eventually(|| place.runs().len() == 1);
        let refused = server.call("one", json!({}), &[]);
        assert!(
            refused.status == 429 && refused.text.contains(words),
            "{refused:?}"
        );
        let mut other = begin(&server, "two", &[&place.bearer("other", "read_only")]);
        eventually(|| place.runs().len() + server.logged("call").len() == 3);
        unblock(&place);
        assert_eq!(
            [first.answer().status == 200, other.answer().status == 200],
            [true, spares_others],
            "{config}"
        );
    }
}

#[test]
fn a_caller_that_hangs_up_cancels_its_call() {
    let (place, server) = blocked_server("", "limits.concurrency = 1");
    let running = begin(&server, "one", &[]);
    eventually(|| place.runs().len() == 1);
    let waiting = begin(&server, "one", &[]);
    eventually(|| {
        server
            .get("/metrics", &[])
            .text
            .contains("{state=\"waiting\"} 1")
    });
    for (count, connection) in [(1, waiting), (2, running)] {
        drop(connection);
        eventually(|| server.logged("call").len() == count);
    }
    assert_eq!(
        (
            each(&place.audit(&["--kind", "call"]), "code"),
            place.runs().len()
        ),
        (json!(["CANCELLED", "CANCELLED"]), 1)
    );
}

#[test]
fn sigterm_lets_calls_finish_and_a_second_one_cancels_them() {
    for (twice, code) in [(false, "success"), (true, "CANCELLED")] {
        let (place, mut server) = blocked_server("", "");
        let mut call = begin(&server, "one", &[]);
        let mut events = server.connect();
        events.ask(&server.request("GET /events", &[], ""));
        eventually(|| place.runs().len() == 1);
        let tree = server.tree();
        signal(&server, Signal::SIGTERM);
        eventually(|| !server.logged("draining").is_empty());
        assert!(TcpStream::connect(&server.url["http://".len()..]).is_err());
        if twice {
            signal(&server, Signal::SIGTERM)
        } else {
            unblock(&place)
        }
        assert_eq!(call.answer().outcome(), (200, code));
        assert!(server.child.wait().unwrap().success());
        assert_eq!(server.logged("call").len(), 1);
        eventually(|| {
            tree.iter().all(|process| {
                fs::read(process.join("cmdline"))
                    .unwrap_or_default()
                    .is_empty()
            })
        });
    }
}

#[test]
fn a_spawner_that_dies_is_replaced() {
    let (place, server) = blocked_server("", "");
    unblock(&place);
    for id in ["one", "two", "one"] {
        assert_eq!(server.call(id, json!({}), &[]).json["payload"], 1);
        let is_ours = |process: &std::path::PathBuf| {
            crate::support::status(process, "PPid") == [server.child.id().to_string()]
        };
        for spawner in server.tree().into_iter().filter(is_ours) {
            kill(
                Pid::from_raw(
                    spawner
                        .file_name()
                        .unwrap()
                        .to_str()
                        .unwrap()
                        .parse()
                        .unwrap(),
                ),
                Signal::SIGKILL,
            )
            .unwrap();
            eventually(|| {
                crate::support::status(&spawner, "State")
                    .first()
                    .is_none_or(|state| state == "Z")
            });
        }
    }
}

#[test]
fn one_callers_crashes_do_not_keep_a_skill_from_the_others() {
    let place = Fixture::empty();
    place.offer("frail", "grep -q crash && exit 9; echo 1", "");
    let server = place.serve(&["skills"]);
    let [mallory, ada] = ["mallory", "ada"].map(|name| place.bearer(name, "read_only"));
    let code = |input: &str, bearer: &str| {
        let answer = server.call("frail", json!(input), &[bearer]);
        answer.outcome().1.to_owned()
    };
    for input in ["crash 1", "crash 2", "crash 3"] {
        assert_eq!(code(input, &mallory), "EXECUTION_CRASHED");
    }
    assert_eq!(code("fine", &ada), "success");
    assert_eq!(code("crash 4", &mallory), "SKILL_UNHEALTHY");
    assert_eq!(code("fine", &ada), "success");
}

#[test]
fn a_call_that_waited_does_not_run_a_version_that_has_gone() {
    let (place, server) = blocked_server("serve.queue_wait = '30s'", "limits.concurrency = 1");
    let mut running = begin(&server, "one", &[]);
    eventually(|| place.runs().len() == 1);
    let mut waiting = begin(&server, "one", &[]);
    eventually(|| {
        server
            .get("/metrics", &[])
            .text
            .contains("{state=\"waiting\"} 1")
    });
    place.offer("one", "echo 2", "version = '2.0.0'");
    eventually(|| server.get("/skills/one", &[]).json["version"] == "2.0.0");
    unblock(&place);
    assert_eq!(
        [running.answer().outcome(), waiting.answer().outcome()],
        [(200, "success"), (429, "BUSY")]
    );
}
