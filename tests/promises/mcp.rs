//! `sandbox mcp`, message by message. `peers.rs` has the official clients.

mod added;
mod advice;
mod commands;
mod lists;
mod messages;
mod outputs;

use serde_json::{Value, json};

use crate::support::mcp::Session;
use crate::support::registry::each;
use crate::support::{Fixture, assert_holds, eventually};

const PNG: &str = r#"printf '\211PNG' >"$SKILL_OUT/a b.png"; echo hi >"$SKILL_OUT/note"; echo {}"#;

/// For `printf`: the start and the end of a PNG, which a model is shown only if it has both.
const WHOLE_PNG: &str = r"\211PNGIEND\256B`\202";

/// The text of a result's first block.
fn text(result: &Value) -> &str {
    let text = result["content"][0]["text"].as_str();
    text.unwrap_or_else(|| panic!("{result}"))
}

/// The JSON in a result's last block.
fn notes(result: &Value) -> Value {
    let last = result["content"].as_array().and_then(|all| all.last());
    let notes = last.and_then(|block| block["text"].as_str()?.parse().ok());
    notes.unwrap_or_else(|| panic!("{result}"))
}

#[test]
fn each_skill_is_a_tool_with_its_schemas_unchanged_and_an_error_has_no_structure() {
    let place = Fixture::empty();
    let long = "x".repeat(100);
    let schema = json!({"type": "object", "properties": {"n": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"type": "number"}}});
    place.offer("a.b", "cat", "description = 'Echoes.'\nboundary = 'Numbers only.'\ninput.schema = 's.json'\noutput.schema = 's.json'");
    place.write("skills/a.b/s.json", schema.to_string());
    place.offer("a__b", "echo >>$RUNS; echo 2", "");
    place.offer(&long, "cat", "input.schema.type = 'array'");
    place.offer("private", "echo 1", "permissions = ['hr']");
    let mut session = Session::start(
        &place,
        &[
            "--allow-write",
            "shared",
            "--token",
            &place.token("agent", "read_only"),
        ],
        json!({}),
    );
    let tools = session.ask("tools/list", json!({}))["result"]["tools"].take();
    let [first, second, third] = &tools.as_array().unwrap()[..] else {
        panic!("{tools}")
    };
    assert_eq!(
        [&first["name"], &first["description"]],
        ["a__b", "Echoes.\n\nBoundary: Numbers only."]
    );
    assert_eq!(
        [&first["inputSchema"], &first["outputSchema"]],
        [&schema; 2]
    );
    assert_eq!(
        [first, second].map(|tool| &tool["annotations"]["readOnlyHint"]),
        [true, false]
    );

    let number: Value = r#"{"n": 12345678901234567890.10}"#.parse().unwrap();
    assert_eq!(
        session.call("a__b", number.clone())["structuredContent"],
        number
    );
    assert_eq!(
        session.call(second["name"].as_str().unwrap(), json!({}))["content"][0]["text"],
        "2"
    );
    assert_eq!(
        session.call(third["name"].as_str().unwrap(), json!({"input": [1]}))["content"][0]["text"],
        "[1]"
    );
    let refused = session.call("a__b", json!({"n": "x"}));
    assert_eq!(
        (&refused["isError"], refused.get("structuredContent")),
        (&json!(true), None)
    );
    assert_holds(&refused["content"], &["INVALID_INPUT"]);
    assert_holds(session.call("private", json!({})), &["PERMISSION_DENIED"]);
    assert_eq!(
        session.ask("tools/call", json!({"name": "absent"}))["error"]["code"],
        -32602
    );
}

