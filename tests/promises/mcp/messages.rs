//! Requests that are not well formed. Each gets an answer, with its id.

use std::io::{BufRead, Write};

use serde_json::{Value, json};

use super::Session;
use crate::support::{Fixture, Reply, assert_holds, feed};

/// Values that no front end accepts in an input.
fn bad_values() -> [Vec<u8>; 7] {
    [
        br#""\ud83d""#.to_vec(),
        b"NaN".to_vec(),
        ["[".repeat(5000), "]".repeat(5000)].concat().into(),
        br#"{"a": 1, "a": 2}"#.to_vec(),
        b"\"\xff\"".to_vec(),
        b"1e99999".to_vec(),
        br#"{"$serde_json::private::RawValue": 1, "b": tru}"#.to_vec(),
    ]
}

fn input(value: &[u8]) -> Vec<u8> {
    [br#"{"t": "#, value, b"}"].concat()
}

/// The id comes last, as the TypeScript SDK writes it.
fn call(tool: &str, arguments: &[u8]) -> Vec<u8> {
    let start = format!(r#"{{"method": "tools/call", "params": {{"name": "{tool}", "arguments": "#);
    [
        start.as_bytes(),
        arguments,
        br#"}, "jsonrpc": "2.0", "id": 7}"#,
    ]
    .concat()
}

fn exec(place: &Fixture, input: &[u8]) -> Reply {
    feed(&mut place.sandbox(&["exec", "skills/echo"]), input).into()
}

/// The call's error, from the answer to a request with the id 7.
#[track_caller]
fn error_in(answer: &Value) -> Value {
    assert_eq!(answer["id"], 7, "{answer}");
    let text = answer["result"]["content"][0]["text"].as_str();
    text.unwrap().parse::<Value>().unwrap()["error"].take()
}

impl Session {
    fn ask_raw(&mut self, line: &[u8]) -> Value {
        let stdin = self.child.stdin.as_mut().unwrap();
        stdin.write_all(&[line, b"\n"].concat()).unwrap();
        self.next()
    }
}

#[test]
fn a_bad_input_gets_the_answer_that_exec_gives() {
    let place = Fixture::empty();
    place.offer("echo", "cat", "");
    place.offer("list", "cat", "input.schema.type = 'array'");
    let mut session = Session::start(&place, &[], json!({}));
    let mut searching = Session::start(&place, &["--search"], json!({}));
    for value in bad_values() {
        let input = input(&value);
        let expected = exec(&place, &input).fails("INVALID_INPUT", "").clone();
        let wrapped = [br#"{"input": "#, &input[..], b"}"].concat();
        let by_id = [br#"{"skill_id": "echo", "input": "#, &input[..], b"}"].concat();
        assert_eq!(error_in(&session.ask_raw(&call("echo", &input))), expected);
        assert_eq!(
            error_in(&session.ask_raw(&call("list", &wrapped))),
            expected
        );
        assert_eq!(
            error_in(&searching.ask_raw(&call("call_skill", &by_id))),
            expected
        );
        let searched = searching.ask_raw(&call("search_skills", &input));
        assert_eq!(error_in(&searched)["code"], "BAD_REQUEST");
    }
    assert_eq!(
        place.audit(&["--status", "INVALID_INPUT"]).len(),
        4 * bad_values().len()
    );

    let good = input(b"[1E5, 1.0]");
    assert_eq!(
        session.ask_raw(&call("echo", &good))["result"]["_meta"]["sandbox/result"]["input_hash"],
        exec(&place, &good).json["input_hash"]
    );
}

#[test]
fn a_request_that_cannot_be_read_gets_an_error_with_its_id() {
    let place = Fixture::empty();
    place.offer("echo", "cat", "");
    let mut session = Session::start(&place, &[], json!({}));
    let mut refusal = |line: &[u8]| {
        let answer = session.ask_raw(line);
        json!([answer["id"], answer["error"]["code"]])
    };
    for value in bad_values() {
        let line = [
            br#"{"method": "ping", "params": "#,
            &input(&value)[..],
            br#", "id": "a"}"#,
        ];
        assert_eq!(refusal(&line.concat()), json!(["a", -32700]));
    }
    let others = [
        (
            r#"{"id": 1, "method": "tools/call", "params": {"na"#,
            json!([1, -32700]),
        ),
        ("hello", json!([null, -32700])),
        (r#"{"id": 2, "method": "ping"}"#, json!([2, -32600])),
        (
            r#"{"jsonrpc": "2.0", "id": 2.5, "method": "ping"}"#,
            json!([2.5, -32600]),
        ),
        (
            r#"{"jsonrpc": "2.0", "id": null, "method": "ping"}"#,
            json!([null, -32600]),
        ),
        (
            r#"[{"jsonrpc": "2.0", "id": 3, "method": "ping"}]"#,
            json!([null, -32600]),
        ),
    ];
    for (line, expected) in others {
        assert_eq!(refusal(line.as_bytes()), expected, "{line}");
    }
    assert_eq!(
        refusal(&call("echo", b"{}, \"arguments\": {}")),
        json!([7, -32700])
    );
    let enormous = input(format!("\"{}\"", "x".repeat(33 << 20)).as_bytes());
    assert_eq!(refusal(&call("echo", &enormous)), json!([7, -32600]));
    assert_eq!(
        session.call("echo", json!({"n": 1}))["structuredContent"]["n"],
        1
    );
}

#[test]
fn a_confirmation_that_cannot_be_read_is_a_no() {
    let place = Fixture::empty();
    place.offer("pay", "echo 1", "confirm = true");
    let mut session = Session::start(&place, &[], json!({"elicitation": {}}));
    let id = session.ask_raw(&call("pay", b"{}"))["id"].take();
    let answer =
        session.ask_raw(format!(r#"{{"jsonrpc": "2.0", "id": {id}, "result": NaN}}"#).as_bytes());
    assert_eq!(error_in(&answer)["code"], "CONFIRMATION_REQUIRED");
}

#[test]
fn over_http_the_answers_are_the_same() {
    let place = Fixture::empty();
    place.offer("echo", "cat", "");
    let server = place.serve(&["skills"]);
    let post = |session: &[&str], body: &[u8]| {
        let length = format!("Content-Length: {}", body.len());
        let usual = [
            "Accept: application/json, text/event-stream",
            "Content-Type: application/json",
            &length,
        ];
        let mut connection = server.connect();
        connection.send(&server.request("POST /mcp", &[&usual, session].concat(), ""));
        connection.0.get_mut().write_all(body).unwrap();
        (connection.answer(), connection)
    };
    let hello = json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}});
    let hello = json!({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello});
    let (begun, _) = post(&[], hello.to_string().as_bytes());
    let session = Vec::from_iter(
        begun
            .head
            .lines()
            .filter(|line| line.starts_with("mcp-session-id")),
    );
    for value in bad_values() {
        let input = input(&value);
        let (_, stream) = post(&session, &call("echo", &input));
        let mut lines = stream.0.lines().map(Result::unwrap);
        let answer = lines.find_map(|line| line.strip_prefix("data: ")?.parse::<Value>().ok());
        assert_eq!(
            error_in(&answer.unwrap()),
            exec(&place, &input).json["error"]
        );

        let (refused, _) = post(
            &session,
            &[br#"{"params": "#, &input[..], br#", "id": 7}"#].concat(),
        );
        assert_eq!((refused.status, &refused.json["id"]), (400, &json!(7)));
        assert_holds(refused.text, &["-32700"]);
    }
}
