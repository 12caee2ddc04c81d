//! What a server tells of its calls, and does about them.

use serde_json::{Value, json};

use crate::support::registry::{ID, each};
use crate::support::server::{Server, response};
use crate::support::{Fixture, assert_holds, eventually, needs};

const LATER: &str = r#"echo '{"error": {"code": "LATER", "retryable": true}}'; exit 1"#;

fn bodies(server: &Server) -> Vec<Value> {
    server
        .requests()
        .iter()
        .map(|request| request.split_once("\r\n\r\n").unwrap().1.parse().unwrap())
        .collect()
}

#[test]
fn a_call_shows_in_the_metrics_the_log_the_events_and_a_trace() {
    let place = Fixture::empty();
    let collector = Server::new(|_| response("200 OK", "{}"));
    place.offer(
        "flaky",
        LATER,
        "idempotent = true\nretry = { max_attempts = 2, delay = '1ms' }\nfallback.payload = 0",
    );
    place.write(
        "home/config.toml",
        format!("serve.otlp = 'http://{}'", collector.address()),
    );
    let server = place.serve(&["skills"]);
    let mut events = server.connect();
    assert!(
        events
            .ask(&server.request("GET /events", &[], ""))
            .head
            .contains("text/event-stream")
    );
    let result = server
        .call(
            "flaky",
            json!({}),
            &["traceparent: 00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"],
        )
        .json;
    let id = result["execution_id"].as_str().unwrap();
    for unknown in ["a", "b"] {
        server.call(unknown, json!({}), &[]);
    }
    let metrics = [
        r#"sandbox_calls_total{skill_id="flaky",status="temp_failure"} 1"#,
        r#"sandbox_call_duration_seconds_count{skill_id="flaky"} 1"#,
        r#"sandbox_retries_total{attempt="2",skill_id="flaky"} 1"#,
        r#"sandbox_fallbacks_total{skill_id="flaky",tier="static"} 1"#,
        r#"sandbox_skill_healthy{skill_id="flaky"} 1"#,
        r#"sandbox_refusals_total{code="SKILL_NOT_FOUND"} 2"#,
    ];
    assert_holds(server.get("/metrics", &[]).text, &metrics);
    assert_holds(
        events.until(id),
        &[&format!("id: {}2\nevent: call\ndata: {{", place.chain())],
    );
    let mut resumed = server.connect();
    resumed.ask(&server.request(
        "GET /events",
        &[&format!("Last-Event-ID: {}2", place.chain())],
        "",
    ));
    assert!(!resumed.until("\"skill_id\":\"b\"").contains(id));
    eventually(|| {
        server
            .logged("call")
            .first()
            .is_some_and(|line| line["execution_id"] == id)
    });
    eventually(|| !collector.requests().is_empty());
    assert!(collector.requests()[0].starts_with("POST /v1/traces "));
    let span = &bodies(&collector)[0]["resourceSpans"][0]["scopeSpans"][0]["spans"][0];
    assert_eq!(
        [
            &span["traceId"],
            &span["parentSpanId"],
            &span["status"]["message"]
        ],
        [
            &result["trace_id"],
            &json!("b7ad6b7169203331"),
            &json!("LATER")
        ]
    );
}

#[test]
fn probes_find_a_skill_out_and_heal_it_with_no_caller_and_the_webhook_hears() {
    let place = Fixture::empty();
    let hook = Server::hello();
    place.write("p.toml", "extends = 'default'\nhealth = { wait = '10ms', max_wait = '10ms' }\nrecovery.min_probe_every = '1ms'");
    place.publish(
        "1.0.0",
        &format!("test -e $RUNS && echo 1 && exit; {LATER}"),
        "health = { probe = {}, every = '1ms' }",
        &["--policy", "p.toml"],
    );
    place.write(
        "home/config.toml",
        format!("serve.webhook = 'http://{}/hook'", hook.address()),
    );
    let server = place.serve(&[]);
    let becomes =
        |health: &str| eventually(|| server.get("/skills", &[]).json[0]["health"] == health);
    becomes("unhealthy");
    eventually(|| !hook.requests().is_empty());
    place.write("shared/runs", "");
    becomes("healthy");
    assert_eq!(
        (
            each(&bodies(&hook), "alert"),
            place.audit(&["--kind", "call"]).len()
        ),
        (json!(["unhealthy"]), 0)
    );
}