#[test]
fn an_image_comes_back_as_one_and_with_out_each_file_is_saved_and_linked() {
    let place = Fixture::empty();
    place.offer("draw", PNG, "");
    let content = |flags: &[&str]| {
        Session::start(&place, flags, json!({})).call("draw", json!({}))["content"].take()
    };
    let inline = content(&[]);
    assert_eq!(
        [
            &inline[1]["mimeType"],
            &inline[1]["data"],
            &inline[2]["resource"]["text"]
        ],
        ["image/png", "iVBORw==", "hi\n"]
    );
    let saved = content(&["--out", "out"]);
    assert_eq!(
        each(saved.as_array().unwrap(), "type"),
        json!(["text", "image", "resource_link", "resource_link", "text"])
    );
    let file = url::Url::parse(saved[2]["uri"].as_str().unwrap())
        .unwrap()
        .to_file_path()
        .unwrap();
    assert!(file.starts_with(place.path("out")) && std::fs::read(file).unwrap() == b"\x89PNG");
}

#[test]
fn the_model_is_shown_a_calls_warnings() {
    let place = Fixture::empty();
    place.offer("bytes", r"printf '\377'", "output.format = 'text'");
    let answer = Session::start(&place, &[], json!({})).call("bytes", json!({}));
    assert_holds(&answer["content"][1]["text"], &["stdout is not UTF-8"]);
}

#[test]
fn a_downloaded_skill_takes_import_and_mcp() {
    let place = Fixture::empty();
    place.write(
        "skills/greet/SKILL.md",
        "---\nname: greet\ndescription: Greets.\n---\nRun hello.sh with a name.\n",
    );
    place.write(
        "skills/greet/scripts/hello.sh",
        "#!/bin/sh\necho \"Hello, $1\"\n",
    );
    place.says(&["import", "skills/greet"], 0);
    let mut session = Session::start(&place, &[], json!({}));
    assert_eq!(
        session.call("greet__hello", json!({"args": ["Ada"]}))["content"][0]["text"],
        "Hello, Ada\n"
    );
    let uri = session.ask("resources/list", json!({}))["result"]["resources"][0]["uri"].take();
    assert_holds(
        session.ask("resources/read", json!({"uri": uri})),
        &["Run hello.sh with a name."],
    );
    assert_holds(
        session.ask(
            "resources/read",
            json!({"uri": "skill://greet.hello/../../home/state.db"}),
        ),
        &["no such resource"],
    );
}

#[test]
fn only_the_user_confirms_a_call() {
    let place = Fixture::empty();
    place.offer("pay", "echo >>$RUNS; echo 1", "confirm = true");
    let flags = ["--allow-write", "shared"];
    assert_holds(
        Session::start(&place, &flags, json!({})).call("pay", json!({"confirm": true})),
        &["CONFIRMATION_REQUIRED", "cannot ask"],
    );
    let unasked = json!({"name": "pay", "inputResponses": {"confirm": {"action": "accept"}}});
    assert_holds(
        Session::start(&place, &flags, json!({})).ask("tools/call", unasked),
        &["CONFIRMATION_REQUIRED"],
    );
    let mut session = Session::start(&place, &flags, json!({"elicitation": {}}));
    let answers = [
        ("decline", json!({"confirm": true}), 0),
        ("accept", json!({}), 0),
        ("accept", json!({"confirm": false}), 0),
        ("accept", json!({"confirm": "true"}), 0),
        ("accept", json!({"confirm": true}), 1),
    ];
    for (action, content, runs) in answers {
        let question = session.ask(
            "tools/call",
            json!({"name": "pay", "arguments": {"note": "x".repeat(9000), "to": "bob"}}),
        );
        assert_holds(&question, &["elicitation/create", "Run pay", "bob"]);
        let form = &question["params"]["requestedSchema"];
        assert_eq!(form["required"], json!(["confirm"]));
        assert_eq!(form["properties"]["confirm"]["type"], "boolean");
        session
            .send(json!({"id": question["id"], "result": {"action": action, "content": content}}));
        assert_eq!(
            (
                session.next()["result"]["isError"] == true,
                place.runs().len()
            ),
            (runs == 0, runs)
        );
    }
}

