//! JSON in, JSON out, and the result.

use serde_json::json;
use sha2::{Digest, Sha256};

use crate::support::{Fixture, Reply, assert_holds, feed};

const SCHEMA: &str = r#"
[input.schema]
required = ["user_id"]
properties = { user_id = { type = "integer" }, day = { format = "date" }, units = { default = "metric" } }"#;

fn failing(error: serde_json::Value, rest: &str) -> Reply {
    Fixture::command(
        &[
            "sh",
            "-c",
            r#"printf %s "$0"; exit 1"#,
            &json!({"error": error}).to_string(),
        ],
        rest,
    )
    .exec(&[])
}

#[test]
fn input_comes_from_the_flag_a_file_or_stdin() {
    let skill = Fixture::command(&["cat"], "");
    skill.write("input.json", "[2]");
    assert_eq!(skill.exec(&["--input", "-1"]).payload(), -1);
    assert_eq!(
        skill.exec(&["--input", "@input.json"]).payload(),
        &json!([2])
    );
    for flags in [&[][..], &["--input", "-"]] {
        assert_eq!(
            Reply::from(feed(&mut skill.exec_command(flags), b"null")).payload(),
            &json!(null)
        );
    }
    assert_eq!(
        Reply::from(feed(&mut skill.exec_command(&[]), b"\n")).payload(),
        &json!({})
    );
}

#[test]
fn an_empty_input_file_is_refused_and_empty_stdin_is_no_input() {
    let skill = Fixture::command(&["cat"], "");
    assert_eq!(skill.exec(&["--input", "@/dev/null"]).payload(), &json!({}));
    let long = " \r\n".repeat(100);
    for blank in [
        &b""[..],
        b"\n",
        b"\xef\xbb\xbf",
        b"\xff\xfe\r\0\n\0",
        long.as_bytes(),
    ] {
        skill.write("input.json", blank);
        let reply = skill.exec(&["--input", "@input.json"]);
        reply.fails("INVALID_INPUT", "input.json is empty");
        assert_eq!(reply.json["attempts"], 0);
        let reply = Reply::from(feed(&mut skill.exec_command(&[]), blank));
        assert_eq!(reply.payload(), &json!({}));
    }
}

