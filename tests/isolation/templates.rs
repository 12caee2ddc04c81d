//! Programs that take arguments and print text, and a caller whose words stay words.

use serde_json::{Value, json};

use crate::support::server::{Server, request};
use crate::support::{Fixture, assert_holds, eventually, needs, without_call_folder};

/// A skill that prints each argument that `words` expand to, in brackets.
fn bracketing(words: &str, rest: &str) -> Fixture {
    Fixture::manifest(&format!(
        "command = ['printf', '[%s]', {words}]\noutput.format = 'text'\n{rest}"
    ))
}

#[test]
fn a_callers_text_stays_one_literal_argument() {
    let skill = bracketing("'{{a}}', 'x={{ b.c }}', '{{out}}/f'", "");
    for text in [
        "",
        "two words",
        "$(echo a); `b` * ~ \"'\\",
        "{{secret}} {{out}}",
        "a\nb",
        "Zürich 東京",
    ] {
        let reply = skill.call(json!({"a": text, "b": {"c": text}, "secret": "s"}), &[]);
        assert_eq!(
            without_call_folder(reply.text()),
            format!("[{text}][x={text}][/out/f]")
        );
    }
}

#[test]
fn a_callers_text_cannot_become_an_option() {
    let input = json!({"a": "--evil", "empty": "", "n": -1});
    for words in [
        "'{{a}}'",
        "'{{empty}}{{a}}'",
        "'{{empty}}-x'",
        "{ when = 'a', args = ['{{a}}'] }",
        "{ when = 'no', args = ['--'] }, '{{a}}'",
    ] {
        let reply = bracketing(words, "").call(input.clone(), &[]);
        reply.fails("INVALID_INPUT", "would begin an argument with \"-\"");
        assert_eq!(reply.json["attempts"], 0);
    }
    let allowed = bracketing("'{{n}}', '--x={{a}}', '--', '{{a}}'", "");
    assert_eq!(
        allowed.call(input, &[]).text(),
        "[-1][--x=--evil][--][--evil]"
    );

    // Only the manifest's own `--` ends the options.
    let smuggled =
        bracketing("{ each = 'args' }, '{{a}}'", "").call(json!({"args": ["--"], "a": "-x"}), &[]);
    smuggled.fails("INVALID_INPUT", "would begin an argument");
}

#[test]
fn the_input_cannot_choose_the_program() {
    for first in [
        "'{{program}}'",
        "{ each = 'args' }",
        "{ when = 'a', args = ['sh'] }",
    ] {
        let skill = Fixture::manifest(&format!("command = [{first}]"));
        skill
            .exec(&[])
            .fails("INVALID_MANIFEST", "the input cannot choose the program");
    }
}

#[test]
fn when_leaves_out_what_is_absent_null_or_false() {
    let skill = bracketing("'x', { when = 'm', args = ['--m', '{{m}}'] }", "");
    let cases = [
        (json!({}), "[x]"),
        (json!({"m": null}), "[x]"),
        (json!({"m": false}), "[x]"),
        (json!({"m": 0}), "[x][--m][0]"),
        (json!({"m": ""}), "[x][--m][]"),
    ];
    for (input, wanted) in cases {
        assert_eq!(skill.call(input, &[]).text(), wanted);
    }
}

#[test]
fn each_passes_an_arrays_items_options_included() {
    let skill = bracketing("'x', { each = 'args' }", "");
    let call = |args: Value| skill.call(json!({"args": args}), &[]);
    assert_eq!(
        call(json!(["-v", "a b", 3, "{{args}}"])).text(),
        "[x][-v][a b][3][{{args}}]"
    );
    assert_eq!(call(Value::Null).text(), "[x]");
    call(json!("-v x")).fails("INVALID_INPUT", "must be an array");
    call(json!(["a", null])).fails("INVALID_INPUT", "is null");
}

