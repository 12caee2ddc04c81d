//! Three servers that act as one.

use std::thread;

use serde_json::{Value, json};

use crate::Fleet;
use crate::support::flow::{FLOW, step};
use crate::support::registry::{ID, each};
use crate::support::server::Server;
use crate::support::services::psql;
use crate::support::{Fixture, assert_holds, eventually};

#[test]
#[ignore = "needs PostgreSQL and Redis"]
fn a_change_on_one_node_holds_for_the_very_next_call_on_the_others() {
    let fleet = Fleet::new("");
    let first = &fleet.nodes[0];
    let all = |headers: &[&str]| {
        fleet
            .servers
            .each_ref()
            .map(|server| server.call(ID, json!({}), headers).json)
    };
    let codes = |headers: &[&str]| all(headers).map(|mut result| result["error"]["code"].take());
    first.write("skill/data/one", "1");
    first.publish("1.0.0", "cat data/one", "", &[]);
    assert_eq!(each(&all(&[]), "payload"), json!([1, 1, 1]));
    first.publish(
        "2.0.0",
        "if grep -q crash; then exit 9; fi; echo 2",
        "",
        &[],
    );
    fleet.nodes[1].says(&["promote", ID, "2.0.0"], 0);
    let bearer = first.bearer("ada", "other");
    assert_eq!(each(&all(&[&bearer]), "payload"), json!([2, 2, 2]));
    fleet.nodes[2].says(&["token", "revoke", "ada"], 0);
    assert_eq!(codes(&[&bearer]), ["UNAUTHENTICATED"; 3]);
    fleet.servers[1].call(ID, json!("crash 0"), &[]);
    for (node, input) in [(0, "crash 1"), (2, "crash 2")] {
        fleet.servers[node].call(ID, json!(input), &[]);
    }
    assert_eq!(codes(&[]), ["SKILL_UNHEALTHY"; 3]);

    let heads = first.prints(&["audit", "verify"]);
    assert_eq!(
        Vec::from_iter(heads.split(',').map(|head| &head[..2])),
        ["a=", "b=", "c="]
    );
    psql(&fleet.postgres.url(), "DELETE FROM audit WHERE chain = 'b'");
    assert_holds(
        first.says(&["audit", "verify", "--head", &heads], 1),
        &["in the chain of the node b"],
    );
}

#[test]
#[ignore = "needs PostgreSQL and Redis"]
fn a_hundred_parallel_duplicates_across_the_nodes_run_once() {
    let fleet = Fleet::new("");
    fleet.nodes[0].publish("1.0.0", "echo ran >>$RUNS; sleep 0.3; echo $$", "", &[]);
    for round in 1..=3 {
        let key = format!("Idempotency-Key: {round}");
        let call = |number: usize| fleet.servers[number % 3].call(ID, json!({}), &[&key]).json;
        let results: Vec<Value> = thread::scope(|scope| {
            Vec::from_iter((0..100).map(|number| scope.spawn(move || call(number))))
                .into_iter()
                .map(|call| call.join().unwrap())
                .collect()
        });
        assert!(
            results.iter().all(|result| result["status"] == "success"),
            "{results:?}"
        );
        assert_eq!(
            (
                results
                    .iter()
                    .filter(|result| result["deduplicated"] == true)
                    .count(),
                fleet.nodes[0].runs().len()
            ),
            (99, round)
        );
    }
    assert_eq!(fleet.nodes[1].audit(&["--kind", "call"]).len(), 300);
    fleet.nodes[2].says(&["audit", "verify"], 0);
}

#[test]
#[ignore = "needs PostgreSQL and Redis"]
fn a_flow_whose_node_has_died_goes_on_on_another() {
    let mut fleet = Fleet::new("");
    let mut author = Fixture::flow(&format!(
        "steps:\n{}- {{ id: b, skill: ./safe, input: {{ as: b, fail: hold }} }}",
        step("a", "", "")
    ));
    author.env = fleet.nodes[0].env.clone();
    author.says(&["publish", "./skill", "--allow-write", "shared"], 0);
    let mut connection = fleet.servers[1].connect();
    let key = ["Idempotency-Key: k"];
    connection.send(&fleet.servers[1].dispatch(FLOW, json!({}), &key));
    eventually(|| author.runs() == ["a", "b"]);
    fleet.servers[1].child.kill().unwrap();
    fleet.servers[1].child.wait().unwrap();
    author.release_waiting_skills();
    assert_eq!(
        fleet.servers[2].call(FLOW, json!({}), &key).outcome(),
        (200, "success")
    );
    assert_eq!(author.runs(), ["a", "b", "b"]);
}

