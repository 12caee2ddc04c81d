//! The operator's clients: a skill uses a credential, and never sees it.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Barrier};
use std::time::Duration;

use sandbox::Sandbox;
use serde_json::json;

use crate::support::server::{Server, request, response};
use crate::support::{Fixture, Reply, assert_holds, layers, needs};

const KEY: &str = "s3cret-key";
const CRM: [&str; 2] = ["--allow-client", "crm"];
const BEARER: &str = "headers.Authorization = 'Bearer {{KEY}}'";

/// A skill that talks to the client `crm`, which has `url` and `rest`.
fn skill_for(url: &str, rest: &str) -> Fixture {
    let skill = Fixture::talker("SKILL_CLIENT_CRM", "needs.clients = ['crm']");
    let key = skill.write("keys/crm", format!("{KEY}\n"));
    skill.write(
        "home/config.toml",
        format!("secrets.KEY.file = {key:?}\n[clients.crm]\nurl = {url:?}\n{rest}"),
    );
    skill
}

fn plain(server: &Server, rest: &str) -> Fixture {
    skill_for(&format!("http://{}/v1", server.address()), rest)
}

fn ask(skill: &Fixture, text: &str) -> Reply {
    let reply = skill.call(json!({"say": text}), &CRM);
    assert_never_had_the_key(&reply);
    reply
}

/// A payload is masked too, so only the warning shows that the key reached the skill.
fn assert_never_had_the_key(reply: &Reply) {
    assert!(!reply.stdout.contains("was masked"), "{reply:?}");
}

/// The status of each answer to these requests, all in one call and each on a connection of its own.
fn statuses(skill: &Fixture, lines: &[&str]) -> (Vec<u16>, Reply) {
    let script = r#"for line; do printf '%s HTTP/1.1\r\n\r\n' "$line" | ./probe talk SKILL_CLIENT_CRM | head -1 | cut -d' ' -f2; done"#;
    skill.set(
        &[&["sh", "-c", script, "sh"], lines].concat(),
        "output.format = 'text'\nlimits.timeout = '60s'",
    );
    let reply = skill.exec(&CRM);
    (
        reply
            .text()
            .lines()
            .map(|status| status.parse().unwrap())
            .collect(),
        reply,
    )
}

#[test]
fn a_credential_that_is_written_out_is_masked_in_an_echo() {
    needs!("namespaces_or_landlock");
    let server = Server::new(|request| response("200 OK", request));
    let written = "headers.Authorization = 'Bearer hunter22'\nheaders.X-Api-Key = 'hunter33'\nquery.region = 'eu-north'";
    let reply = ask(&plain(&server, written), &request("GET /", &[]));
    assert_holds(&server.requests()[0], &["hunter22", "hunter33"]);
    assert!(
        reply.text().contains("eu-north") && !reply.text().contains("hunter"),
        "{reply:?}"
    );
}

#[test]
fn the_server_gets_the_credential_and_the_skill_does_not() {
    needs!("namespaces_or_landlock");
    let server = Server::new(|request| {
        response(
            &format!("200 OK\r\nX-Echo: {}", request.lines().next().unwrap()),
            request,
        )
    });
    let skill = plain(&server, &format!("{BEARER}\nquery.key = '{{{{KEY}}}}'"));
    skill
        .exec(&[])
        .fails("GRANT_REQUIRED", "--allow-client crm");
    let post = request(
        "POST /a?key=mine&b=%20",
        &[
            "Host: other.test",
            "Authorization: mine",
            "Content-Length: 4",
        ],
    ) + "body";
    let reply = ask(&skill, &post);
    let seen = &server.requests()[0];
    assert_holds(
        seen,
        &[
            &format!("POST /v1/a?b=%20&key={KEY} "),
            &format!("Bearer {KEY}\r"),
            &server.address(),
            "\r\n\r\nbody",
        ],
    );
    assert!(
        !seen.contains("mine") && !seen.contains("other.test"),
        "{seen}"
    );
    assert!(
        reply.text().contains("Bearer **********") && !reply.stdout.contains(KEY),
        "{reply:?}"
    );

    let search = format!(
        r#"env; cat "$SKILL_CONTEXT" /proc/*/environ /proc/*/cmdline {} {}; grep -r . . "$HOME/.." "$TMPDIR"; :"#,
        skill.text_path("keys/crm"),
        skill.text_path("home/config.toml")
    );
    skill.set(&["sh", "-c", &search], "output.format = 'text'");
    let found = Reply::from(skill.exec_command(&CRM).env("KEY", KEY).output().unwrap());
    assert_never_had_the_key(&found);
    assert!(
        found.text().contains("SKILL_CLIENT_CRM=http://127.0.0.1:") && !found.text().contains(KEY)
    );
    skill
        .exec(&["--allow-read", "keys"])
        .fails("INVALID_CONFIG", "holds a secret");
}

