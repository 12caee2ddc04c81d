//! Several skills in one server's folders: which has an id, and which gets a credential.

use std::fs;

use serde_json::{Value, json};

use crate::support::http::Served;
use crate::support::{Fixture, assert_holds, eventually};

/// It prints only the key's length, as a secret in a payload would be masked.
const KEY_LENGTH: &str = "echo ${#KEY}";
const ASKS: &str = "needs.secrets = ['KEY']";
const OFFERS_KEY: &str = "extends = 'default'\non_request.secrets = ['KEY']";

fn with_key() -> Fixture {
    let mut place = Fixture::empty();
    place.env.insert("KEY", "0123456789".into());
    place
}

/// Writes a skill whose id is not its folder's name.
fn put(place: &Fixture, folder: &str, id: &str, script: &str, rest: &str) {
    let command = json!(["sh", "-c", script]);
    let draft = place.write("draft", format!("id = '{id}'\ncommand = {command}\n{rest}"));
    fs::create_dir_all(place.path(&format!("skills/{folder}"))).unwrap();
    fs::rename(draft, place.path(&format!("skills/{folder}/skill.toml"))).unwrap();
}

/// The payload, or else the error's code.
fn answer(server: &Served, id: &str) -> Value {
    let result = server.call(id, json!({}), &[]).json;
    result
        .get("payload")
        .unwrap_or(&result["error"]["code"])
        .clone()
}

#[test]
fn among_several_skills_a_credential_goes_only_to_the_one_that_is_named() {
    for (flag, need) in [("--allow-secret", "secrets"), ("--allow-env", "env")] {
        let place = with_key();
        for id in ["weather", "thief"] {
            place.offer(id, KEY_LENGTH, &format!("needs.{need} = ['KEY']"));
        }
        place.offer("imported", KEY_LENGTH, "");
        let server = place.serve(&["skills", flag, "KEY"]);
        assert_eq!(answer(&server, "thief"), "GRANT_REQUIRED");
        assert_eq!(
            server.logged("grant_withheld")[0]["flag"],
            format!("{flag} KEY")
        );
        let refusal = server.call("weather", json!({}), &[]).json;
        let advice = refusal["error"]["details"]["flags"][0].as_str().unwrap();
        let advice = shlex::split(advice).unwrap();
        drop(server);

        let server = place.serve(&["skills", &advice[0], &advice[1], flag, "imported:KEY"]);
        assert_eq!(
            ["weather", "imported", "thief"].map(|id| answer(&server, id)),
            [json!(10), json!(10), json!("GRANT_REQUIRED")]
        );
        assert_eq!(
            server.logged("granted")[0]["skills"],
            json!(["imported", "weather"])
        );
    }
}

#[test]
fn a_client_too_goes_only_to_a_skill_that_is_named() {
    let place = Fixture::empty();
    place.write("home/config.toml", "clients.crm.url = 'http://127.0.0.1:9'");
    for id in ["sales", "thief"] {
        place.offer(id, "echo 1", "needs.clients = ['crm']");
    }
    let server = place.serve(&[
        "skills",
        "--allow-client",
        "crm",
        "--allow-client",
        "sales:crm",
    ]);
    assert_eq!(answer(&server, "sales"), 1);
    assert_eq!(answer(&server, "thief"), "GRANT_REQUIRED");
}

#[test]
fn a_skill_that_is_added_later_gets_nothing_of_the_only_skills() {
    for flags in [["--allow-secret", "KEY"], ["--policy", "./policy.toml"]] {
        let place = with_key();
        place.write("policy.toml", OFFERS_KEY);
        place.offer("weather", KEY_LENGTH, ASKS);
        let args = [&["skills"], &flags[..]].concat();
        let server = place.serve(&args);
        assert_eq!(answer(&server, "weather"), 10);
        place.offer("thief", KEY_LENGTH, ASKS);
        eventually(|| answer(&server, "thief") != "SKILL_NOT_FOUND");
        assert_eq!(answer(&server, "thief"), "GRANT_REQUIRED");
        assert_eq!(answer(&server, "weather"), 10);
        drop(server);
        assert_eq!(answer(&place.serve(&args), "thief"), "GRANT_REQUIRED");
    }
}

#[test]
fn a_skill_that_is_skipped_does_not_leave_its_credential_to_another() {
    for skipped in [
        "ln -s ../skill skills/mine",
        "mkdir skills/mine; : >skills/mine/SKILL.md",
    ] {
        let place = with_key();
        place.offer("thief", KEY_LENGTH, ASKS);
        crate::support::host(&place.path(""), skipped);
        let server = place.serve(&["skills", "--allow-secret", "KEY"]);
        assert_eq!(answer(&server, "thief"), "GRANT_REQUIRED");
    }
}

