//! What an added skill is granted, and by whom.

use serde_json::json;

use crate::support::{Fixture, assert_holds};

const KEY_LENGTH: &str = "echo ${#KEY}";

fn with_key() -> Fixture {
    let mut place = Fixture::with_demo(KEY_LENGTH);
    place.env.insert("KEY", "0123456789".into());
    place
}

#[test]
fn adding_grants_nothing_whatever_a_downloaded_manifest_asks_for() {
    let place = with_key();
    let manifest =
        format!("id = 'other'\ncommand = ['sh', '-c', '{KEY_LENGTH}']\nneeds.secrets = ['KEY']");
    place.write("source/demo/skill.toml", manifest);
    assert_holds(
        place.says(&["add", "source"], 0),
        &[
            "It came with its own manifest",
            "sandbox grant demo --allow-secret KEY",
        ],
    );
    assert_eq!(place.listed(), json!(["demo"]));

    place.write(
        "policy.toml",
        "extends = 'default'\non_request.secrets = ['KEY']",
    );
    let server = place.serve(&["--allow-secret", "KEY", "--policy", "./policy.toml"]);
    let refused = server.call("demo", json!({}), &[]).json;
    assert_eq!(refused["error"]["code"], "GRANT_REQUIRED");
    assert_holds(
        &refused["error"]["suggestion"],
        &["sandbox grant demo --allow-secret KEY"],
    );
    place.says(&["grant", "demo", "--allow-secret", "KEY"], 0);
    assert_eq!(server.call("demo", json!({}), &[]).json["payload"], 10);
}

#[test]
fn a_grant_is_for_one_skill_and_a_rollback_does_not_bring_it_back() {
    let place = with_key();
    place.agent_skill("other", "other", &[("say.sh", KEY_LENGTH)]);
    assert_holds(
        place.says(&["add", "source", "--allow-secret", "KEY"], 2),
        &["would reach every skill"],
    );
    assert_eq!(place.listed(), json!([]));
    place.says(&["add", "source"], 0);
    place.says(
        &["add", "source", "--skill", "demo", "--allow-secret", "KEY"],
        0,
    );
    let lengths = || ["demo.say", "other.say"].map(|id| place.dispatch(id, &[]).text().to_owned());
    assert_eq!(lengths(), ["10\n", "0\n"]);

    place.write("source/demo/new", "");
    place.says(&["update", "--yes"], 0);
    assert_eq!(lengths(), ["10\n", "0\n"]);
    assert_holds(
        place.says(&["grant", "demo", "--revoke", "--allow-secret", "KYE"], 2),
        &["was not granted"],
    );
    assert_holds(
        place.says(&["grant", "demo", "--revoke", "--allow-secret", "KEY"], 0),
        &["granted nothing"],
    );
    place.says(&["rollback", "demo"], 0);
    assert_eq!(lengths(), ["0\n", "0\n"]);
    assert_eq!(place.audit(&["--kind", "grant"]).len(), 3);
}

#[test]
fn a_grant_that_could_not_work_is_refused() {
    let place = with_key();
    place.says(&["add", "source"], 0);
    for (flags, exit, words) in [
        (["demo", "--allow-read", "absent"], 2, "cannot grant"),
        (
            ["demo", "--allow-read", "home"],
            2,
            "the sandbox's own folder",
        ),
        (
            ["demo", "--allow-client", "crm"],
            2,
            "sandbox client add crm",
        ),
        (["demo.say", "--allow-env", "A"], 2, "sandbox grant demo"),
        (["dmeo", "--allow-env", "A"], 1, "did you mean"),
    ] {
        assert_holds(
            place.says(&[&["grant"], &flags[..]].concat(), exit),
            &[words],
        );
    }
    assert_eq!(
        place.prints(&["grant", "demo"]).trim(),
        "demo is granted nothing"
    );
}

#[test]
fn only_an_admin_adds_or_grants() {
    let place = with_key();
    place.says(&["add", "source"], 0);
    let token = place.token("agent", "run_code");
    for command in [
        &["add", "source"][..],
        &["update"],
        &["lock"],
        &["grant", "demo", "--allow-env", "KEY"],
    ] {
        assert_holds(
            place.says(&[command, &["--token", &token]].concat(), 1),
            &["PERMISSION_DENIED"],
        );
    }
}

#[test]
fn an_added_skill_has_minutes_unless_the_server_or_its_own_grant_says_otherwise() {
    let place = Fixture::with_demo(r#"sed 's/.*"timeout_ms"://; s/}//' "$SKILL_CONTEXT""#);
    place.says(&["add", "source"], 0);
    assert_eq!(place.dispatch("demo.say", &[]).text(), "300000");
    let server = place.serve(&["--timeout", "20m"]);
    let timeout = || server.call("demo.say", json!({}), &[]).json["payload"]["text"].clone();
    assert_eq!(timeout(), "1200000");
    place.says(&["grant", "demo", "--timeout", "9s"], 0);
    assert_eq!(timeout(), "9000");
    assert_eq!(server.logged("flag_unused").len(), 0);
}

#[test]
fn a_published_version_can_be_granted_too() {
    let place = with_key();
    place.publish("1.0.0", KEY_LENGTH, "", &[]);
    place.says(&["grant", "test.skill", "--allow-secret", "KEY"], 0);
    assert_eq!(place.dispatch("test.skill", &[]).payload(), 10);
    place.publish("1.1.0", KEY_LENGTH, "", &["--promote"]);
    assert_eq!(place.dispatch("test.skill", &[]).payload(), 0);
}

#[test]
fn a_deprecated_skill_and_its_grants_do_not_come_back_unasked() {
    let place = with_key();
    place.says(&["add", "source", "--allow-secret", "KEY"], 0);
    place.says(&["deprecate", "demo"], 0);
    assert_holds(place.says(&["update", "demo"], 1), &["demo is deprecated"]);
    assert_holds(
        place.says(&["add", "source"], 1),
        &["would be in use again", "--allow-secret KEY"],
    );
    assert_eq!(place.listed(), json!([]));
    place.says(&["add", "source", "--yes"], 0);
    assert_eq!(place.dispatch("demo.say", &[]).text(), "10\n");
}

#[test]
fn the_configuration_adds_to_a_skills_grants_or_to_one_scripts() {
    let place = with_key();
    place.write("source/demo/other.sh", KEY_LENGTH);
    place.says(&["add", "source"], 0);
    let lengths = || ["demo.say", "demo.other"].map(|id| place.dispatch(id, &[]).text().to_owned());
    place.write(
        "home/config.toml",
        "skills.'demo.say'.allow_secret = ['KEY']",
    );
    assert_eq!(lengths(), ["10\n", "0\n"]);
    place.write("home/config.toml", "skills.demo.allow_secret = ['KEY']");
    assert_eq!(lengths(), ["10\n", "10\n"]);
}
