//! The server with other people's programs: the official MCP client and conformance suite, promtool
//! and Chromium.

use std::env;
use std::process::Command;

use serde_json::json;

use crate::support::{self, BINARY, Fixture, assert_holds};

/// The scenarios that apply to a server whose tools are programs. The others want a tool to log, sample,
/// report progress as numbers or ask questions, or want prompts or resources of their own naming.
const SCENARIOS: [&str; 13] = [
    "server-initialize",
    "ping",
    "tools-list",
    "tools-call-simple-text",
    "tools-call-image",
    "tools-call-audio",
    "tools-call-embedded-resource",
    "tools-call-mixed-content",
    "tools-call-error",
    "json-schema-2020-12",
    "server-sse-multiple-streams",
    "resources-list",
    "dns-rebinding-protection",
];

/// A program under the prefix in `variable`. It must succeed.
#[track_caller]
fn run(place: &Fixture, variable: &str, words: &[&str], input: &str) -> String {
    let bin = format!("{}/bin", env::var(variable).unwrap());
    let mut command = Command::new(format!("{bin}/{}", words[0]));
    command
        .args(&words[1..])
        .env("PATH", format!("{bin}:/usr/bin:/bin"))
        .env("SANDBOX_HOME", place.path("home"));
    let output = support::feed(command.current_dir(place.path("")), input.as_bytes());
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{words:?}: {said}");
    said
}

fn script(name: &str) -> String {
    format!("{}/tests/promises/peers/{name}", env!("CARGO_MANIFEST_DIR"))
}

#[test]
#[ignore = "needs the package mcp in the venv $TEST_VENV"]
fn the_official_python_client_lists_and_calls_over_both_transports_and_revisions() {
    let place = Fixture::empty();
    place.offer(
        "math.echo",
        "cat",
        "output.schema = { type = 'object', required = ['n'] }",
    );
    place.offer("pay", "echo 1", "confirm = true");
    place.offer("slow", "sleep 25", "limits.timeout = '30s'");
    let server = place.serve(&["skills"]);
    let said = run(
        &place,
        "TEST_VENV",
        &[
            "python3",
            &script("client.py"),
            BINARY,
            &server.url,
            &server.token,
        ],
        "",
    );
    assert_holds(
        said,
        &[
            "stdio 2025-11-25",
            "stdio 2026-07-28",
            "http 2025-11-25",
            "http 2026-07-28",
        ],
    );
    support::eventually(|| place.audit(&["--status", "CANCELLED"]).len() == 4);
}

#[test]
#[ignore = "needs the package mcp in $TEST_VENV, and @modelcontextprotocol/server-filesystem in $CURRENT_NODE"]
fn run_wraps_another_mcp_server() {
    let place = Fixture::empty();
    place.write("granted/a", "yes");
    place.write("other/b", "no");
    let node = env::var("CURRENT_NODE").unwrap();
    run(
        &place,
        "TEST_VENV",
        &[
            "python3",
            &script("wrapped.py"),
            BINARY,
            &node,
            &place.text_path(""),
        ],
        "",
    );
}

#[test]
#[ignore = "needs @modelcontextprotocol/conformance in $CURRENT_NODE"]
fn the_conformance_scenarios_pass() {
    let place = Fixture::empty();
    let png = r#"printf '\211PNG' >"$SKILL_OUT/a.png""#;
    let note = r#"echo hi >"$SKILL_OUT/b.txt""#;
    let tools = [
        ("test_simple_text", "true"),
        ("test_image_content", png),
        (
            "test_audio_content",
            r#"printf RIFF0000WAVE >"$SKILL_OUT/a.wav""#,
        ),
        ("test_embedded_resource", note),
        ("test_multiple_content_types", &format!("{png}; {note}")),
        ("test_error_handling", "exit 1"),
    ];
    for (id, script) in tools {
        place.offer(
            id,
            &format!("{script}; echo done"),
            "description = 'A test.'\noutput.format = 'text'\nexit_codes.1 = 'NO'",
        );
    }
    let address = json!({"type": "object", "properties": {"city": {"type": "string"}}});
    let schema = json!({"$schema": "https://json-schema.org/draft/2020-12/schema", "type": "object", "$defs": {"address": address}, "properties": {"address": {"$ref": "#/$defs/address"}}, "additionalProperties": false});
    place.offer(
        "json_schema_2020_12_tool",
        "echo 1",
        "input.schema = 's.json'",
    );
    place.write("skills/json_schema_2020_12_tool/s.json", schema.to_string());
    let server = place.serve(&["skills", "--no-auth"]);
    for scenario in SCENARIOS {
        let said = run(
            &place,
            "CURRENT_NODE",
            &[
                "conformance",
                "server",
                "--url",
                &format!("{}/mcp", server.url),
                "--scenario",
                scenario,
            ],
            "",
        );
        assert!(
            said.contains(", 0 failed") && !said.contains("Passed: 0/"),
            "{said}"
        );
    }
}

#[test]
#[ignore = "needs promtool in $PROMETHEUS/bin"]
fn promtool_accepts_the_metrics() {
    let place = Fixture::empty();
    place.offer(
        "slow",
        "sleep 9",
        "idempotent = true\nretry.delay = '1ms'\nlimits.timeout = '10ms'\nfallback.payload = 0",
    );
    let server = place.serve(&["skills"]);
    for id in ["slow", "absent"] {
        server.call(id, json!({}), &[]);
    }
    let metrics = server.get("/metrics", &[]).text;
    assert_eq!(metrics.matches("# TYPE").count(), 8);
    run(
        &place,
        "PROMETHEUS",
        &["promtool", "check", "metrics"],
        &metrics,
    );
}

#[test]
#[ignore = "needs chromium, chromedriver, and the package selenium in $TEST_VENV"]
fn the_page_shows_skills_and_calls_and_their_text_stays_text() {
    let place = Fixture::probe("call 135 0", "");
    let markup = r#"<img src=x onerror=\"document.title='owned'\">"#;
    let rest = format!(
        "name = \"{markup}\"\ndescription = \"{markup}\"\ninput.schema = {{ required = ['city'], properties.city.examples = ['Oslo'] }}"
    );
    place.offer("echo", "cat", &rest);
    place.offer("frail", "exit 9", "");
    let server = place.serve(&["skills", "skill"]);
    for id in ["echo", "echo", "frail", "test.skill"] {
        server.post(&json!({"skill_id": id, "input_data": {"city": "Rome"}, "context": {"user_id": "<b>ada</b>"}}).to_string(), &[]);
    }
    run(
        &place,
        "TEST_VENV",
        &["python3", &script("page.py"), &server.url, &server.token],
        "",
    );
}
