//! Advice that a model, or its user, can follow.

use serde_json::json;

use super::{Session, notes, text};
use crate::support::server::Server;
use crate::support::{Fixture, assert_holds};

/// A bash script that asks the skill's proxy for a page, and prints nothing.
pub fn get_through_proxy(address: &str) -> String {
    format!(
        r"exec 3<>/dev/tcp/127.0.0.1/${{HTTP_PROXY##*:}}
        printf 'GET http://{address}/ HTTP/1.1\r\nHost: {address}\r\n\r\n' >&3; read -r <&3"
    )
}

#[test]
fn advice_names_no_flag_that_the_server_lacks_or_was_given() {
    let place = Fixture::empty();
    place.offer("open", "cat /data/report.csv", "input.files = ['table']");
    place.offer("import", "absent-program", "");
    place.offer("slow", "sleep 25", "limits.timeout = '50ms'");
    place.offer(
        "own",
        r#"echo '{"error": {"code": "NO", "suggestion": "Pass --file."}}'; exit 1"#,
        "",
    );
    place.write("prefix/bin/tool", "");

    let mut session = Session::start(&place, &["--timeout", "20s"], json!({}));
    for (id, input, advice) in [
        ("open", json!({}), "Pass one in"),
        (
            "open",
            json!({"table": "/data/report.csv"}),
            "takes no path",
        ),
        ("slow", json!({}), "limits.timeout in its manifest"),
    ] {
        let answer = session.call(id, input);
        assert!(
            text(&answer).contains(advice) && !text(&answer).contains("--"),
            "{answer}"
        );
    }
    assert_holds(session.call("own", json!({})), &["Pass --file."]);
    assert_holds(
        session.call("import", json!({})),
        &["start this server with --runtime"],
    );

    let mut session = Session::start(&place, &["--runtime", "prefix"], json!({}));
    let answer = session.call("import", json!({"other": 1}));
    assert!(
        text(&answer).contains("in the runtime") && !text(&answer).contains("--"),
        "{answer}"
    );

    let answer = place
        .serve(&["skills"])
        .call("open", json!({"other": 1}), &[])
        .text;
    assert!(
        answer.contains("/in/NAME") && !answer.contains("--"),
        "{answer}"
    );
}

#[test]
fn a_refused_host_reaches_the_model_though_the_skill_succeeds() {
    let [granted, other] = [Server::hello(), Server::hello()];
    let place = Fixture::empty();
    place.write("skills/fetch/get.sh", get_through_proxy(&other.address()));
    place.offer(
        "fetch",
        "bash get.sh; echo {}",
        &format!("needs.hosts = ['{}']", granted.address()),
    );
    let mut session = Session::start(&place, &["--allow-host", &granted.address()], json!({}));
    let answer = session.call("fetch", json!({}));
    assert_eq!(
        (&answer["isError"], other.connections()),
        (&json!(false), 0)
    );
    for notes in [
        &notes(&answer),
        &answer["structuredContent"]["sandbox/notes"],
    ] {
        assert_eq!(notes["denied"][0]["name"], other.address());
        assert_holds(
            &notes["advice"],
            &[&format!("--allow-host {}", other.address())],
        );
    }
}
