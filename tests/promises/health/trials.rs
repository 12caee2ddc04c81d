//! Calls that come during a trial.

use std::process::Child;

use serde_json::json;

use crate::support::flow::ACT;
use crate::support::registry::ID;
use crate::support::{Fixture, Reply, eventually, needs};

/// A published skill that the operator has crashed.
fn unhealthy() -> Fixture {
    let place = Fixture::empty();
    let script = ACT.replace("seq 2000", "seq 4000");
    place.publish("1.0.0", &script, "", &["--timeout", "60s"]);
    let crash = json!({"as": "crash", "fail": "crash"}).to_string();
    let crashed = place.dispatch(ID, &["--input", &crash]);
    assert_eq!(crashed.json["health"], "unhealthy");
    place
}

/// Starts a trial that lasts until the test releases it.
fn hold_trial(place: &Fixture, flags: &[&str]) -> Child {
    let input = json!({"as": "trial", "fail": "hold"}).to_string();
    let trial = place.start(ID, &[&["--input", &input], flags].concat());
    eventually(|| place.runs().len() == 2);
    trial
}

fn good_call(place: &Fixture, flags: &[&str]) -> Child {
    place.start(ID, &[&["--input", r#"{"as":"good"}"#], flags].concat())
}

/// Waits until `count` calls have begun, and then long enough for one that was let in to have run.
fn until_begun(place: &Fixture, count: usize) {
    let database = rusqlite::Connection::open(place.path("home/state.db")).unwrap();
    let running = || database.query_row("SELECT count(*) FROM running", [], |row| row.get(0));
    eventually(|| running() == Ok(count as i64));
    std::thread::sleep(std::time::Duration::from_millis(300));
}

#[test]
fn of_many_parallel_calls_one_is_the_trial_and_the_others_wait_for_it() {
    needs!("sqlite");
    let place = unhealthy();
    let trial = hold_trial(&place, &[]);
    let waiting = [(); 6].map(|()| good_call(&place, &[]));
    until_begun(&place, 7);
    assert_eq!(place.runs(), ["crash", "trial"]);
    place.release_waiting_skills();
    for call in waiting.into_iter().chain([trial]) {
        assert_eq!(Reply::from(call).code(), "success");
    }
}

#[test]
fn a_trial_whose_supervisor_died_holds_up_no_call() {
    needs!("sqlite");
    let place = unhealthy();
    let mut trial = hold_trial(&place, &[]);
    let mut waiting = good_call(&place, &[]);
    until_begun(&place, 2);
    trial.kill().unwrap();
    trial.wait().unwrap();
    eventually(|| waiting.try_wait().unwrap().is_some());
    assert_eq!(Reply::from(waiting).json["health"], "healthy");
}

#[test]
fn a_trial_that_hangs_does_not_keep_the_skill_from_another_caller() {
    let place = unhealthy();
    let mut trial = hold_trial(&place, &["--user", "mallory"]);
    assert_eq!(
        Reply::from(good_call(&place, &["--user", "ada"])).code(),
        "success"
    );
    assert!(trial.try_wait().unwrap().is_none());
    place.release_waiting_skills();
    Reply::from(trial).payload();
}