#[test]
fn the_servers_certificate_is_verified() {
    needs!("namespaces_or_landlock");
    let server = Server::secure();
    let stranger = Server::secure();
    let place = Fixture::empty();
    let through = |host: &str, authority: &str| {
        let ca = place.write("ca.pem", authority);
        ask(
            &skill_for(
                &format!("https://{host}:{}", server.port),
                &format!("{BEARER}\nca = {ca:?}"),
            ),
            &request("GET /", &[]),
        )
    };
    for refused in [
        through("localhost", &stranger.authority),
        through("127.0.0.1", &server.authority),
    ] {
        assert!(refused.text().starts_with("HTTP/1.1 502"), "{refused:?}");
        assert_holds(
            &refused.json["warnings"],
            &["the client crm", "certificate"],
        );
    }
    assert_eq!(server.requests().len(), 0);
    assert!(
        through("localhost", &server.authority)
            .text()
            .ends_with("hello")
    );
}

#[test]
fn the_credential_goes_to_no_other_origin() {
    needs!("namespaces_or_landlock");
    let other = Server::hello();
    let elsewhere = format!("http://{}/x", other.address());
    let target = elsewhere.clone();
    let server = Server::new(move |request| {
        response(
            &format!(
                "302 Found\r\nLocation: {}",
                if request.contains("/away") {
                    &target
                } else {
                    "/v1/moved?a"
                }
            ),
            "",
        )
    });
    let skill = plain(&server, BEARER);
    assert_holds(
        ask(&skill, &request("GET /away", &[])).text(),
        &["302", &elsewhere],
    );
    let near = ask(&skill, &request("GET /near", &[]));
    assert_holds(near.text(), &["302", ": /moved?a\r"]);
    assert_eq!(near.text().matches("moved").count(), 1);
    for target in [
        elsewhere,
        format!("//{}/x", other.address()),
        format!("/@{}", other.address()),
    ] {
        ask(
            &skill,
            &request(
                &format!("GET {target}"),
                &[&format!("Host: {}", other.address())],
            ),
        );
    }
    assert_eq!((server.requests().len(), other.connections()), (5, 0));
}

#[test]
fn method_and_path_rules_hold() {
    needs!("namespaces_or_landlock");
    let server = Server::hello();
    let skill = plain(&server, "methods = ['get']\npaths = ['/contacts/*']");
    let (statuses, reply) = statuses(
        &skill,
        &[
            "GET /contacts/7",
            "DELETE /contacts/7",
            "GET /admin",
            "GET /contacts/%2e%2e/admin",
        ],
    );
    assert_eq!(
        (statuses, server.requests().len()),
        (vec![200, 403, 403, 403], 1)
    );
    assert_eq!(
        reply.json["denied"][0],
        json!({"kind": "client", "name": "crm DELETE /contacts/7"})
    );
}

#[test]
fn connections_are_pooled_and_the_rate_holds() {
    needs!("namespaces_or_landlock");
    let server = Server::hello();
    assert_eq!(
        statuses(&plain(&server, "rate = '3/h'"), &["GET /"; 4]).0,
        [200, 200, 200, 429]
    );
    assert_eq!((server.requests().len(), server.connections()), (3, 1));
}

