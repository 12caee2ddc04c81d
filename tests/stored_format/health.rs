//! Health. A record counts only while the skill's content and grants have the digests that are stored with it.

use serde_json::{Value, json};

use crate::old_store::{OldStore, assert_keeps};
use crate::support::Reply;

/// The input that crashed the skills.
const CRASH: [&str; 2] = ["--input", r#"{"then": "crash"}"#];

/// What `sandbox health` said of the skill `id`.
fn stored<'a>(old: &'a OldStore, id: &str) -> &'a Value {
    let all = old.facts["readings"]["health --json"].as_array().unwrap();
    all.iter().find(|entry| entry["skill_id"] == id).unwrap()
}

#[track_caller]
fn assert_refused(old: &OldStore, id: &str, reply: &Reply) {
    let details = &reply.fails("SKILL_UNHEALTHY", "")["details"];
    for key in ["cause", "since", "next_trial"] {
        assert_eq!(details[key], stored(old, id)[key], "{key}");
    }
}

pub fn an_unhealthy_skill_is_still_refused(old: OldStore) {
    let by_path = old.dispatch("local/crash.skill.toml", &["--policy", "local/policy.toml"]);
    assert_refused(&old, "crash", &by_path);
}

/// The content digest of a flow's own skill covers its folder's modes and symlinks' times, which the fixture does not keep.
/// So the step runs again, and its new record must replace the stored one and have the same grants digest.
pub fn a_flows_own_skill_has_the_same_health_key_and_grants(old: OldStore) {
    let record =
        || old.select_json(r#"SELECT body FROM health WHERE body LIKE '%"brittle/step"%'"#);
    let before = record();
    old.dispatch("brittle", &[]).fails("EXECUTION_CRASHED", "");
    let after = record();
    assert_eq!(after.as_array().unwrap().len(), 1);
    assert_ne!(after[0]["standing"], before[0]["standing"]);
    assert_eq!(after[0]["grants_digest"], before[0]["grants_digest"]);
}

/// A change to the limits, system paths or system calls of policies/default.toml fails this: see the fixture's README.
pub fn health_survives_under_a_built_in_policy(old: OldStore) {
    assert_refused(&old, "plain", &old.dispatch("plain", &CRASH));
}

pub fn health_survives_under_every_kind_of_grant(old: OldStore) {
    assert_refused(&old, "rich", &old.dispatch("rich", &CRASH));
    // The digest is what decides: other grants clear the record.
    let changed = old.dispatch("rich", &[&CRASH[..], &["--allow-env", "OTHER"]].concat());
    assert_eq!(changed.json["health"], "healthy", "{}", changed.json);
}

pub fn a_suspect_is_still_refused_and_others_are_not(old: OldStore) {
    let suspect = [&CRASH[..], &["--token", old.secret("ada")]].concat();
    old.dispatch("moody", &suspect)
        .fails("SKILL_UNHEALTHY", "EXECUTION_CRASHED");
    old.dispatch("moody", &["--token", old.secret("bob")])
        .payload();
}

/// Each has two of the three that make a skill unhealthy.
pub fn timeouts_and_failed_probes_go_on_counting(old: OldStore) {
    let third = (0..100)
        .map(|_| old.dispatch("slow", &["--input", r#"{"then": "spin"}"#]))
        .find(|reply| !reply.was_starved())
        .unwrap();
    let expected = json!({"error": {"code": "TIMEOUT"}, "health": "unhealthy"});
    assert_keeps(&third.json, &expected, "result");

    old.says(&["health", "probe", "sickly"], 1);
    assert_eq!(old.json(&["show", "sickly"])["health"], "unhealthy");
}
