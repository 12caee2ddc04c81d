//! `--allow-secret`.

use serde_json::json;

use crate::support::server::{Server, request};
use crate::support::{Fixture, Reply, assert_holds, eventually, feed, host, needs};

const VALUE: &str = "hunter2\"hunter3";
const GRANT: [&str; 2] = ["--allow-secret", "KEY"];

fn exec(skill: &Fixture) -> Reply {
    skill
        .exec_command(&GRANT)
        .env("KEY", VALUE)
        .output()
        .unwrap()
        .into()
}

#[test]
fn a_secret_comes_from_a_variable_a_file_or_a_systemd_credential() {
    let skill = Fixture::sh(
        "printf %s \"$KEY\" | tr a-z A-Z",
        "needs.secrets = ['KEY']\noutput.format = 'text'",
    );
    skill
        .exec(&[])
        .fails("GRANT_REQUIRED", "--allow-secret KEY");
    skill
        .exec(&GRANT)
        .fails("INVALID_CONFIG", "cannot read the secret KEY");
    assert_eq!(exec(&skill).text(), VALUE.to_uppercase());

    let file = skill.write("file", "\u{feff}from a file\r\n");
    skill.write("unit/KEY", "by its name");
    skill.write("unit/api", "by another");
    let places = [
        (String::new(), "by its name"),
        ("secrets.KEY.credential = 'api'".into(), "by another"),
        ("secrets.KEY.env = 'OTHER'".into(), "from a variable"),
        (format!("secrets.KEY.file = {file:?}"), "from a file"),
    ];
    for (config, wanted) in places {
        skill.write("home/config.toml", config);
        let mut exec = skill.exec_command(&GRANT);
        exec.env("CREDENTIALS_DIRECTORY", skill.path("unit"))
            .env("OTHER", "from a variable");
        assert_eq!(
            Reply::from(exec.output().unwrap()).text(),
            wanted.to_uppercase()
        );
    }
}

#[test]
fn no_grant_shows_systemds_credentials() {
    needs!("namespaces_or_landlock");
    let skill = Fixture::empty();
    let files = [
        skill.write("run/unit/KEY", "1"),
        skill.write("run/other", "2"),
    ];
    skill.set(&["sh", "-c", &format!("cat {}; :", files.join(" "))], "");
    let mut exec = skill.exec_command(&["--allow-read", "run"]);
    assert_eq!(
        Reply::from(
            exec.env("CREDENTIALS_DIRECTORY", skill.path("run/unit"))
                .output()
                .unwrap()
        )
        .payload(),
        2
    );
}

