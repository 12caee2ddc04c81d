//! `sandbox serve`: its routes, and the folders that it serves.

use std::fs;
use std::io::{BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};

use crate::support::http::Connection;
use crate::support::registry::{ID, each};
use crate::support::{Fixture, assert_holds, eventually};

#[test]
fn a_call_that_reached_its_skill_is_200_and_a_refusal_says_why() {
    let place = Fixture::empty();
    place.offer("echo", "cat", "input.schema.type = ['object', 'null']");
    place.offer("crash", "exit 9", "");
    place.offer("careful", "echo 1", "confirm = true");
    place.offer("greedy", "echo 1", "needs.env = ['A']");
    let server = place.serve(&["skills"]);
    let bodies = [
        (r#"{"skill_id": "echo"}"#, 200, "success"),
        (
            "\u{feff}{\"skill_id\": \"echo@0.0.0\",\r\n\"input_data\": null}",
            200,
            "success",
        ),
        (r#"{"skill_id": "crash"}"#, 200, "EXECUTION_CRASHED"),
        (r#"{"skill_id": "crash"}"#, 503, "SKILL_UNHEALTHY"),
        (r#"{"skill_id": "greedy"}"#, 503, "GRANT_REQUIRED"),
        (
            r#"{"skill_id": "echo", "input_data": 1}"#,
            422,
            "INVALID_INPUT",
        ),
        (
            r#"{"skill_id": "echo", "input_data": {"a": 1, "a": 2}}"#,
            422,
            "INVALID_INPUT",
        ),
        (r#"{"skill_id": "careful"}"#, 403, "CONFIRMATION_REQUIRED"),
        (
            r#"{"skill_id": "careful", "context": {"confirm": true}}"#,
            200,
            "success",
        ),
        (r#"{"skill_id": "./skills/echo"}"#, 404, "SKILL_NOT_FOUND"),
        (r#"{"skill_id": "echo@2"}"#, 404, "SKILL_NOT_FOUND"),
        (r#"{"skill_id": "echo", "input": {}}"#, 400, "BAD_REQUEST"),
        ("{", 400, "BAD_REQUEST"),
    ];
    let document = server.get("/openapi.json", &[]).json;
    let conforms = |path: &str, method: &str, value: &Value| {
        let mut schema = document["paths"][path][method]["responses"]["200"]["content"]["application/json"]["schema"].clone();
        schema["components"] = document["components"].clone();
        jsonschema::validate(&schema, value).unwrap();
        assert!(!jsonschema::is_valid(&schema, &json!({"skill_id": 1})));
    };
    for (body, status, code) in bodies {
        let answer = server.post(body, &[]);
        assert_eq!(answer.outcome(), (status, code), "{body}");
        assert_eq!(
            answer.head.contains("retry-after: "),
            code == "SKILL_UNHEALTHY"
        );
        conforms("/dispatch", "post", &answer.json);
    }
    assert_eq!(place.audit(&["--kind", "call"]).len(), bodies.len());
    for path in [
        "/skills",
        "/skills/{id}",
        "/metrics/{id}",
        "/calls",
        "/healthz",
    ] {
        conforms(
            path,
            "get",
            &server.get(&path.replace("{id}", "echo"), &[]).json,
        );
    }
    assert_eq!(
        server.get("/nowhere", &[]).outcome(),
        (404, "ROUTE_NOT_FOUND")
    );
    assert_holds(
        server
            .post(
                r#"{"skill_id": "echo", "input_data": {"n": [1E2, 12345678901234567890.10]}}"#,
                &[],
            )
            .text,
        &["[1E2,12345678901234567890.10]"],
    );
}

#[test]
fn the_headers_and_the_context_reach_the_pipeline() {
    let place = Fixture::with_versions(&["1.0.0"]);
    place.publish("1.1.0", r#"cat "$SKILL_CONTEXT""#, "", &[]);
    place.says(&["canary", ID, "1.1.0", "--percent", "0"], 0);
    let server = place.serve(&[]);
    let trace = "0af7651916cd43dd8448eb211c80319c";
    assert_eq!(server.call(ID, json!({}), &[]).json["payload"], "1.0.0");
    let body =
        json!({"skill_id": ID, "context": {"session_id": "s", "user_id": "ada"}}).to_string();
    let headers = [
        "X-Skill-Canary: true",
        "Idempotency-Key: k",
        &format!("traceparent: 00-{trace}-b7ad6b7169203331-01"),
    ];
    let seen = server.post(&body, &headers).json["payload"].take();
    assert_eq!(
        ["session_id", "user_id", "idempotency_key", "trace_id"].map(|key| &seen[key]),
        ["s", "ada", "k", trace]
    );
    assert_eq!(server.post(&body, &headers).json["deduplicated"], true);
}

#[test]
fn it_sees_publishes_and_edits_and_keeps_the_last_good_version() {
    let place = Fixture::empty();
    place.offer(ID, "echo 1", "");
    let server = place.serve(&["skills"]);
    let becomes = |id: &str, payload: Value| {
        eventually(|| server.call(id, json!({}), &[]).json["payload"] == payload)
    };
    becomes(ID, json!(1));
    place.offer(ID, "echo 2", "");
    becomes(ID, json!(2));
    place.offer(ID, "echo 3", "timout = 1");
    eventually(|| !server.logged("edit_ignored").is_empty());
    assert_holds(
        &server.logged("edit_ignored")[0]["message"],
        &["skill.toml:4", "timout"],
    );
    assert_eq!(server.call(ID, json!({}), &[]).json["payload"], 2);

    place.offer("new", "echo 4", "");
    becomes("new", json!(4));
    place.write(
        "skills/a/skill.toml",
        "id = 'new'\ncommand = ['echo', '666']",
    );
    eventually(|| !server.logged("not_served").is_empty());
    place.write(
        "home/config.toml",
        "# A change of the configuration loads each again.",
    );
    eventually(|| server.logged("not_served").len() == 3);
    becomes("new", json!(4));
    fs::remove_dir_all(place.path("skills/new")).unwrap();
    becomes("new", json!(666));

    place.publish("1.0.0", "echo 5", "", &[]);
    assert_eq!(server.call(ID, json!({}), &[]).json["payload"], 5);
    assert_eq!(
        each(
            server.get("/skills", &[]).json.as_array().unwrap(),
            "version"
        ),
        json!(["0.0.0", "1.0.0"])
    );
}

#[test]
fn it_serves_tls() {
    let place = Fixture::with_versions(&["1.0.0"]);
    let own = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    place.write("chain.pem", own.cert.pem());
    place.write("key.pem", own.signing_key.serialize_pem());
    assert_holds(
        place.says(
            &["serve", "--tls-cert", "chain.pem", "--tls-key", "chain.pem"],
            2,
        ),
        &["cannot use chain.pem for TLS"],
    );
    let server = place.serve(&["--tls-cert", "chain.pem", "--tls-key", "key.pem"]);
    let mut roots = rustls::RootCertStore::empty();
    roots
        .add(rustls::pki_types::CertificateDer::from_pem_file(place.path("chain.pem")).unwrap())
        .unwrap();
    let config = rustls::ClientConfig::builder_with_provider(crate::support::server::provider())
        .with_safe_default_protocol_versions()
        .unwrap();
    let session = rustls::ClientConnection::new(
        config
            .with_root_certificates(roots)
            .with_no_client_auth()
            .into(),
        "localhost".try_into().unwrap(),
    );
    let stream = rustls::StreamOwned::new(session.unwrap(), server.connect().0.into_inner());
    assert_eq!(
        Connection(BufReader::new(stream))
            .ask(&server.dispatch(ID, json!({}), &[]))
            .json["payload"],
        "1.0.0"
    );
}

#[test]
fn it_serves_a_socket_file_and_takes_over_only_a_dead_one() {
    let place = Fixture::with_versions(&["1.0.0"]);
    for _ in 0..2 {
        let server = place.serve(&["--listen", "unix:s.sock"]);
        let mut connection = Connection(BufReader::new(
            UnixStream::connect(place.path("s.sock")).unwrap(),
        ));
        assert_eq!(
            connection
                .ask(&server.dispatch(ID, json!({}), &["Host: any.test"]))
                .json["payload"],
            "1.0.0"
        );
        assert_eq!(
            fs::metadata(place.path("s.sock"))
                .unwrap()
                .permissions()
                .mode()
                & 0o777,
            0o600
        );
        assert_holds(
            place.says(&["serve", "--listen", "unix:s.sock"], 2),
            &["cannot listen"],
        );
    }
}

#[test]
fn a_slow_or_oversized_request_is_cut_off() {
    let place = Fixture::empty();
    place.write("home/config.toml", "serve.request_timeout = '1s'");
    let server = place.serve(&[]);
    let mut half_head = server.connect();
    let mut half_body = server.connect();
    half_head.send("POST /dispatch HTTP/1.1\r\nHost: local");
    half_body.send(&server.request("POST /dispatch", &["Content-Length: 9"], "{"));
    assert_eq!(
        server.post("", &["Content-Length: 20000000"]).outcome(),
        (413, "REQUEST_TOO_LARGE")
    );
    assert_holds(half_body.answer().text, &["came too slowly"]);
    half_head.0.read_to_end(&mut Vec::new()).unwrap();

    let size = (16 << 20) + (64 << 10) + 1;
    place.write("home/config.toml", "");
    eventually(|| !server.logged("reloaded").is_empty());
    let chunked = server
        .request("POST /dispatch", &["Transfer-Encoding: chunked"], "")
        .replace("Content-Length: 0\r\n", "");
    assert_eq!(
        server
            .connect()
            .ask(&format!("{chunked}{size:x}\r\n{}", " ".repeat(size)))
            .status,
        413
    );
}