#[test]
fn what_cannot_be_an_argument_is_refused_before_anything_runs() {
    let skill = bracketing("'{{city}}', { each = 'args' }", "");
    let cases = [
        (
            json!({"City": "Oslo"}),
            "found \"City\", did you mean \"city\"?",
        ),
        (json!({"city": "a\0b"}), "NUL"),
        (
            json!({"city": "x".repeat(128 << 10)}),
            "shorter than 128KiB",
        ),
        (
            json!({"city": "", "args": vec!["x".repeat(100_000); 11]}),
            "longer than 1MiB together",
        ),
    ];
    for (input, words) in cases {
        let reply = skill.exec(&[
            "--input",
            &format!("@{}", skill.write("input", input.to_string())),
        ]);
        reply.fails("INVALID_INPUT", words);
        assert_eq!(reply.json["attempts"], 0);
    }
    let longest =
        json!({"city": "x".repeat((128 << 10) - 1), "args": vec!["x".repeat(100_000); 9]});
    skill
        .exec(&[
            "--input",
            &format!("@{}", skill.write("input", longest.to_string())),
        ])
        .payload();
}

#[test]
fn a_number_keeps_its_digits_and_an_integer_field_is_an_integer() {
    let schema = "[input.schema.properties]\ncount.type = 'integer'\nratio.type = 'number'\nids.items.type = 'integer'";
    let skill = bracketing("'{{count}}', '{{ratio}}', { each = 'ids' }", schema);
    let input = r#"{"count": 3.0, "ratio": 0.10, "ids": [1e3, 2E2, 12345678901234567890123, 9007199254740993.0]}"#;
    assert_eq!(
        skill.exec(&["--input", input]).text(),
        "[3][0.10][1000][200][12345678901234567890123][9007199254740993]"
    );
}

#[test]
fn stdin_is_the_template_and_nothing_more() {
    let skill = Fixture::command(
        &["cat"],
        "input.stdin = '{{text}}|{{more}}'\noutput.format = 'text'",
    );
    let reply = skill.call(json!({"text": "-a\r\n\0{{more}}", "more": {"b": [1]}}), &[]);
    assert_eq!(
        reply.payload(),
        &json!({"text": "-a\r\n\0{{more}}|{\"b\":[1]}", "exit_code": 0})
    );
}

#[test]
fn text_that_is_not_utf8_comes_back_with_a_warning() {
    let reply = Fixture::sh(r"printf 'a\377b'", "output.format = 'text'").exec(&[]);
    assert_eq!(reply.text(), "a\u{fffd}b");
    assert_holds(&reply.json["warnings"], &["not UTF-8"]);
}

#[test]
fn exit_codes_give_an_exit_its_meaning() {
    let codes = "output.format = 'text'\nerrors.LATER.level = 'transient'
        exit_codes = { 1 = 'success', 2 = 'BAD_ARGUMENTS', 75 = 'LATER', other = 'MEMORY_LIMIT' }";
    let skill = Fixture::command(
        &["sh", "-c", "echo said; echo why >&2; exit $0", "{{exit}}"],
        codes,
    );
    let exit = |code: u8| skill.call(json!({"exit": code}), &[]);
    assert_eq!(
        exit(1).payload(),
        &json!({"text": "said\n", "exit_code": 1})
    );
    let wanted = json!({
        "code": "BAD_ARGUMENTS", "level": "recoverable", "source": "skill", "retryable": false,
        "message": "why", "details": {"exit_code": 2, "stdout": "said\n"},
    });
    assert_eq!(exit(2).json["error"], wanted);
    assert_eq!(exit(75).json["status"], "temp_failure");
    let other = exit(139).json;
    assert_eq!(
        [
            &other["error"]["source"],
            &other["status"],
            &other["health"]
        ],
        ["skill", "perm_failure", "healthy"]
    );
}

#[test]
fn exit_codes_explain_no_signal_and_no_limit() {
    let codes = "output.format = 'text'\nexit_codes.other = 'success'\nlimits.output = '1KiB'";
    Fixture::sh("kill -SEGV $$", codes)
        .exec(&[])
        .fails("EXECUTION_CRASHED", "SIGSEGV");
    Fixture::sh("seq 1000", codes)
        .exec(&[])
        .fails("OUTPUT_LIMIT", "1KiB");
    let unlisted = Fixture::sh("exit 3", "exit_codes.2 = 'BAD'").exec(&[]);
    assert_holds(
        &unlisted.fails("EXECUTION_CRASHED", "exited with 3")["suggestion"],
        &["[exit_codes]"],
    );
}

