//! `[[rules]]` in `config.toml`.

use serde_json::json;

use crate::support::flow::ACT;
use crate::support::registry::each;
use crate::support::server::Server;
use crate::support::{Fixture, assert_holds, eventually};

const RULE: &str = "[[rules]]\nskill = 'pay'\ncode = 'SHORT'\ncount = 2\nwithin = '1h'\n";

fn pay(place: &Fixture, input: serde_json::Value) -> crate::support::Reply {
    place.dispatch("pay", &["--input", &input.to_string()])
}

#[test]
fn a_rule_puts_a_precheck_in_front_of_a_skill_for_a_while() {
    let place = Fixture::empty();
    place.publish_as("pay", ACT, "fallback.user_message = 'sorry'", &[]);
    place.publish_as("check", r#"echo check >>$RUNS; if grep -q bad; then echo '{"error":{"code":"VETO"}}'; exit 1; fi; echo 1"#, "", &[]);
    place.write(
        "home/config.toml",
        format!("{RULE}precheck = 'check'\nfor = '10m'"),
    );
    for fail in ["SHORT", "OTHER", "SHORT"] {
        pay(&place, json!({"as": "bad", "fail": fail})).fails(fail, "");
    }
    let vetoed = pay(&place, json!({"as": "bad"}));
    assert_eq!(
        (
            vetoed.code(),
            &vetoed.json["precheck"],
            vetoed.json.get("fallback")
        ),
        ("VETO", &json!("check"), None)
    );
    pay(&place, json!({"as": "good"})).payload();
    assert_eq!(
        each(&place.audit(&["--kind", "rule", "--alerts"]), "code"),
        json!(["SHORT"])
    );

    let fired = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() - 600_000;
    place.sql(&format!(
        r#"UPDATE streaks SET body = '{{"fired": {fired}}}'"#
    ));
    pay(&place, json!({"as": "bad"})).payload();
    assert_eq!(
        place.runs(),
        ["bad", "bad", "bad", "check", "check", "good", "bad"]
    );
}

#[test]
fn a_rule_alerts_once_for_the_calls_of_every_process() {
    let place = Fixture::empty();
    let hook = Server::hello();
    place.publish_as("pay", ACT, "", &[]);
    place.write(
        "home/config.toml",
        format!("serve.webhook = 'http://{}/'\n{RULE}", hook.address()),
    );
    let server = place.serve(&[]);
    let short = json!({"fail": "SHORT"});
    server.call("pay", short.clone(), &[]);
    for _ in 0..3 {
        pay(&place, short.clone());
    }
    eventually(|| !hook.requests().is_empty());
    assert_holds(
        &hook.requests()[0],
        &["pay@0.0.0 gave SHORT 2 times within 3600s"],
    );
    assert_eq!(place.audit(&["--kind", "rule"]).len(), 1);
}
