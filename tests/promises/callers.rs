//! Who a server believes, and what each caller sees.

use std::os::unix::fs::PermissionsExt;
use std::time::SystemTime;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use ring::rand::SystemRandom;
use ring::signature::{Ed25519KeyPair, KeyPair};
use serde_json::{Value, json};

use crate::support::registry::{ID, each};
use crate::support::server::{Server, response};
use crate::support::{Fixture, assert_holds};

const STRANGER: &str = "Authorization: none";

#[test]
fn it_needs_a_token_and_makes_the_first_once() {
    let place = Fixture::with_versions(&["1.0.0"]);
    let server = place.serve(&[]);
    assert!(server.url.starts_with("http://127.0.0.1:"));
    assert_eq!(
        std::fs::metadata(place.path("home/token"))
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o600
    );
    for path in [
        "/skills",
        "/skills/test.skill",
        "/metrics",
        "/metrics/test.skill",
        "/calls",
        "/events",
        "/mcp",
    ] {
        let answer = server.get(path, &[STRANGER]);
        assert!(
            answer.status == 401 && answer.head.contains("www-authenticate: bearer"),
            "{path}"
        );
    }
    assert_eq!(
        ["/", "/healthz", "/openapi.json"].map(|path| server.get(path, &[STRANGER]).status),
        [200; 3]
    );
    assert_eq!(server.call(ID, json!({}), &[]).status, 200);
    for _ in 0..100 {
        assert_eq!(
            server
                .call(ID, json!({}), &["Authorization: Bearer wrong"])
                .status,
            401
        );
    }
    assert!((60..100).contains(&place.audit(&["--status", "UNAUTHENTICATED"]).len()));
    place.says(&["token", "revoke", "serve"], 0);
    assert_eq!(server.call(ID, json!({}), &[]).status, 401);
    drop(server);
    assert_eq!(place.serve(&[]).call(ID, json!({}), &[]).status, 401);
}

#[test]
fn without_auth_it_keeps_to_loopback_and_to_its_own_pages() {
    let place = Fixture::with_versions(&["1.0.0"]);
    // An address for documentation, which no host has.
    assert_holds(
        place.says(&["serve", "--no-auth", "--listen", "192.0.2.1:0"], 2),
        &["loopback only"],
    );
    let server = place.serve(&["--no-auth"]);
    for (header, status) in [
        (STRANGER, 200),
        ("Origin: http://localhost", 200),
        ("Origin: http://evil.test", 403),
        ("Host: evil.test", 403),
    ] {
        assert_eq!(
            server.call(ID, json!({}), &[header]).status,
            status,
            "{header}"
        );
    }
    assert_eq!(
        server
            .connect()
            .ask(&server.request("POST /mcp", &["Origin: null"], "{}"))
            .status,
        403
    );
}

#[test]
fn a_caller_sees_only_their_own_skills_and_records_and_no_crashs_log() {
    let place = Fixture::empty();
    place.offer("open", "echo private >&2; exit 9", "");
    place.offer("payroll", "echo 1", "permissions = ['hr']");
    let server = place.serve(&["skills"]);
    let agent = place.bearer("agent", "read_only");
    let mut events = server.connect();
    events.ask(&server.request("GET /events", &[&agent], ""));
    assert_eq!(server.call("payroll", json!({}), &[]).status, 200);
    let crashed = server.call("open", json!({}), &[&agent]);
    assert!(crashed.outcome() == (200, "EXECUTION_CRASHED") && !crashed.text.contains("private"));
    assert!(!events.until("EXECUTION_CRASHED").contains("payroll"));
    for path in ["/skills", "/metrics", "/calls"] {
        assert!(
            server.get(path, &[]).text.contains("payroll")
                && !server.get(path, &[&agent]).text.contains("payroll"),
            "{path}"
        );
    }
    assert_eq!(
        ["/skills/payroll", "/metrics/payroll"].map(|path| server.get(path, &[&agent]).status),
        [404; 2]
    );
    place.says(&["health", "reset", "open"], 0);
    assert_eq!(
        server.call("open", json!({}), &[]).json["stderr"],
        "private\n"
    );

    for context in [
        json!({"permissions": ["hr", "admin"], "force": true}),
        json!({"user_id": "serve"}),
    ] {
        assert_eq!(
            server
                .post(
                    &json!({"skill_id": "payroll", "context": context}).to_string(),
                    &[&agent]
                )
                .outcome(),
            (403, "PERMISSION_DENIED")
        );
    }
    place.says(&["token", "revoke", "agent"], 0);
    events.until("\r\n0\r\n");
}