#[test]
fn a_script_without_the_execute_bit_runs_through_its_interpreter() {
    let skill = Fixture::empty();
    for (name, code) in [
        ("a", "#!/bin/sh\necho 1"),
        ("b", "#!/usr/bin/env bash\necho $((${#BASH} > 0))"),
        ("c.sh", "echo 1"),
    ] {
        skill.write(&format!("skill/{name}"), code);
        skill.set(&[&format!("./{name}")], "");
        assert_eq!(skill.exec(&[]).payload(), 1);
    }
    skill.write("skill/c.sh", "#!/bin/sh\r\necho 1\r\n");
    skill.exec(&[]).fails("START_FAILED", "CRLF");
}

const CLIENTS: &str = "clients.crm.url = 'http://127.0.0.1:1'\nclients.my-db.tcp = '127.0.0.1:1'";

#[test]
fn a_clients_address_reaches_arguments_and_variables_and_no_input_can_choose_it() {
    needs!("namespaces_or_landlock");
    let script = r#"printf '%s\n' "$SKILL_CLIENT_CRM" "$SKILL_CLIENT_MY_DB" "$DB" "$@""#;
    let words = [
        "sh",
        "-c",
        script,
        "sh",
        "{{clients.crm.url}}/v1",
        "{{clients.my-db.url}}",
        "{{ clients.my-db.host }}{{a}}",
    ];
    let rest = "output.format = 'text'\nneeds.clients = ['crm', 'my-db']
        env.DB = '{{{clients.my-db.port}}} {{a}} {{ {{clients.other.url}}'";
    let forged = json!({"url": "evil", "host": "evil", "port": "evil"});
    let input = json!({"a": "/{{clients.crm.url}}", "clients": {"crm": forged, "my-db": forged}});
    for schema in ["", "input.schema.properties = { a = {}, clients = {} }"] {
        let skill = Fixture::command(&words, &format!("{rest}\n{schema}"));
        skill.write("home/config.toml", CLIENTS);
        let reply = skill.call(
            input.clone(),
            &["--allow-client", "crm", "--allow-client", "my-db"],
        );
        let lines = Vec::from_iter(reply.text().lines());
        let (host, port) = lines[1].split_once(':').unwrap();
        let expected = [
            ["{", port, "} {{a}} {{ {{clients.other.url}}"].concat(),
            format!("{}/v1", lines[0]),
            format!("tcp://{host}:{port}"),
            [host, "/{{clients.crm.url}}"].concat(),
        ];
        assert_eq!(lines[2..], expected);
    }
}

#[test]
fn a_value_beside_a_clients_address_cannot_change_it() {
    needs!("namespaces_or_landlock");
    let cases: [(&str, &str, &[&str]); 5] = [
        (
            "{{clients.crm.url}}{{a}}",
            "/x@y",
            &["@127.0.0.1:1/x", "0", ".test"],
        ),
        ("{{clients.crm.url}}{{empty}}{{a}}", "?x", &["@127.0.0.1:1"]),
        ("http://{{clients.crm.host}}:{{a}}", "", &["1"]),
        (
            "db://{{a}}@{{clients.crm.host}}",
            "ada%2F",
            &["127.0.0.1:1/", "a,b"],
        ),
        ("{{a}}{{clients.crm.host}}", "", &["1"]),
    ];
    for (word, allowed, refused) in cases {
        let skill = bracketing(&format!("'{word}'"), "needs.clients = ['crm']");
        skill.write("home/config.toml", CLIENTS);
        let call = |a: &str| skill.call(json!({"a": a, "empty": ""}), &["--allow-client", "crm"]);
        assert_holds(call(allowed).text(), &[allowed, "127.0.0.1"]);
        for value in refused {
            call(value).fails("INVALID_INPUT", "a client's address");
        }
    }
}