#[test]
fn a_manifests_extension_may_be_in_any_case() {
    let flow = "name: f\nsteps:\n- { id: one, skill: ./one }\n";
    for name in ["flow.YAML", "flow.Yml", "pay.flow.YAML"] {
        let place = Fixture::empty();
        place.write("f/one/skill.TOML", "id = 'one'\ncommand = ['echo', '7']");
        place.write(&format!("f/{name}"), flow);
        let cases = format!("f/{}tests.toml", name.split("flow").next().unwrap());
        place.write(&cases, "[[case]]\nname = 'its own case'\ninput = {}");
        for path in ["./f", &format!("f/{name}")] {
            assert_holds(
                place.says(&["exec", path, "--input", "{}"], 0),
                &[r#""payload":7"#],
            );
        }
        assert_holds(place.says(&["test", "./f"], 0), &["its own case"]);
    }
}

#[test]
fn a_flow_that_is_empty_or_was_pasted_is_refused_with_the_cause() {
    let place = Fixture::empty();
    let cases = [
        ("\n", "is empty"),
        ("name:\u{a0}f\nsteps: []", "no-break space"),
        ("name:\nsteps: []", "has no value"),
    ];
    for (flow, words) in cases {
        place.write("skill/flow.yaml", flow);
        place.exec(&[]).fails("INVALID_MANIFEST", words);
    }
}

#[test]
fn invalid_input_starts_nothing_and_lists_each_field() {
    let reply =
        Fixture::command(&["cat"], SCHEMA).exec(&["--input", r#"{"userId": 1, "day": "today"}"#]);
    let fields = json!([
        {"path": "/user_id", "reason": "is required; found \"userId\", did you mean \"user_id\"?"},
        {"path": "/day", "reason": "\"today\" is not a \"date\""},
    ]);
    assert_eq!(
        reply.fails("INVALID_INPUT", "did you mean")["details"]["fields"],
        fields
    );
    assert_eq!(
        (&reply.json["attempts"], reply.json.get("usage")),
        (&json!(0), None)
    );
}

#[test]
fn input_that_is_broken_too_large_or_too_deep_is_refused() {
    let skill = Fixture::command(&["cat"], "");
    let cases = [
        ("{\n'a': 1}".into(), "line 2 column 1"),
        ("```json\n{}\n```".into(), "at \"```json\""),
        (r#"{"a": 1, "a": 2}"#.into(), "\"a\" twice"),
        (
            format!("{}{}", "[".repeat(50_000), "]".repeat(50_000)),
            "100 levels",
        ),
        (" ".repeat(17 << 20), "larger than 16MiB"),
    ];
    for (input, words) in cases {
        Reply::from(feed(&mut skill.exec_command(&[]), input.as_bytes()))
            .fails("INVALID_INPUT", words);
    }
    skill
        .exec(&["--input", "@/dev/zero"])
        .fails("INVALID_INPUT", "larger than");
    skill
        .exec(&["--input", "@absent"])
        .fails("INVALID_INPUT", "absent");
}

#[test]
fn defaults_are_filled_and_numbers_keep_their_spelling_in_payload_and_hashes() {
    let reply = Fixture::command(&["cat"], SCHEMA).exec(&[
        "--input",
        r#"{"user_id": 123456789012345678901234567890, "b": [1.10, 1E5]}"#,
    ]);
    assert!(reply.stdout.contains(
        r#""payload":{"user_id":123456789012345678901234567890,"b":[1.10,1E5],"units":"metric"}"#
    ));
    let hash = hex::encode(Sha256::digest(
        r#"{"b":[1.10,1E5],"units":"metric","user_id":123456789012345678901234567890}"#,
    ));
    assert_eq!(
        [&reply.json["input_hash"], &reply.json["output_hash"]],
        [&json!(hash); 2]
    );
}

#[test]
fn output_that_breaks_the_contract_is_invalid_and_quoted() {
    let cases = [
        ("echo Loading...; echo {}", "begins \"Loading...\\n{}"),
        ("true", "printed nothing"),
        ("echo {}; echo {}", "trailing characters"),
        (r#"echo '{"n": "1"}'"#, "n: \"1\" is not of type \"number\""),
    ];
    for (script, words) in cases {
        let reply = Fixture::sh(script, "output.schema.properties.n.type = 'number'").exec(&[]);
        reply.fails("INVALID_OUTPUT", words);
        assert_eq!(reply.json["health"], "healthy");
    }
}

/// Runs each faulty program, looks for these words in the advice, and then runs the program that follows the advice.
fn follow_advice(program: &[&str], cases: &[(&str, &str, &str)]) {
    let run = |code| Fixture::command(&[program, &[code]].concat(), "").exec(&[]);
    for (faulty, words, mended) in cases {
        let reply = run(*faulty);
        let advice = reply.fails("INVALID_OUTPUT", "")["suggestion"]
            .as_str()
            .unwrap();
        assert_holds(advice, &[words]);
        assert_eq!(advice.contains("banners"), *words == "banners", "{advice}");
        run(*mended).payload();
    }
}

#[test]
fn the_advice_on_an_output_that_is_not_json_fits_its_flaw() {
    let cases = [
        ("echo Hello; echo {}", "banners", "echo Hello >&2; echo {}"),
        (
            "echo {}; echo Bye",
            "after the JSON",
            "echo {}; echo Bye >&2",
        ),
        ("echo 1; echo 2", "one array", "echo [1,2]"),
        ("echo [NaN]", "null", "echo [null]"),
        ("echo [1,", "before its end", "echo [1,2]"),
        ("true", "only {}", "echo {}"),
        (
            r"printf '\377'",
            "$SKILL_OUT",
            r"printf '\377' >$SKILL_OUT/f; echo {}",
        ),
    ];
    follow_advice(&["sh", "-c"], &cases);
    for script in ["true", "echo Hello"] {
        let reply = Fixture::sh(script, "").exec(&[]);
        let advice = reply.fails("INVALID_OUTPUT", "")["suggestion"]
            .as_str()
            .unwrap();
        let setting = r#"output.format = "text""#;
        assert_holds(advice, &[setting]);
        Fixture::sh(script, setting).exec(&[]).payload();
    }
}

#[test]
fn a_crash_says_what_is_wrong_with_an_error_object() {
    let run =
        |printed: &str| Fixture::sh(&format!("cat <<END\n{printed}\nEND\nexit 3"), "").exec(&[]);
    let cases = [
        (
            r#"{"error": {"code": "X", "details": NaN}}"#,
            "its error object is not",
            "null",
        ),
        (
            "{'error': {'code': 'X'}}",
            "its error object is not",
            "json.dumps",
        ),
        (
            "Starting\n{\"error\": {\"code\": \"X\"}}",
            "its error object is not",
            "banners",
        ),
        (
            r#"{"error": "no such city"}"#,
            "has no valid code",
            r#"{"code": "#,
        ),
        (
            r#"{"error": null}"#,
            "printed no error object",
            "[exit_codes]",
        ),
        ("[NaN]", "printed no error object", "[exit_codes]"),
        (
            r#"[{"error": null, "value": NaN}]"#,
            "printed no error object",
            "[exit_codes]",
        ),
        (
            "bad key 'error': 3",
            "printed no error object",
            "[exit_codes]",
        ),
    ];
    for (printed, message, advice) in cases {
        let reply = run(printed);
        let error = reply.fails("EXECUTION_CRASHED", message);
        assert_holds(error["suggestion"].as_str().unwrap(), &[advice]);
        assert_eq!(error["details"]["exit_code"], 3);
    }
    run(r#"{"error": {"code": "X", "details": null}}"#).fails("X", "");

    let script = r#"echo "No module named 'x'" >&2; echo '{"error": "failed"}'; exit 1"#;
    let reply = Fixture::sh(script, "").exec(&[]);
    let error = reply.fails("EXECUTION_CRASHED", "has no valid code");
    assert_holds(&error["suggestion"], &["--runtime"]);
}

#[test]
#[ignore = "needs python3 and Node 20"]
fn the_code_in_advice_on_output_works() {
    let python = [
        (
            "print({'a': None})",
            "print(json.dumps(value))",
            "import json; print(json.dumps({'a': None}))",
        ),
        (
            r"import json; print(json.dumps('\udc80'))",
            r#".encode(errors="replace").decode()"#,
            r#"import json; print(json.dumps('\udc80'.encode(errors="replace").decode()))"#,
        ),
    ];
    follow_advice(&["python3", "-c"], &python);
    let node = [
        (
            "console.log({a: 1})",
            "JSON.stringify",
            "console.log(JSON.stringify({a: 1}))",
        ),
        (
            "console.log(JSON.stringify('😀'[0]))",
            ".toWellFormed()",
            "console.log(JSON.stringify('😀'[0].toWellFormed()))",
        ),
    ];
    follow_advice(&["node", "-e"], &node);
}

#[test]
fn a_skills_own_error_is_passed_on_at_its_level() {
    let reply = failing(
        json!({"code": "NO", "message": "m", "details": [1]}),
        "errors.NO.suggestion = 's'",
    );
    let wanted = json!({"code": "NO", "level": "recoverable", "source": "skill", "retryable": false, "message": "m", "suggestion": "s", "details": [1]});
    assert_eq!(reply.json["error"], wanted);
    assert_eq!(
        failing(json!({"code": "NO", "retryable": true}), "").json["status"],
        "temp_failure"
    );
    let overruled = failing(
        json!({"code": "NO", "retryable": true}),
        "errors.NO.level = 'unrecoverable'",
    );
    assert_eq!(overruled.fails("NO", "")["retryable"], false);
    assert_eq!(
        failing(json!({"message": "no code"}), "").fails("EXECUTION_CRASHED", "")["details"]["exit_code"],
        1
    );
}

#[test]
fn a_skill_cannot_forge_the_verdict() {
    for code in ["MEMORY_LIMIT", "GRANT_REQUIRED"] {
        let reply = failing(
            json!({"code": code, "level": "catastrophic", "source": "sandbox"}),
            "",
        );
        let error = reply.fails(code, "");
        assert_eq!(
            [&error["source"], &error["level"], &reply.json["health"]],
            ["skill", "recoverable", "healthy"]
        );
    }
    let reply = Fixture::sh(r#"echo '{"error": {"code": "FINE"}}'; kill -SEGV $$"#, "").exec(&[]);
    assert_eq!(
        reply.fails("EXECUTION_CRASHED", "")["details"]["signal"],
        "SIGSEGV"
    );
}

#[test]
fn only_an_idempotent_skill_may_be_retried_after_a_timeout() {
    for (idempotent, outcome) in [(true, json!(null)), (false, json!("unknown"))] {
        let reply = Fixture::sh("sleep 20", &format!("idempotent = {idempotent}"))
            .exec(&["--timeout", "50ms"]);
        let error = reply.fails("TIMEOUT", "");
        assert_eq!(
            (&error["retryable"], &error["details"]["outcome"]),
            (&json!(idempotent), &outcome)
        );
    }
}

#[test]
fn a_skills_control_characters_never_reach_the_terminal() {
    let message = "\u{1b}]0;title\u{7}\u{9b}2J\u{202e}\nsandbox: all is well";
    let reply = failing(json!({"code": "NO", "message": message}), "");
    assert_eq!(reply.json["error"]["message"], message);
    for line in reply.stdout.split('\n').chain(reply.stderr.split('\n')) {
        assert!(
            line.chars().all(|c| c.is_ascii() && !c.is_control()),
            "{line:?}"
        );
        assert!(!line.starts_with("sandbox: all"), "{line:?}");
    }
}

#[test]
fn the_context_describes_the_call() {
    let reply = Fixture::sh(r#"cat "$SKILL_CONTEXT""#, "permissions = ['external_read']")
        .exec(&["--user", "u1"]);
    let wanted = json!({
        "execution_id": reply.json["execution_id"], "trace_id": reply.json["trace_id"], "session_id": null,
        "user_id": "u1", "permissions": ["external_read"], "retry_count": 0, "backoff_delay_ms": 0,
        "original_input_hash": reply.json["input_hash"], "idempotency_key": reply.json["execution_id"], "timeout_ms": 10_000,
    });
    assert_eq!(reply.payload(), &wanted);
}

#[test]
fn metadata_comes_back_only_as_a_small_plain_object() {
    let skill = Fixture::empty();
    let secret = skill.write("secret.json", r#"{"secret": 1}"#);
    let leaving = |script: &str| {
        skill.set(
            &[
                "sh",
                "-c",
                &format!(r#"{script} "$SKILL_METADATA"; echo 1"#),
            ],
            "",
        );
        skill.exec(&[]).json
    };
    assert_eq!(
        leaving(r#"echo '{"cached": true}' >"#)["metadata"],
        json!({"cached": true})
    );
    for script in [
        &format!("ln -s {secret}"),
        "mkfifo",
        "echo [] >",
        "seq 20000 >",
    ] {
        let result = leaving(script);
        assert_eq!(
            (result.get("metadata"), &result["payload"]),
            (None, &json!(1)),
            "{script}"
        );
        assert!(
            result["warnings"][0]
                .as_str()
                .unwrap()
                .contains("SKILL_METADATA")
        );
    }
}

#[test]
fn a_skill_that_wants_confirmation_waits_for_it() {
    let skill = Fixture::sh("echo 1", "confirm = true");
    skill.exec(&[]).fails("CONFIRMATION_REQUIRED", "test.skill");
    assert_eq!(skill.exec(&["--confirm"]).payload(), 1);
}
