//! A server whose SQLite store another process has locked.

use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::support::registry::ID;
use crate::support::{Fixture, eventually, needs};

/// Prints more than a pipe holds, so it ends only if the server goes on reading.
const LARGE: &str = "echo began >>$RUNS
for _ in $(seq 1000); do [ -e $RUNS.go ] && break; sleep 0.01; done
head -c 500000 /dev/zero | tr '\\0' a; echo ended >>$RUNS";
const LOCKED_FOR: Duration = Duration::from_secs(5);

/// Holds the write lock until the connection is dropped.
fn lock_store(place: &Fixture) -> rusqlite::Connection {
    let connection = rusqlite::Connection::open(place.path("home/state.db")).unwrap();
    connection.execute_batch("BEGIN IMMEDIATE").unwrap();
    connection
}

#[test]
fn healthz_and_running_calls_are_unharmed_while_the_store_is_locked() {
    needs!("sqlite");
    let place = Fixture::empty();
    place.offer("echo", "cat", "");
    place.offer("large", LARGE, "output.format = 'text'");
    let server = place.serve(&["skills", "--allow-write", "shared"]);
    let start = |id| {
        let mut connection = server.connect();
        connection.send(&server.dispatch(id, json!({}), &[]));
        connection
    };
    let running = [start("large"), start("large")];
    eventually(|| place.runs() == ["began"; 2]);

    let lock = lock_store(&place);
    let locked = Instant::now();
    // More calls wait for the store than the server has async threads.
    let threads = thread::available_parallelism().unwrap().get();
    let waiting: Vec<_> = (0..threads.min(16) + 2).map(|_| start("echo")).collect();
    let is_up = || ["/healthz", "/"].map(|path| server.get(path, &[]).status) == [200; 2];
    assert!(is_up());

    place.release_waiting_skills();
    eventually(|| place.runs().len() == 4);
    while locked.elapsed() < LOCKED_FOR {
        assert!(is_up());
        thread::sleep(Duration::from_millis(100));
    }
    drop(lock);

    // A server that had frozen would have answered above only when these calls had given up on the store.
    let calls = running.len() + waiting.len();
    for mut call in running.into_iter().chain(waiting) {
        let answer = call.answer();
        assert_eq!(answer.outcome(), (200, "success"));
        assert_eq!(answer.json["health"], "healthy");
        assert!(answer.json["warnings"].is_null());
    }
    assert_eq!(place.audit(&["--kind", "call"]).len(), calls);
}

#[test]
fn a_call_that_waited_for_the_store_does_not_run_under_a_grant_that_was_taken_back() {
    needs!("sqlite");
    let place = Fixture::empty();
    place.publish("1.0.0", "echo ran >>$RUNS; echo 1", "", &[]);
    place.write(
        "home/config.toml",
        format!("skills.{ID:?}.allow_env = ['TZ']"),
    );
    let server = place.serve(&[]);
    assert_eq!(server.call(ID, json!({}), &[]).outcome(), (200, "success"));

    let lock = lock_store(&place);
    let mut call = server.connect();
    call.send(&server.dispatch(ID, json!({}), &[]));
    // Nothing shows when the call has found its skill and begun to wait.
    thread::sleep(Duration::from_secs(2));
    place.write("home/config.toml", "");
    eventually(|| !server.logged("reloaded").is_empty());
    drop(lock);

    assert_eq!(call.answer().outcome(), (429, "BUSY"));
    assert_eq!(place.runs().len(), 1);
}