#[test]
fn only_true_confirms_a_request_that_is_repeated_with_its_answer() {
    let place = Fixture::empty();
    place.offer("pay", "echo 1", "confirm = true");
    let mut session = Session::open(place.sandbox(&["mcp", "skills"]));
    let mut call = json!({"name": "pay", "_meta": {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientInfo": {"name": "test", "version": "1"},
        "io.modelcontextprotocol/clientCapabilities": {"elicitation": {}},
    }});
    call["requestState"] = session.ask("tools/call", call.clone())["result"]["requestState"].take();
    for (content, is_error) in [(json!({}), true), (json!({"confirm": true}), false)] {
        call["inputResponses"] = json!({"confirm": {"action": "accept", "content": content}});
        assert_eq!(
            session.ask("tools/call", call.clone())["result"]["isError"],
            is_error
        );
    }
}

#[test]
fn a_call_ends_when_it_is_cancelled_or_its_client_goes_and_a_change_is_announced() {
    let place = Fixture::empty();
    place.offer("slow", "echo >>$RUNS; sleep 25", "limits.timeout = '30s'");
    let mut session = Session::start(&place, &["--allow-write", "shared"], json!({}));
    let cancelled = || place.audit(&["--status", "CANCELLED"]).len();
    session.send(json!({"id": 7, "method": "tools/call", "params": {"name": "slow"}}));
    eventually(|| place.runs().len() == 1);
    session.send(json!({"method": "notifications/cancelled", "params": {"requestId": 7}}));
    eventually(|| cancelled() == 1);

    place.publish("1.0.0", "echo 1", "", &[]);
    assert_eq!(session.next()["method"], "notifications/tools/list_changed");
    session.send(json!({"id": 8, "method": "tools/call", "params": {"name": "slow"}}));
    eventually(|| place.runs().len() == 2);
    drop(session.child.stdin.take());
    assert!(session.child.wait().unwrap().success());
    assert_eq!(cancelled(), 2);
}

#[test]
fn a_flow_is_a_tool() {
    let place = Fixture::empty();
    place.offer("echo", "cat", "");
    place.write("skills/twice/flow.yaml", "name: twice\ninput_schema: { required: [n] }\nsteps: [{ id: a, skill: echo, input: { both: ['{{.n}}', '{{.n}}'] } }]");
    let mut session = Session::start(&place, &["--allow-skill", "echo"], json!({}));
    assert_eq!(
        session.ask("tools/list", json!({}))["result"]["tools"][1]["inputSchema"]["required"],
        json!(["n"])
    );
    assert_eq!(
        session.call("twice", json!({"n": 1}))["structuredContent"],
        json!({"both": [1, 1]})
    );
}

#[test]
fn a_large_catalogue_can_be_two_tools() {
    let place = Fixture::empty();
    place.offer(
        "text.echo",
        "cat",
        "description = 'Repeats words.'\nboundary = 'Not loudly.'\ninput.schema.type = 'array'",
    );
    place.offer("sure", "echo 1", "confirm = true");
    let mut session = Session::start(&place, &["--search"], json!({}));
    assert_eq!(
        each(
            session.ask("tools/list", json!({}))["result"]["tools"]
                .as_array()
                .unwrap(),
            "name"
        ),
        json!(["search_skills", "call_skill"])
    );
    let hit = session.call("search_skills", json!({"query": "repeat this"}))["structuredContent"]["skills"][0].take();
    assert_eq!(
        json!([hit["skill_id"], hit["boundary"], hit["input_schema"]]),
        json!(["text.echo", "Not loudly.", {"type": "array"}])
    );
    assert_eq!(
        session.call("call_skill", json!({"skill_id": "text.echo", "input": [1]}))["content"][0]["text"],
        "[1]"
    );
    let wrapped = json!({"skill_id": "text.echo", "input": {"input": [1]}});
    assert_eq!(text(&session.call("call_skill", wrapped)), "[1]");
    let refused = [
        (json!({"skill_id": "sure"}), "CONFIRMATION_REQUIRED"),
        (json!({"skill_id": "sure", "confirm": true}), "BAD_REQUEST"),
        (json!({"skill_id": "./skills/sure"}), "SKILL_NOT_FOUND"),
    ];
    for (arguments, code) in refused {
        assert_holds(
            session.call("call_skill", arguments),
            &[code, r#""isError":true"#],
        );
    }
    assert!(session.call("sure", json!({})).is_null());
}
