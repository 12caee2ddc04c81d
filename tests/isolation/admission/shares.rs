//! Whatever one caller does, another gets its share.

use std::io::Write;
use std::process::Command;

use serde_json::json;

use super::{begin, in_progress};
use crate::support::http::Served;
use crate::support::{Fixture, eventually};

/// Like `Fixture::serve`, under `ulimit -n descriptors`.
pub fn serve_with_descriptors(place: &Fixture, descriptors: u32, flags: &[&str]) -> Served {
    let server = place.sandbox(&[&["serve", "--listen", "0"], flags].concat());
    let mut shell = Command::new("sh");
    shell
        .args([
            "-c",
            &format!("ulimit -n {descriptors} && exec \"$@\""),
            "sh",
        ])
        .arg(server.get_program())
        .args(server.get_args())
        .current_dir(place.path(""));
    for (name, value) in server.get_envs() {
        match value {
            Some(value) => shell.env(name, value),
            None => shell.env_remove(name),
        };
    }
    Served::start(&mut shell, &place.path("serve.log"))
}

/// A server whose skill `nap` sleeps unless its input is "now", and the header of a second caller.
fn server_with(config: &str, limits: &str) -> (Fixture, Served, String) {
    let place = Fixture::empty();
    let script = "grep -q now || sleep 25; echo 1";
    place.offer("nap", script, &format!("limits.timeout = '30s'\n{limits}"));
    place.write("home/config.toml", config);
    let server = place.serve(&["skills"]);
    let other = place.bearer("other", "read_only");
    (place, server, other)
}

#[test]
fn one_callers_sleeping_calls_take_most_of_each_limit_and_never_all() {
    let limits = [
        ("serve.concurrency = 16\nserve.memory = '64GiB'", ""),
        ("serve.memory = '1GiB'", "limits.memory = '64MiB'"),
        ("serve.memory = '64GiB'", "limits.concurrency = 16"),
    ];
    for (config, limits) in limits {
        let (_place, server, other) = server_with(&format!("serve.queue = 16\n{config}"), limits);
        let mut calls = Vec::new();
        for count in 1..=24 {
            calls.push(begin(&server, "nap", &[]));
            eventually(|| in_progress(&server) == [count.min(12), count - count.min(12)]);
        }
        assert_eq!(
            server.call("nap", json!("now"), &[]).outcome(),
            (429, "BUSY")
        );
        assert_eq!(
            server.call("nap", json!("now"), &[&other]).outcome(),
            (200, "success")
        );
    }
}

#[test]
fn one_callers_stalled_uploads_leave_memory_for_another() {
    let (_place, server, other) = server_with(
        "serve = { own_memory = '128MiB', request_timeout = '60s', queue_wait = '2s' }",
        "",
    );
    let head = server.request("POST /dispatch", &["Content-Length: 16000000"], "");
    let uploads = Vec::from_iter((0..12).map(|_| server.connect()));
    std::thread::scope(|scope| {
        for upload in &uploads {
            let mut stream = upload.0.get_ref();
            let body = head.clone() + &" ".repeat(15_900_000);
            // The server stops reading those for which it has no room, and then refuses them.
            scope.spawn(move || stream.write_all(body.as_bytes()));
        }
    });
    eventually(|| server.logged("call").len() >= 8);
    let input = json!(["now", " ".repeat(5_500_000)]);
    assert_eq!(
        server.call("nap", input, &[&other]).outcome(),
        (200, "success")
    );
}

#[test]
fn one_callers_large_input_to_a_sleeping_call_holds_up_no_others_input_or_output() {
    for length in [5_500_000, 16_000_000] {
        let (place, server, other) =
            server_with("serve = { own_memory = '128MiB', queue_wait = '3s' }", "");
        place.offer(
            "big",
            "head -c 3500000 /dev/zero | tr '\\0' a",
            "output.format = 'text'",
        );
        let mut sleeping = server.connect();
        sleeping.send(&server.dispatch("nap", json!(" ".repeat(length)), &[]));
        eventually(|| {
            in_progress(&server) == [1, 0] && server.get("/skills/big", &[]).status == 200
        });
        let input = json!(["now", " ".repeat(5_500_000)]);
        assert_eq!(
            server.call("nap", input, &[&other]).outcome(),
            (200, "success")
        );
        assert_eq!(
            server.call("big", json!({}), &[&other]).outcome(),
            (200, "success")
        );
        assert_eq!(in_progress(&server), [1, 0]);
    }
}

#[test]
fn neither_a_caller_nor_strangers_can_hold_every_connection() {
    // This much memory allows 32 connections.
    let (_place, server, other) = server_with(
        "serve = { own_memory = '16MiB', request_timeout = '1h' }",
        "",
    );
    let streams = Vec::from_iter((0..40).map(|_| {
        let mut stream = server.connect();
        let status = stream.ask(&server.request("GET /events", &[], "")).status;
        (stream, status)
    }));
    let statuses = Vec::from_iter(streams.iter().map(|(_, status)| *status));
    assert_eq!(statuses, [[200; 24].as_slice(), &[429; 16]].concat());
    let mut kept = server.connect();
    let call = server.dispatch("nap", json!("now"), &[&other]);
    assert_eq!(kept.ask(&call).outcome(), (200, "success"));
    let _strangers = Vec::from_iter((0..20).map(|_| server.connect()));
    assert_eq!(server.connect().ask(&call).outcome(), (200, "success"));
    assert_eq!(kept.ask(&call).outcome(), (200, "success"));
}

#[test]
fn more_calls_than_the_descriptors_allow_wait_their_turn() {
    let place = Fixture::empty();
    place.offer("nap", "sleep 1; echo 1", "");
    place.write(
        "home/config.toml",
        "serve = { queue_wait = '60s', memory = '64GiB' }",
    );
    let server = serve_with_descriptors(&place, 192, &["skills"]);
    let mut calls = Vec::from_iter((0..34).map(|_| begin(&server, "nap", &[])));
    for call in &mut calls {
        let answer = call.answer();
        assert_eq!(answer.outcome(), (200, "success"), "{}", answer.text);
    }
}
