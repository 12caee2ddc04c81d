//! What the skills of a server are granted.

use std::fs;

use serde_json::{Value, json};

use crate::support::registry::ID;
use crate::support::{Fixture, eventually, needs};

#[test]
fn a_flag_reaches_only_the_folders_skills_that_ask() {
    needs!("namespaces_or_landlock");
    let place = Fixture::empty();
    let file = place.write("data/n", "7");
    let script = format!(r#"echo "[$(cat {file} || echo 0), $(cat "$SKILL_CONTEXT")]""#);
    place.offer(
        "asks",
        &script,
        &format!("needs.read = [{file:?}]\nlimits.timeout = '2m'"),
    );
    place.offer("silent", &script, "");
    place.publish("1.0.0", &script, "", &[]);
    let server = place.serve(&["skills", "--allow-read", "data", "--timeout", "5m"]);
    for (id, read, timeout) in [("asks", 7, 120_000), ("silent", 0, 10_000), (ID, 0, 10_000)] {
        let payload = &server.call(id, json!({}), &[]).json["payload"];
        assert_eq!(
            [&payload[0], &payload[1]["timeout_ms"]],
            [read, timeout],
            "{id}"
        );
    }
}

#[test]
fn no_call_runs_under_a_grant_that_was_taken_back_or_a_file_that_was_replaced() {
    needs!("namespaces_or_landlock");
    let place = Fixture::empty();
    let file = place.write("n", "1");
    let script = format!("n=$(cat {file}); cat >/dev/null; echo ${{n:-0}}");
    place.publish("1.0.0", &script, "prestart = true", &[]);
    place.offer("folder", &script, &format!("needs.read = [{file:?}]"));
    place.write(
        "home/config.toml",
        format!("skills.'{ID}'.allow_read = [{file:?}]"),
    );
    place.write(
        "p.toml",
        format!("extends = 'default'\non_request.read = [{file:?}]"),
    );
    let server = place.serve(&["skills", "--policy", "p.toml"]);
    let both = || [ID, "folder"].map(|id| server.call(id, json!({}), &[]).json["payload"].take());
    assert_eq!([both(), both()], [[1, 1]; 2]);
    fs::rename(place.write("next", "2"), &file).unwrap();
    assert_eq!(both(), [2, 2]);

    fs::rename(
        place.write("next", "broken ="),
        place.path("home/config.toml"),
    )
    .unwrap();
    eventually(|| !server.logged("edit_ignored").is_empty());
    assert_eq!(both(), [2, 2]);
    place.write("home/config.toml", "skills.other.policy = '/absent.toml'");
    place.write("p.toml", "extends = 'default'");
    eventually(|| both() == [json!(0), Value::Null]);
}
