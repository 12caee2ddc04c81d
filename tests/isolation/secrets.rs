//! `--allow-secret`.

use crate::support::{Fixture, Reply, host, needs};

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
        "printf %s \"$KEY\"",
        "needs.secrets = ['KEY']\noutput.format = 'text'",
    );
    skill
        .exec(&[])
        .fails("GRANT_REQUIRED", "--allow-secret KEY");
    skill
        .exec(&GRANT)
        .fails("INVALID_CONFIG", "cannot read the secret KEY");
    assert_eq!(exec(&skill).text(), VALUE);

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
        assert_eq!(Reply::from(exec.output().unwrap()).text(), wanted);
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