#[test]
fn a_jwt_is_checked_against_the_operators_keys() {
    let [ours, theirs] = [(); 2].map(|()| {
        Ed25519KeyPair::from_pkcs8(
            Ed25519KeyPair::generate_pkcs8(&SystemRandom::new())
                .unwrap()
                .as_ref(),
        )
        .unwrap()
    });
    let public = BASE64.encode(ours.public_key());
    let keys = json!({"keys": [{"kty": "future"}, {"kty": "OKP", "crv": "Ed25519", "kid": "k", "x": public}, {"kty": "oct", "kid": "shared", "k": public}]});
    let issuer = Server::new(move |_| response("200 OK", &keys.to_string()));
    let place = Fixture::empty();
    place.publish("1.0.0", "echo 1", "permissions = ['read_only']", &[]);
    place.write(
        "home/config.toml",
        format!(
            "serve.jwt = {{ jwks = 'http://{}/', issuer = 'us', audience = 'sandbox' }}",
            issuer.address()
        ),
    );
    let server = place.serve(&[]);
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let status = |header: Value, change: Value, sign: &dyn Fn(&[u8]) -> Vec<u8>| {
        let mut claims = json!({"iss": "us", "aud": "sandbox", "sub": "ada", "exp": now + 600, "scope": "other read_write"});
        claims
            .as_object_mut()
            .unwrap()
            .extend(change.as_object().unwrap().clone());
        claims
            .as_object_mut()
            .unwrap()
            .retain(|_, value| !value.is_null());
        let message = [header, claims]
            .map(|part| BASE64.encode(part.to_string()))
            .join(".");
        server
            .call(
                ID,
                json!({}),
                &[&format!(
                    "Authorization: Bearer {message}.{}",
                    BASE64.encode(sign(message.as_bytes()))
                )],
            )
            .status
    };
    let usual = json!({"alg": "EdDSA", "kid": "k"});
    let signed = |message: &[u8]| ours.sign(message).as_ref().to_vec();
    assert_eq!(
        [
            json!({}),
            json!({"scope": ["read_only"], "exp": now as f64 + 600.5, "nbf": 0.5}),
            json!({"scope": "other"})
        ]
        .map(|change| status(usual.clone(), change, &signed)),
        [200, 200, 403]
    );
    for change in [
        json!({"exp": now - 600}),
        json!({"exp": null}),
        json!({"nbf": now + 600}),
        json!({"iss": "them"}),
        json!({"aud": "other"}),
        json!({"aud": null}),
        json!({"sub": null}),
    ] {
        assert_eq!(
            status(usual.clone(), change.clone(), &signed),
            401,
            "{change}"
        );
    }
    assert_eq!(
        status(usual, json!({}), &|message| theirs
            .sign(message)
            .as_ref()
            .into()),
        401
    );
    assert_eq!(
        status(
            json!({"alg": "none", "kid": "k"}),
            json!({}),
            &|_| Vec::new()
        ),
        401
    );
    let secret = ring::hmac::Key::new(ring::hmac::HMAC_SHA256, ours.public_key().as_ref());
    for id in ["k", "shared"] {
        assert_eq!(
            status(json!({"alg": "HS256", "kid": id}), json!({}), &|message| {
                ring::hmac::sign(&secret, message).as_ref().into()
            }),
            401
        );
    }
    assert_eq!(
        (
            each(&place.audit(&["--status", "success"]), "caller"),
            issuer.requests().len()
        ),
        (json!(["jwt:ada", "jwt:ada"]), 1)
    );
}

#[test]
fn an_mcp_session_is_its_callers_alone_and_they_have_only_so_many() {
    let place = Fixture::empty();
    let server = place.serve(&[]);
    let bob = place.bearer("bob", "read_only");
    let post = |headers: &[&str], body: &str| {
        let usual = [
            "Accept: application/json, text/event-stream",
            "Content-Type: application/json",
        ];
        server
            .connect()
            .ask(&server.request("POST /mcp", &[&usual, headers].concat(), body))
    };
    let hello = json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}});
    let begin = |headers: &[&str]| {
        let answer = post(
            headers,
            &json!({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello})
                .to_string(),
        );
        answer
            .head
            .lines()
            .find(|line| line.starts_with("mcp-session-id"))
            .unwrap()
            .to_owned()
    };
    let ours = begin(&[]);
    let his = begin(&[&bob]);
    let ping = r#"{"jsonrpc": "2.0", "id": 2, "method": "ping"}"#;
    assert_eq!(
        [
            post(&[&ours, &bob], ping).status,
            post(&[&his, &bob], ping).status
        ],
        [404, 200]
    );
    for _ in 0..64 {
        begin(&[&bob]);
    }
    assert_eq!(
        [
            post(&[&ours], ping).status,
            post(&[&his, &bob], ping).status
        ],
        [200, 404]
    );
    assert_eq!(
        post(
            &[&ours],
            &ping.replace('}', r#", "params": {"a": 1, "a": 2}}"#)
        )
        .status,
        400
    );
}