#[test]
#[ignore = "needs PostgreSQL and Redis"]
fn without_postgresql_nothing_runs_and_the_nodes_recover_by_themselves() {
    let mut fleet = Fleet::new("");
    fleet.nodes[0].publish("1.0.0", "echo ran >>$RUNS; if grep -q hold; then for _ in $(seq 999); do [ -e $RUNS.go ] && break; sleep 0.01; done; fi; echo 1", "", &[]);
    let mut caught = fleet.servers[0].connect();
    caught.send(&fleet.servers[0].dispatch(ID, json!("hold"), &[]));
    eventually(|| fleet.nodes[0].runs().len() == 1);
    fleet.postgres.stop();
    fleet.nodes[0].release_waiting_skills();
    let caught = caught.answer().json;
    assert_holds(&caught["warnings"], &["the result was not recorded"]);

    for server in &fleet.servers {
        for answer in [
            server.call(ID, json!({}), &[]),
            server.get("/healthz", &[]),
            server.get("/jobs/1", &[]),
        ] {
            assert_eq!(
                (answer.outcome(), &answer.json["status"]),
                ((503, "STORE_UNAVAILABLE"), &json!("temp_failure"))
            );
        }
    }
    fleet.nodes[0]
        .exec(&["--allow-write", "shared"])
        .fails("STORE_UNAVAILABLE", "cannot use PostgreSQL at 127.0.0.1");
    assert_eq!(fleet.nodes[0].runs().len(), 1);

    fleet.postgres.start();
    for server in &fleet.servers {
        eventually(|| server.call(ID, json!({}), &[]).outcome() == (200, "success"));
    }
    let ran = fleet.nodes[1].audit(&["--skill", ID, "--kind", "call"]);
    assert_eq!(
        (ran.len(), &ran[0]["execution_id"], &ran[0]["code"]),
        (
            fleet.nodes[0].runs().len(),
            &caught["execution_id"],
            &json!("OUTCOME_UNKNOWN")
        )
    );
}

#[test]
#[ignore = "needs PostgreSQL and Redis"]
fn each_event_is_on_the_bounded_bus_once_and_each_alert_is_posted_once() {
    let hook = Server::hello();
    let mut fleet = Fleet::new(&format!(
        "[serve]\nevent_backlog = 20\nwebhook = 'http://{}/'",
        hook.address()
    ));
    fleet.nodes[0].publish(
        "1.0.0",
        "if grep -q crash; then exit 9; fi; echo 1",
        "",
        &[],
    );
    let mut events = fleet.servers[0].connect();
    let ada = fleet.nodes[0].bearer("ada", "other");
    events.ask(&fleet.servers[0].request("GET /events", &[&ada], ""));
    for _ in 0..25 {
        fleet.servers[1].call(ID, json!({}), &[]);
    }
    let own = fleet.servers[2].call(ID, json!({}), &[&ada]).json["execution_id"].take();
    let heard = events.until(own.as_str().unwrap());
    assert_eq!(
        (
            heard.matches("event: ").count(),
            fleet.redis_says("XLEN sandbox:events").as_str()
        ),
        (1, "20")
    );

    fleet.redis.stop();
    let crashed = fleet.servers[1].call(ID, json!("crash"), &[]).json["execution_id"].take();
    assert_eq!(
        fleet.servers[0].get("/events", &[]).outcome(),
        (503, "STORE_UNAVAILABLE")
    );
    fleet.redis.start();
    let on_the_bus = || {
        fleet
            .redis_says("XRANGE sandbox:events - +")
            .matches(crashed.as_str().unwrap())
            .count()
    };
    eventually(|| {
        on_the_bus() > 0
            && fleet
                .servers
                .iter()
                .all(|server| !server.logged("alert").is_empty())
            && !hook.requests().is_empty()
    });
    assert_eq!((on_the_bus(), hook.requests().len()), (1, 1));
}
