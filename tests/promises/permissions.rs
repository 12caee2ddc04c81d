//! Tokens, roles and permissions.

use serde_json::json;

use crate::support::registry::{ID, each};
use crate::support::{Fixture, Reply, assert_holds, eventually, host};

const TELLS: &str = r#"echo >>$RUNS; cat "$SKILL_CONTEXT""#;

#[test]
fn a_call_needs_every_permission_and_is_told_which_it_lacks() {
    let place = Fixture::empty();
    place.write(
        "home/config.toml",
        "roles.clerk = ['desk', 'read_write']\nroles.desk = ['pay', 'clerk']",
    );
    place.publish(
        "1.0.0",
        TELLS,
        "permissions = ['read_only', 'external_read']",
        &["--permission", "pay"],
    );
    let holders = [
        ("read_only", json!(["external_read", "pay"])),
        ("external_write", json!(["pay", "read_only"])),
        ("clerk", json!(["external_read"])),
    ];
    for (role, missing) in holders {
        let token = place.token(role, role);
        assert_eq!(
            place
                .dispatch(ID, &["--token", &token])
                .fails("PERMISSION_DENIED", role)["details"]["missing"],
            missing
        );
        assert_eq!(place.json(&["list", "--token", &token]), json!([]));
    }
    assert_eq!(place.runs().len(), 0);
    for held in ["admin", "clerk,external_write"] {
        let reply = place.dispatch(ID, &["--token", &place.token(held, held)]);
        assert_eq!(
            [&reply.payload()["user_id"], &reply.payload()["permissions"]],
            [&json!(held), &json!(["external_read", "pay", "read_only"])]
        );
    }
    place.dispatch(ID, &[]).payload();
    assert_eq!(
        each(&place.audit(&["--user", "clerk"]), "code"),
        json!(["PERMISSION_DENIED"])
    );
}

#[test]
fn a_token_is_stored_hashed_and_ends_when_it_expires_or_is_revoked() {
    let place = Fixture::with_versions(&["1.0.0"]);
    let token = place.token("agent", "read_only");
    let with = |token: &str| {
        Reply::from(
            place
                .sandbox(&["exec", ID])
                .env("SANDBOX_TOKEN", token)
                .output()
                .unwrap(),
        )
    };
    with(&format!("{token}\r\n")).payload();
    assert_holds(
        place.says(&["token", "create", "agent"], 2),
        &["Revoke it first"],
    );
    place.says(&["token", "revoke", "agent"], 0);
    with(&token).fails("UNAUTHENTICATED", "is revoked");
    let brief = place.prints(&["token", "create", "brief", "--expires", "50ms"]);
    eventually(|| with(&brief).stdout.contains("is expired"));
    for wrong in ["", "sbx_0", &token[..token.len() - 1]] {
        with(wrong).fails("UNAUTHENTICATED", "is not known");
    }
    place
        .exec(&["--no-state", "--token", &token])
        .fails("UNAUTHENTICATED", "without a state folder");
    assert_eq!(
        each(place.json(&["token", "list"]).as_array().unwrap(), "state"),
        json!(["revoked", "expired"])
    );
    assert_eq!(
        host(
            &place.path("home"),
            &format!("grep -rl {} . || :", &token[4..40])
        ),
        ""
    );
}

#[test]
fn only_an_admin_changes_anything_and_each_try_is_recorded() {
    let place = Fixture::with_versions(&["1.0.0", "1.1.0"]);
    let token = place.token("agent", "read_write,external_write");
    let commands = [
        "publish ./skill --force",
        "promote test.skill",
        "rollback test.skill",
        "canary test.skill 1.1.0 --percent 5",
        "deprecate test.skill",
        "remove test.skill --all",
        "token create more --permission admin",
        "token revoke agent",
        "token list",
        "audit",
        "logs x",
        "health reset test.skill",
        "test test.skill",
    ];
    for command in commands {
        let words: Vec<_> = command.split(' ').chain(["--token", &token]).collect();
        assert_holds(place.says(&words, 1), &["PERMISSION_DENIED", "lacks admin"]);
    }
    assert_eq!(
        each(&place.audit(&["--user", "agent"]), "kind"),
        json!(vec!["refusal"; 13])
    );
    place
        .dispatch(ID, &["--token", &token, "--force"])
        .fails("PERMISSION_DENIED", "force");
    place.says(
        &["promote", ID, "--token", &place.token("boss", "admin")],
        0,
    );
}

#[test]
fn a_token_calls_for_another_user_only_with_act_as_and_both_are_recorded() {
    let place = Fixture::empty();
    place.publish("1.0.0", TELLS, "", &[]);
    place
        .dispatch(
            ID,
            &[
                "--user",
                "ada",
                "--token",
                &place.token("plain", "read_only"),
            ],
        )
        .fails("PERMISSION_DENIED", "lacks act_as");
    assert_eq!(
        place
            .dispatch(
                ID,
                &[
                    "--user",
                    "ada",
                    "--token",
                    &place.token("gateway", "act_as")
                ]
            )
            .payload()["user_id"],
        "ada"
    );
    assert_eq!(
        each(&place.audit(&["--user", "ada"]), "caller"),
        json!(["token:gateway"])
    );
}
