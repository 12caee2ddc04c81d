//! Jobs on one machine, with the store alone. `tests/fleet` has those on Redis.

use serde_json::{Value, json};

use crate::support::http::Served;
use crate::support::{Fixture, eventually};

fn submit(server: &Served, input: Value) -> String {
    let body = json!({"skill_id": "test.skill", "input_data": input}).to_string();
    let ticket = server
        .connect()
        .ask(&server.request("POST /jobs", &[], &body));
    assert_eq!(ticket.status, 202, "{ticket:?}");
    format!("/jobs/{}", ticket.json["job_id"].as_str().unwrap())
}

fn result(server: &Served, path: &str) -> Value {
    eventually(|| server.get(path, &[]).status == 200);
    server.get(path, &[]).json
}

#[test]
fn a_server_without_redis_runs_its_own_jobs_and_each_once() {
    let place = Fixture::empty();
    place.publish("1.0.0", r#"echo ran >>"$RUNS"; cat"#, "", &[]);
    let server = place.serve(&["--no-auth"]);
    let _other = Served::start(
        &mut place.sandbox(&["serve", "--listen", "0"]),
        &place.path("other.log"),
    );
    let jobs = Vec::from_iter((0..20).map(|number| submit(&server, json!({"n": number}))));
    for (number, job) in jobs.iter().enumerate() {
        assert_eq!(result(&server, job)["payload"], json!({"n": number}));
    }
    assert_eq!(place.runs().len(), 20);
}

#[test]
fn jobs_outlast_a_killed_server_and_one_that_had_begun_is_not_begun_again() {
    let place = Fixture::empty();
    let script = r#"echo ran >>"$RUNS"; grep -q slow && sleep 20; echo 1"#;
    place.publish("1.0.0", script, "", &[]);
    place.write("home/config.toml", "serve.concurrency = 1");
    let server = place.serve(&["--no-auth"]);
    let begun = submit(&server, json!({"slow": true}));
    eventually(|| place.runs().len() == 1);
    let waiting = Vec::from_iter((0..10).map(|_| submit(&server, json!({}))));
    drop(server);

    let server = place.serve(&["--no-auth"]);
    assert_eq!(result(&server, &begun)["error"]["code"], "OUTCOME_UNKNOWN");
    // The last had not yet been taken from the store.
    assert_eq!(result(&server, &waiting[9])["payload"], 1);
}