#[test]
fn a_secret_is_masked_in_logs_and_errors_and_is_stored_nowhere() {
    let cases = [
        (
            r#"echo "$KEY" >&2; printf %s "$KEY" | base64 >&2; exit 9"#,
            "",
            "EXECUTION_CRASHED",
        ),
        (r#"printf '%190s%s' x "$KEY""#, "", "INVALID_OUTPUT"),
        (r#"echo "$KEY"; exit 1"#, "exit_codes.1 = 'NO'", "NO"),
        (
            r#"printf %s '{"error": {"code": "NO", "message": "hunter2\"hunter3"}}'; exit 1"#,
            "",
            "NO",
        ),
        (
            r#"printf %s '{"a": "hunter2\"hunter3"}' >"$SKILL_METADATA"; echo 1"#,
            "",
            "success",
        ),
        (
            r#"printf %s '{"error": {"code": "NO", "message": "hunter2\u0022hunter3"}}'; exit 1"#,
            "",
            "NO",
        ),
        (
            r#"printf %s '{"a": ["?key=hunter2\"hunter3"]}'"#,
            "",
            "success",
        ),
        (r#"echo "$KEY""#, "output.format = 'text'", "success"),
        (
            r#"touch "$SKILL_OUT/$KEY"; ln -s a "$SKILL_OUT/link $KEY"; echo 1"#,
            "",
            "success",
        ),
        // Only its second half is within the last 8 KiB.
        (r#"printf '%s%8185s' "$KEY" x >&2; echo 1"#, "", "success"),
    ];
    for (script, rest, code) in cases {
        let skill = Fixture::sh(script, rest);
        let reply = exec(&skill);
        let said = [&*reply.stdout, &reply.stderr].concat();
        assert!(
            reply.code() == code
                && said.contains("*******")
                && !said.contains("hunter")
                && !said.contains("aHVud"),
            "{said}"
        );
        assert_eq!(host(&skill.path("home"), "grep -rl hunter . || :"), "");
    }
}

#[test]
fn a_secret_or_a_variable_named_like_one_is_masked_wherever_it_leaves() {
    let script = r#"echo "$API_KEY $REGION" | tee $SKILL_OUT/file; echo "$API_KEY" >&2"#;
    let mut skill = Fixture::sh(script, "output.format = 'text'");
    skill.env.extend([
        ("API_KEY", "hunter22".into()),
        ("REGION", "eu-north".into()),
    ]);
    for grant in ["--allow-secret", "--allow-env"] {
        let flags = [grant, "API_KEY", "--allow-env", "REGION"];
        let reply = skill.exec(
            &[
                &flags[..],
                &["--out", "out", "--idempotency-key", &grant[2..]],
            ]
            .concat(),
        );
        assert_eq!(reply.text(), "******** eu-north\n");
        assert_eq!(
            host(&skill.path("out"), "cat file; rm file"),
            "******** eu-north\n"
        );
        assert_holds(
            &reply.json["warnings"],
            &["masked in the payload", "masked in the file"],
        );
        assert_eq!(
            host(&skill.path("home"), "grep -rl -e hunter -e aHVud . || :"),
            ""
        );

        skill.write("out/file", "hunter22\n");
        let reply = skill.exec(&[&flags[..], &["--out", "out"]].concat());
        assert_eq!(reply.json["files"][0]["masked"], true);
        assert_eq!(host(&skill.path("out"), "cat file; rm file"), "hunter22\n");

        let command = [
            "--",
            "sh",
            "-c",
            "echo $API_KEY $REGION; printf hun >&2; sleep 0.2; printf ter22 >&2",
        ];
        let said = skill.says(&[&["run"], &flags[..], &command].concat(), 0);
        assert!(said.starts_with("******** eu-north\n********"), "{said}");
        assert_holds(said, &["a secret was masked"]);
    }
}

#[test]
fn a_running_server_picks_up_a_new_client_and_each_new_value_of_its_secret() {
    needs!("namespaces_or_landlock");
    let api = Server::hello();
    let skill = Fixture::talker("SKILL_CLIENT_CRM", "needs.clients = ['crm']");
    let served = skill.serve(&["./skill", "--allow-client", "crm"]);
    let call = || served.call("test.skill", json!({"say": request("GET /me", &[])}), &[]);
    assert_holds(call().text, &["sandbox client add crm"]);

    let url = format!("http://{}/v1", api.address());
    let said = skill.says(
        &[
            "client",
            "add",
            "crm",
            &url,
            "--query",
            "v=2",
            "--header",
            "Authorization: Bearer {{CRM_KEY}}",
        ],
        0,
    );
    assert_holds(said, &["$SKILL_CLIENT_CRM", "sandbox secret set CRM_KEY"]);
    eventually(|| call().text.contains("sandbox secret set CRM_KEY"));
    for key in ["first-key", "second-key"] {
        let mut set = skill.sandbox(&["secret", "set", "CRM_KEY"]);
        assert!(
            feed(&mut set, format!("{key}\n").as_bytes())
                .status
                .success()
        );
        assert_holds(call().text, &["hello"]);
        let sent = api.requests().pop().unwrap();
        assert_holds(sent, &["GET /v1/me?v=2 ", &format!("Bearer {key}\r\n")]);
    }
    skill.says(&["client", "remove", "crm"], 0);
    eventually(|| call().text.contains("sandbox client add crm"));
}