#[test]
fn a_program_reaches_a_client_through_a_variable_of_its_own() {
    needs!("namespaces_or_landlock");
    let server = Server::hello();
    let skill = Fixture::talker(
        "OWN",
        "needs.clients = ['db']\nenv.OWN = '{{clients.db.host}}:{{clients.db.port}}'",
    );
    skill.write(
        "home/config.toml",
        format!("clients.db.tcp = '{}'", server.address()),
    );
    let reply = skill.call(
        json!({"say": request("GET /", &[])}),
        &["--allow-client", "db"],
    );
    assert_holds(reply.text(), &["200 OK"]);
    assert_eq!(server.connections(), 1);
}

#[test]
fn a_prestarted_program_has_its_clients_address() {
    needs!("namespaces_or_landlock");
    let place = Fixture::empty();
    let script =
        r#"cat >/dev/null; test "$0 $URL" = "$SKILL_CLIENT_CRM $SKILL_CLIENT_CRM" && echo 1"#;
    let command = json!(["sh", "-c", script, "{{clients.crm.url}}"]);
    place.write(
        "skills/early/skill.toml",
        format!("id = 'early'\ncommand = {command}\nprestart = true\nneeds.clients = ['crm']\nenv.URL = {}", command[3]),
    );
    place.write("home/config.toml", CLIENTS);
    let server = place.serve(&["skills", "--allow-client", "crm"]);
    eventually(|| {
        assert_eq!(server.call("early", json!({}), &[]).json["payload"], 1);
        server
            .get("/metrics", &[])
            .text
            .contains(r#"pool="prestarted""#)
    });
}

#[test]
fn a_placeholder_that_misses_a_clients_address_is_a_mistake_on_its_line() {
    let skill = Fixture::empty();
    let cases = [
        (
            "command = ['echo', '{{clients.db.url}}']",
            "needs \"db\" in needs.clients",
        ),
        (
            "command = ['echo', '{{clients.crm.uri}}']",
            "a url, a host and a port",
        ),
        (
            "input.stdin = '{{clients.crm.url}}'\ncommand = ['cat']",
            "works only in",
        ),
        (
            "env.A = '{{clients.db.port}}'\ncommand = ['cat']",
            "needs \"db\" in needs.clients",
        ),
    ];
    for (lines, words) in cases {
        skill.write(
            "skill/skill.toml",
            format!("id = 'a'\nneeds.clients = ['crm']\n{lines}"),
        );
        let output = skill.sandbox(&["check", "./skill"]).output().unwrap();
        assert!(!output.status.success());
        let said = [output.stdout, output.stderr].concat();
        assert_holds(
            String::from_utf8_lossy(&said),
            &["skill.toml:3: {{clients.", words],
        );
    }
    let input = json!({"clients": {"db": {"url": "evil"}}});
    let reply =
        bracketing("'{{clients.db.url}}'", "needs.clients = ['crm']").call(input.clone(), &[]);
    reply.fails("INVALID_MANIFEST", "needs.clients");

    // A skill that has no client still runs.
    let skill = bracketing("'{{clients.db.url}}'", "");
    assert_eq!(skill.call(input, &[]).text(), "[evil]");
    assert!(
        !skill
            .sandbox(&["check", "./skill"])
            .output()
            .unwrap()
            .status
            .success()
    );
}

#[test]
fn an_input_may_have_a_field_named_clients() {
    let listed = bracketing(
        "'{{clients.db.url}}'",
        "input.schema.properties.clients = {}",
    );
    assert_eq!(
        listed
            .call(json!({"clients": {"db": {"url": "u"}}}), &[])
            .text(),
        "[u]"
    );
    let unlisted = bracketing("'{{clients.0.host}}', '{{clients.0.name}}'", "");
    assert_eq!(
        unlisted
            .call(json!({"clients": [{"host": "h", "name": "n"}]}), &[])
            .text(),
        "[h][n]"
    );
}