#[test]
fn a_breach_alerts_and_sends_the_calls_to_the_standby() {
    let place = Fixture::empty();
    let hook = Server::hello();
    place.publish("1.0.0", "echo 2", "id = spare", &[]);
    place.publish(
        "1.0.0",
        &format!("grep -q fine && echo 1 && exit; {LATER}"),
        "permissions = ['pay']\nsla.availability = '99%'",
        &[],
    );
    place.write(
        "home/config.toml",
        format!(
            "serve.webhook = 'http://{}'\nskills.'{ID}'.standby = 'spare'",
            hook.address()
        ),
    );
    let server = place.serve(&[]);
    server.call(ID, json!("fine"), &["Idempotency-Key: k"]);
    for _ in 0..9 {
        assert_eq!(server.call(ID, json!({}), &[]).outcome(), (200, "LATER"));
    }
    eventually(|| !hook.requests().is_empty());
    assert_holds(
        &bodies(&hook)[0]["text"],
        &["answered 10.0% of 10 calls", "go to spare"],
    );
    let result = server.call(ID, json!({}), &[]).json;
    assert_eq!(
        [
            &result["payload"],
            &result["skill_id"],
            &result["standby_for"]
        ],
        [&json!(2), &json!("spare"), &json!(ID)]
    );
    assert_eq!(
        server.call(ID, json!("fine"), &["Idempotency-Key: k"]).json["payload"],
        1
    );
    assert_eq!(
        server
            .call(ID, json!({}), &[&place.bearer("agent", "read_only")])
            .status,
        403
    );
    assert_eq!(
        server.call("test.skill@1.0.0", json!({}), &[]).outcome(),
        (200, "LATER")
    );
    assert_eq!(
        server.get("/metrics/test.skill", &[]).json["in_breach"],
        true
    );

    place.write(
        "home/config.toml",
        format!("skills.'{ID}' = {{ standby = 'spare', sla.window = '1ms' }}"),
    );
    eventually(|| server.call(ID, json!("fine"), &[]).json["payload"] == 1);
}

#[test]
fn a_store_error_leaves_no_standby_in_place_and_loses_no_record() {
    needs!("sqlite");
    let place = Fixture::empty();
    place.publish("1.0.0", "echo 2", "id = spare", &[]);
    let ids = ["one", "two"];
    for id in ids {
        let script = format!("grep -q fine && echo 1 && exit; {LATER}");
        place.offer(id, &script, "");
    }
    let configure = |window: &str| {
        let sla = format!("{{ availability = '99%', window = '{window}' }}");
        let lines = ids.map(|id| format!("skills.{id} = {{ standby = 'spare', sla = {sla} }}\n"));
        place.write("home/config.toml", lines.concat());
    };
    configure("1h");
    let server = place.serve(&["skills"]);
    let payloads = || ids.map(|id| server.call(id, json!("fine"), &[]).json["payload"].take());
    let recorded = |kind| place.audit(&["--kind", kind]).len();
    for id in ids.repeat(10) {
        server.call(id, json!({}), &[]);
    }
    eventually(|| payloads() == [2, 2] && recorded("sla_breach") == 2);

    place.sql(
        "CREATE TRIGGER refuse BEFORE INSERT ON audit WHEN NEW.body ->> 'kind' = 'sla_restored'
         BEGIN SELECT RAISE(ABORT, 'refused'); END",
    );
    configure("1ms");
    eventually(|| payloads() == [1, 1]);
    assert_eq!(recorded("sla_restored"), 0);
    place.sql("DROP TRIGGER refuse");
    eventually(|| recorded("sla_restored") == 2);
}

#[test]
fn show_suggests_a_timeout_from_the_recorded_calls() {
    needs!("sqlite");
    let place = Fixture::with_versions(&["1.0.0"]);
    let server = place.serve(&[]);
    for _ in 0..20 {
        assert_eq!(place.json(&["show", ID]).get("suggested_timeout_ms"), None);
        server.call(ID, json!({}), &[]);
    }
    place.sql("UPDATE audit SET body = json_replace(body, '$.duration_ms', 1200)");
    assert_holds(
        place.says(&["show", ID], 0),
        &["4s, from its recorded calls"],
    );
}