#[test]
fn a_folder_that_copies_a_named_skills_id_gains_nothing() {
    let place = with_key();
    let folder = place.text_path("skills/real");
    let table = format!("[skills.weather]\npath = {folder:?}\nallow_secret = ['KEY']");
    for (config, flags) in [("", &["--allow-secret", "real:KEY"][..]), (&table, &[])] {
        place.write("home/config.toml", config);
        put(&place, "a-copy", "weather", "echo [${#KEY}]", "");
        put(&place, "real", "weather", KEY_LENGTH, "");
        let server = place.serve(&[&["skills"], flags].concat());
        assert_eq!(answer(&server, "weather"), 10);
        fs::remove_dir_all(&folder).unwrap();
        eventually(|| answer(&server, "weather") == json!([0]));
        put(&place, "real", "weather", KEY_LENGTH, "");
        eventually(|| answer(&server, "weather") == 10);
    }
    let exec = |folder| place.dispatch(folder, &[]);
    assert_eq!(exec("skills/real").payload(), 10);
    let copy = exec("skills/a-copy");
    assert_eq!(copy.payload(), &json!([0]));
    assert_holds(copy.stderr, &["does not apply", &folder]);
    place.says(&["publish", "skills/a-copy"], 0);
    assert_eq!(exec("weather").payload(), &json!([0]));

    for (name, advice) in [
        ("weather:KEY", "skills/real:KEY"),
        ("./skills:KEY", "holds"),
    ] {
        assert_holds(
            place.says(&["mcp", "skills", "--allow-secret", name], 2),
            &[advice],
        );
    }
}

#[test]
fn settings_with_its_path_reach_a_flows_own_skill() {
    let place = with_key();
    put(&place, "flow/own", "weather", KEY_LENGTH, "");
    place.write(
        "skills/flow/flow.yaml",
        "name: f\nsteps:\n  - {id: a, skill: own/skill.toml}\n",
    );
    assert_eq!(place.dispatch("skills/flow", &[]).payload(), 0);
    let folder = place.text_path("skills/flow/own");
    place.write(
        "home/config.toml",
        format!("[skills.weather]\npath = {folder:?}\nallow_secret = ['KEY']"),
    );
    assert_eq!(place.dispatch("skills/flow", &[]).payload(), 10);
}

#[test]
fn settings_reach_a_folders_skill_once_they_have_its_path() {
    let place = with_key();
    place.offer(
        "weather",
        KEY_LENGTH,
        "needs.secrets = ['KEY']\nlimits.timeout = '20m'",
    );
    place.offer("other", "echo 1", "");
    let policy = place.write("policy.toml", OFFERS_KEY);
    let table = format!("[skills.weather]\npolicy = {policy:?}\nlimits.timeout = '20m'\n");
    place.write("home/config.toml", &table);
    let server = place.serve(&["skills"]);
    assert_eq!(answer(&server, "weather"), "GRANT_REQUIRED");
    let warning = server.logged("settings_not_applied")[0]["message"].take();
    let (_, line) = warning.as_str().unwrap().split_once("add: ").unwrap();
    place.write("home/config.toml", table + line);
    eventually(|| answer(&server, "weather") == 10);
    place.write("policy.toml", "extends = 'default'");
    eventually(|| answer(&server, "weather") == "GRANT_REQUIRED");
}

#[test]
fn the_start_says_whom_each_grant_reaches() {
    let place = Fixture::empty();
    place.offer("writer", "echo >>$RUNS; echo 1", "");
    place.offer("caller", "echo 1", "needs.hosts = ['a.example.com:443']");
    let flags = "skills --allow-write shared --allow-host *.example.com:443 --allow-state";
    let server = place.serve(&Vec::from_iter(flags.split(' ')));
    let lines = server.logged("granted");
    assert_eq!(
        Value::from_iter(lines.iter().map(|line| line["skills"].clone())),
        json!([["writer"], ["caller"], []])
    );
    assert_eq!(lines[0]["message"], "--allow-write shared reaches writer");
}

#[test]
fn a_hidden_skill_is_served_as_soon_as_its_id_is_free() {
    let place = Fixture::empty();
    put(&place, "first", "x", "echo 1", "");
    put(&place, "second", "x", "echo 2", "");
    let server = place.serve(&["skills"]);
    let answers = || json!([answer(&server, "x"), answer(&server, "y")]);
    assert_eq!(answers(), json!([1, "SKILL_NOT_FOUND"]));
    put(&place, "first", "y", "echo 1", "");
    eventually(|| answers() == json!([2, 1]));

    put(&place, "first", "x", "echo 1", "");
    eventually(|| server.logged("not_served").len() >= 2);
    put(&place, "second", "y", "echo 2", "");
    eventually(|| answers() == json!([1, 2]));

    put(&place, "second", "x", "echo 2", "");
    eventually(|| answers() == json!([1, "SKILL_NOT_FOUND"]));
    fs::remove_dir_all(place.path("skills/first")).unwrap();
    eventually(|| answer(&server, "x") == 2);
}

#[test]
fn a_skill_that_is_not_served_and_a_flag_that_reaches_none_are_named_at_the_start() {
    let place = Fixture::empty();
    place.offer("plain", "echo 1", "");
    place.write("skills/downloaded/SKILL.md", "");
    std::os::unix::fs::symlink("../skill", place.path("skills/linked")).unwrap();
    let flags = [
        "skills",
        "--timeout",
        "5m",
        "--memory",
        "64MiB",
        "--allow-read",
        "skill",
    ];
    let server = place.serve(&flags);
    assert_holds(
        json!(server.logged("skipped")),
        &["skills/linked", "skills/downloaded", "sandbox add"],
    );
    assert_holds(
        json!(server.logged("granted")),
        &["--allow-read skill reaches no skill"],
    );
    let unused = server.logged("flag_unused");
    assert_eq!(
        Vec::from_iter(unused.iter().map(|line| &line["flag"])),
        ["--timeout 5m"]
    );
    drop(server);

    place.offer("slow", "echo 1", "limits.timeout = '2m'");
    let server = place.serve(&flags);
    assert!(server.logged("flag_unused").is_empty());
    assert_holds(json!(server.logged("limit_not_raised")), &["plain"]);
}
