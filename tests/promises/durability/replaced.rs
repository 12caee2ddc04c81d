//! The state folder is restored, replaced or deleted while a process is using it.

use serde_json::json;

use crate::support::http::Served;
use crate::support::registry::{ID, each};
use crate::support::{Fixture, assert_holds, eventually, host, needs};

/// A server that has run version 1.0.0 for the holder of a token, and that token's header. `backup/` has the state from
/// before that call.
fn serving() -> (Fixture, Served, String) {
    let place = Fixture::with_versions(&["1.0.0"]);
    let agent = place.bearer("agent", "read_only");
    let server = place.serve(&[]);
    host(&place.path(""), "cp -a home backup");
    assert_eq!(
        server.call(ID, json!({}), &[&agent]).json["payload"],
        "1.0.0"
    );
    (place, server, agent)
}

/// Asserts that the server and the commands have one store.
fn assert_follows(place: &Fixture, server: &Served, agent: &str) {
    let result = server.call(ID, json!({}), &[agent]).json;
    assert_eq!(result["payload"], "1.0.0", "{result}");
    let calls = place.audit(&["--kind", "call"]);
    assert_eq!(
        each(&calls, "execution_id"),
        json!([result["execution_id"]])
    );
    place.says(&["token", "revoke", "agent"], 0);
    assert_eq!(
        server.call(ID, json!({}), &[agent]).outcome(),
        (401, "UNAUTHENTICATED")
    );
    place.says(&["audit", "verify"], 0);
}

#[test]
fn a_server_follows_its_state_folder_when_that_is_restored() {
    needs!("sqlite");
    for restore in [
        "mv home old; mv backup home",
        "mv home old; cp -a backup home",
        "mv backup/state.db* home",
    ] {
        let (place, server, agent) = serving();
        host(&place.path(""), restore);
        assert_follows(&place, &server, &agent);
    }
}

#[test]
fn a_server_notices_a_database_that_is_overwritten_in_place() {
    needs!("sqlite");
    let (place, server, agent) = serving();
    let checkpoint = "PRAGMA wal_checkpoint(TRUNCATE)";
    place.sql(checkpoint);
    host(&place.path(""), "cp home/state.db backup/state.db");
    let late = place.bearer("late", "read_only");
    place.sql(checkpoint);
    assert_eq!(server.call(ID, json!({}), &[&late]).status, 200);
    place.sql(checkpoint);
    assert_eq!(server.get("/skills", &[&late]).status, 200);
    host(
        &place.path(""),
        "dd if=backup/state.db of=home/state.db conv=notrunc",
    );
    assert_eq!(server.get("/skills", &[&late]).status, 401);
    assert_eq!(server.call(ID, json!({}), &[&agent]).status, 200);
}

#[test]
fn a_server_whose_store_is_gone_refuses_and_makes_no_new_one() {
    needs!("sqlite");
    let (place, server, agent) = serving();
    host(&place.path(""), "rm -r home");
    assert_ne!(server.call(ID, json!({}), &[&agent]).status, 200);
    assert_eq!(server.get("/healthz", &[]).outcome().1, "STORE_UNAVAILABLE");
    assert!(!place.path("home").exists());
    host(&place.path(""), "mv backup home");
    assert_follows(&place, &server, &agent);
}

#[test]
fn a_database_is_not_opened_with_the_log_of_the_one_that_it_replaced() {
    needs!("sqlite");
    let (place, server, agent) = serving();
    host(&place.path(""), "mv backup/state.db home");
    let refused = server.call(ID, json!({}), &[&agent]);
    assert_eq!(refused.outcome().1, "STORE_UNAVAILABLE");
    eventually(|| !server.logged("upkeep_failed").is_empty());
    assert_holds(
        &server.logged("upkeep_failed")[0],
        &["state.db-wal is still the old one's"],
    );
    host(&place.path(""), "mv backup/state.db-* home");
    assert_follows(&place, &server, &agent);
}

#[test]
fn a_call_that_runs_across_a_restore_is_not_taken_for_lost() {
    needs!("sqlite");
    let place = Fixture::empty();
    let script = "echo >>$RUNS; while test -e $RUNS.shut; do sleep 0.02; done; echo 1";
    place.publish("1.0.0", script, "", &["--timeout", "30s"]);
    let shut = place.write("shared/runs.shut", "");
    let server = place.serve(&[]);
    let mut slow = server.connect();
    slow.send(&server.dispatch(ID, json!({}), &[]));
    eventually(|| !place.runs().is_empty());
    host(
        &place.path(""),
        "cp -a home backup; mv home old; mv backup home",
    );
    assert_eq!(server.get("/healthz", &[]).status, 200);
    assert!(place.audit(&["--kind", "call"]).is_empty());
    std::fs::remove_file(shut).unwrap();
    assert_eq!(slow.answer().status, 200);
    assert_eq!(
        each(&place.audit(&["--kind", "call"]), "status"),
        json!(["success"])
    );
}
