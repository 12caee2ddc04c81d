//! Calls start as far as the cores can carry them.

use std::fs;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde_json::json;

use super::{begin, in_progress, unblock};
use crate::support::http::Served;
use crate::support::{Fixture, eventually};

const SPINS: &str = "echo >>$RUNS; while test -e $RUNS.shut; do :; done; echo 1";

/// A server on one core, with the skills `quick` and `moody`.
fn one_core_server(moody: &str) -> (Fixture, Served) {
    let place = Fixture::empty();
    place.offer("quick", "echo 1", "");
    place.offer(
        "moody",
        moody,
        "limits = { timeout = '40s', memory = '64MiB' }",
    );
    place.write("shared/runs.shut", "");
    place.write("home/config.toml", "serve.memory = '64GiB'");
    let all = sched_getaffinity(None).unwrap();
    let mut one = CpuSet::new();
    one.set((0..CpuSet::MAX_CPU).find(|cpu| all.is_set(*cpu)).unwrap());
    sched_setaffinity(None, &one).unwrap();
    let server = place.serve(&["skills", "--allow-write", "shared"]);
    sched_setaffinity(None, &all).unwrap();
    (place, server)
}

#[test]
fn busy_calls_wait_for_a_core_whatever_their_skill_did_before_and_another_caller_does_not() {
    let (place, server) = one_core_server(&format!(
        "grep -q nap && sleep 0.1 && echo 1 && exit; {SPINS}"
    ));
    let other = place.bearer("other", "read_only");
    for _ in 0..3 {
        assert_eq!(server.call("moody", json!("nap"), &[]).json["payload"], 1);
    }
    let mut calls = Vec::from_iter((0..16).map(|_| begin(&server, "moody", &[])));
    eventually(|| place.runs().len() >= 2 && in_progress(&server).iter().sum::<usize>() == 16);
    for _ in 0..5 {
        assert_eq!(
            server.call("quick", json!({}), &[&other]).json["payload"],
            1
        );
    }
    assert!(place.runs().len() <= 6, "{:?}", in_progress(&server));
    unblock(&place);
    assert!(
        calls
            .iter_mut()
            .all(|call| call.answer().json["payload"] == 1)
    );
}

#[test]
fn calls_that_only_sleep_run_by_the_hundred() {
    let place = Fixture::empty();
    let ids = ["a", "b", "c", "d"];
    for id in ids {
        place.offer(
            id,
            "exec sleep 58",
            "limits = { timeout = '60s', memory = '64MiB' }",
        );
    }
    place.write(
        "home/config.toml",
        "serve = { memory = '64GiB', queue_wait = '60s' }",
    );
    let server = place.serve(&["skills"]);
    let _calls = Vec::from_iter(ids.repeat(25).into_iter().map(|id| begin(&server, id, &[])));
    // In a debug build, a hundred watchdogs are work enough to make the last calls slow to start.
    for running in (10..=100).step_by(10) {
        eventually(|| in_progress(&server)[0] >= running);
    }
}

#[test]
fn calls_that_spin_once_they_are_in_give_way_to_another_caller() {
    let (place, server) = one_core_server(&format!(
        "until test -e $RUNS.go; do sleep 0.3; done; {SPINS}"
    ));
    let other = place.bearer("other", "read_only");
    let lowered = || {
        let stats = server
            .tree()
            .into_iter()
            .filter_map(|process| fs::read_to_string(process.join("stat")).ok());
        let niceness = stats.map(|stat| {
            stat.rsplit(')')
                .next()
                .unwrap()
                .split_whitespace()
                .nth(16)
                .unwrap()
                .parse::<i32>()
                .unwrap()
        });
        let all = Vec::from_iter(niceness);
        all.iter().filter(|nice| **nice > all[0]).count()
    };
    let mut calls = Vec::from_iter((0..8).map(|_| begin(&server, "moody", &[])));
    eventually(|| in_progress(&server) == [8, 0]);
    place.write("shared/runs.go", "");
    eventually(|| place.runs().len() == 8);
    assert_eq!(lowered(), 0);
    eventually(|| {
        assert_eq!(
            server.call("quick", json!({}), &[&other]).json["payload"],
            1
        );
        lowered() >= 4
    });
    unblock(&place);
    assert!(
        calls
            .iter_mut()
            .all(|call| call.answer().json["payload"] == 1)
    );
}