#[test]
fn no_request_is_sent_twice_and_the_breaker_opens() {
    needs!("namespaces_or_landlock");
    let server = Server::new(|request| match request.split(' ').nth(1) {
        Some("/v1/ok") => response("200 OK", ""),
        Some("/v1/broken") => response("500 Oops", ""),
        Some("/v1/slow") => (std::thread::sleep(Duration::from_secs(20)), String::new()).1,
        _ => String::new(),
    });
    let skill = plain(
        &server,
        "timeout = '2s'\nbreaker = { failures = 3, wait = '1h' }",
    );
    let (statuses, reply) = statuses(
        &skill,
        &[
            "GET /ok",
            "GET /dropped",
            "GET /slow",
            "GET /broken",
            "GET /ok",
        ],
    );
    assert_eq!(
        (statuses, server.requests().len()),
        (vec![200, 502, 504, 500, 503], 4)
    );
    assert_holds(&reply.json["denied"], &["breaker is open"]);
}

#[test]
fn a_slow_server_times_out_before_the_call_does() {
    needs!("namespaces_or_landlock");
    let server = Server::new(|_| (std::thread::sleep(Duration::from_secs(20)), String::new()).1);
    let reply = plain(&server, "").call(
        json!({"say": request("GET /", &[])}),
        &[&CRM[..], &["--timeout", "4s"]].concat(),
    );
    assert!(reply.text().starts_with("HTTP/1.1 504"), "{reply:?}");
}

#[test]
fn an_oauth_token_is_fetched_once_and_renewed_when_it_expires_or_is_refused() {
    needs!("namespaces_or_landlock");
    let issued = AtomicUsize::new(0);
    let issuer = Server::new(move |_| {
        let number = issued.fetch_add(1, Ordering::SeqCst);
        response(
            "200 OK",
            &json!({"access_token": format!("token-{number}"), "expires_in": 3600 * number})
                .to_string(),
        )
    });
    let server = Server::new(|request| {
        response(
            if request.contains("/revoke") {
                "401 No"
            } else {
                "200 OK"
            },
            "",
        )
    });
    let oauth = format!(
        "oauth = {{ token_url = 'http://{}/t', client_id = 'me', client_secret = '{{{{KEY}}}}', scope = 'a b' }}",
        issuer.address()
    );
    assert_eq!(
        statuses(
            &plain(&server, &oauth),
            &["GET /", "GET /", "GET /revoke", "GET /"]
        )
        .0,
        [200, 200, 401, 200]
    );
    let tokens: Vec<_> = server
        .requests()
        .iter()
        .map(|request| request.split("token-").nth(1).unwrap()[..1].to_owned())
        .collect();
    assert_eq!(tokens, ["0", "1", "1", "2"]);
    assert_holds(
        &issuer.requests()[0],
        &[
            "POST /t ",
            "Basic bWU6czNjcmV0LWtleQ==",
            "grant_type=client_credentials&scope=a+b",
        ],
    );
}

#[test]
fn a_client_works_through_the_proxy_too() {
    needs!("namespaces_or_landlock");
    let server = Server::hello();
    let granted = Server::hello();
    let skill = plain(&server, BEARER);
    let script = r#"printf 'GET %s/a HTTP/1.1\r\n\r\n' "$SKILL_CLIENT_CRM" | ./probe talk HTTP_PROXY
        printf 'CONNECT %s HTTP/1.1\r\n\r\nGET /b HTTP/1.1\r\n\r\n' "${SKILL_CLIENT_CRM#*//}" | ./probe talk HTTP_PROXY"#;
    skill.set(&["sh", "-c", script], "output.format = 'text'");
    assert_eq!(
        skill
            .exec(&[&CRM[..], &["--allow-host", &granted.address()]].concat())
            .text()
            .matches("hello")
            .count(),
        2
    );
    assert!(
        server
            .requests()
            .iter()
            .all(|request| request.contains(KEY))
    );
}

#[test]
fn one_call_cannot_use_anothers_client() {
    needs!("namespaces_or_landlock");
    let both = Arc::new(Barrier::new(2));
    let held = both.clone();
    let server = Server::new(move |_| (held.wait(), held.wait(), response("200 OK", "hello")).2);
    let owner = plain(&server, BEARER);
    let get = json!({"say": request("GET /", &[])});
    let call = owner
        .exec_command(&[&CRM[..], &["--timeout", "60s", "--input", &get.to_string()]].concat())
        .spawn()
        .unwrap();
    both.wait();
    // Each call finds its first egress port at this port.
    let thief = Fixture::talker("61080", "");
    let own = Server::hello();
    let tries = [
        thief.call(get.clone(), &[]),
        thief.call(get, &["--allow-host", &own.address()]),
    ];
    both.wait();
    assert!(
        Reply::from(call.wait_with_output().unwrap())
            .text()
            .ends_with("hello")
    );
    assert!(
        tries[0].text().contains("errno") && tries[1].text().contains("400"),
        "{tries:?}"
    );
    assert_eq!(server.requests().len(), 1);
}

#[tokio::test]
async fn calls_share_a_pool_and_see_a_new_secret_at_once() {
    needs!("namespaces_or_landlock");
    let server = Server::hello();
    let fixture = plain(&server, BEARER);
    let sandbox = Sandbox::with_home(fixture.path("home"));
    let skill = sandbox
        .load(fixture.path("skill"), &layers::grants().allow_client("crm"))
        .unwrap();
    for (number, key) in ["first", "second", "third"].into_iter().enumerate() {
        fixture.write("keys/crm", key);
        let result = sandbox
            .call(&skill, json!({"say": request("GET /", &[])}))
            .await;
        assert!(
            server
                .requests()
                .get(number)
                .is_some_and(|request| request.contains(key)),
            "{result:?}"
        );
    }
    assert_eq!(server.connections(), 1);
}

#[test]
fn a_missing_or_broken_client_is_named_and_no_error_quotes_a_credential() {
    let skill = Fixture::sh("echo 1", "needs.clients = ['crm']");
    assert_holds(
        skill.says(&["check", "./skill"], 0),
        &["the client crm is missing from config.toml"],
    );
    let cases = [
        ("[clients.crn]\ntcp = 'a:1'", "did you mean \"crn\"?"),
        (
            "[clients.crm]\nurl = 'https://a'\nheaders.A = '{{UNSET}}'",
            "cannot read the secret UNSET",
        ),
        (
            "[clients.crm]\nurl = 'https://me:hunter2@a'",
            "config.toml:2: a url cannot hold a password",
        ),
        (
            "[clients.crm]\nurl = 'https://a'\nheaders.A = hunter2",
            "config.toml:3",
        ),
        (
            "[clients.crm]\nurl = 'https://a'\nheaders = 'A: hunter2'",
            "config.toml:3: this must be a map",
        ),
        (
            "[clients.crm]\nurl = 'https://a'\nheaders.A = '${hunter2}'",
            "a secret is written {{NAME}}",
        ),
        (
            "[clients.crm]\ntcp = 'a:1'\nrate = '1/s'",
            "can have no other key",
        ),
    ];
    for (config, words) in cases {
        skill.write("home/config.toml", config);
        let reply = skill.exec(&CRM);
        reply.fails("INVALID_CONFIG", words);
        assert!(!reply.stdout.contains("hunter2"), "{reply:?}");
    }
}

#[test]
fn a_redirect_does_not_inherit_a_credential_in_the_query() {
    needs!("namespaces_or_landlock");
    let server = Server::new(|_| response("302 Found\r\nLocation: #top", ""));
    let reply = ask(
        &plain(&server, "query.key = 'literal'"),
        &request("GET /a", &[]),
    );
    assert_holds(reply.text(), &[": /a#top\r"]);
}

#[test]
fn a_body_over_the_limit_is_not_sent_and_one_that_breaks_off_is_reported() {
    needs!("namespaces_or_landlock");
    let server = Server::new(|_| "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf".into());
    let skill = plain(&server, "timeout = '1s'");
    let post = request("POST /", &["Content-Length: 2000"]) + &"x".repeat(2000);
    let reply = skill.call(
        json!({"say": post}),
        &[&CRM[..], &["--memory", "32MiB", "--connections", "32768"]].concat(),
    );
    assert_holds(reply.text(), &["413", "1KiB at most"]);
    assert_eq!(server.connections(), 0);
    assert_holds(
        &ask(&skill, &post).json["warnings"],
        &["cannot read all of the client crm's answer"],
    );
}
