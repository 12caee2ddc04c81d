//! Claims, kept results, the fallback cache, `$SKILL_STATE` and rules.

use serde_json::json;

use crate::old_store::{OldStore, assert_keeps, sha256};

/// What a duplicate gets of the first call's result.
const SHARED: [&str; 13] = [
    "status",
    "payload",
    "error",
    "skill_id",
    "version",
    "standby_for",
    "isolation",
    "metadata",
    "fallback",
    "files",
    "steps",
    "input_hash",
    "output_hash",
];

pub fn a_key_gives_its_first_result_and_nothing_runs(old: OldStore) {
    let names = [
        "files",
        "out",
        "null",
        "error",
        "crash",
        "host-file",
        "host-folder",
        "cache-fallback",
        "standby",
        "undone",
        "resumed",
    ];
    // Of a file that went to `--out` only the path was stored, so a duplicate reads it there.
    old.write("out/made", "made\n");
    for name in names {
        let mut first = old.facts["calls"][name]["result"].clone();
        if name == "out" {
            first["files"] = old.with_new_paths(&first["files"]);
        }
        // The alert is for the first caller, and is not stored.
        if let Some(alert) = first.pointer_mut("/fallback/alert") {
            alert.take();
        }
        // A duplicate has the hash of its own input. The first call's input had the standby's defaults.
        if name == "standby" {
            first["input_hash"] = sha256("{}").into();
        }
        let again = old.repeat(name).json;
        assert_eq!(again["duplicate_of"], first["execution_id"], "{again}");
        for key in SHARED {
            assert_keeps(&again[key], &first[key], &format!("{name}: {key}"));
        }
    }
    assert_eq!(old.runs().len(), 0);

    // A transient failure gave up its claim.
    assert_eq!(old.repeat("skill-fallback").json["attempts"], 2);
}

pub fn a_key_is_still_bound_to_its_input_and_its_caller(old: OldStore) {
    let other_input = ["--idempotency-key", "null", "--input", "{}"];
    old.dispatch("note", &other_input)
        .fails("IDEMPOTENCY_CONFLICT", "");
    let other_user = old.dispatch("note", &[&other_input[..], &["--user", "eve"]].concat());
    assert_eq!(other_user.json["attempts"], 1);

    // The claim remembers the permissions that the first call needed.
    old.configure(&["roles.clerk = ['notes.write']"]);
    let manifest = "id = 'note'\nversion = '2.0.0'\ncommand = ['cat']";
    old.write("skill/skill.toml", manifest);
    old.says(&["publish", "./skill", "--afresh", "--promote"], 0);
    old.repeat("files")
        .fails("PERMISSION_DENIED", "notes.extra");
}

pub fn a_dedupe_window_is_still_shared_among_callers(old: OldStore) {
    // A window is a month at most, so it has ended and must be opened again.
    let first = &old.facts["calls"]["dedupe"]["result"]["execution_id"];
    let id = first.as_str().unwrap();
    old.sql(&format!(
        "UPDATE claims SET expires = expires * 3 WHERE execution_id = '{id}';
        UPDATE kept SET expires = expires * 3 WHERE key = '{id}'"
    ));
    assert_eq!(old.repeat("dedupe").json["duplicate_of"], *first);
    let with_default = r#"{"as": "daily", "n": 1}"#;
    let other = old.dispatch("daily", &["--input", with_default]);
    assert_eq!(other.json["duplicate_of"], *first);
    assert_eq!(old.runs().len(), 0);
}

pub fn a_lost_call_runs_again_only_if_it_is_idempotent(old: OldStore) {
    old.let_go();
    let reply = old.repeat("lost");
    let first = &reply.fails("OUTCOME_UNKNOWN", "")["details"]["first_execution_id"];
    let expected = json!([{"execution_id": first, "code": "OUTCOME_UNKNOWN"}]);
    let records = old.audit(&["--field", "order.id=18", "--until", "1d"]);
    assert_keeps(&records.into(), &expected, "the lost call's record");

    old.repeat("lost-idempotent").payload();
    assert_eq!(old.runs(), ["again"]);
}

pub fn a_key_that_a_skill_sent_is_still_its_own(old: OldStore) {
    let reply = old.dispatch("relay", &["--input", "null", "--token", old.secret("ada")]);
    let first = &old.facts["jobs"]["denied"]["result"]["payload"];
    assert_eq!(reply.payload()["duplicate_of"], first["execution_id"]);
    assert_eq!(old.runs().len(), 0);
}

pub fn the_cached_fallback_comes_back(old: OldStore) {
    old.write("shared/runs.down", "");
    let reply = old.repeat("cached");
    reply.fails("DOWN", "");
    let calls = &old.facts["calls"];
    let expected = json!({
        "tier": "cache",
        "payload": calls["cached"]["result"]["payload"],
        "as_of": calls["cache-fallback"]["result"]["fallback"]["as_of"],
    });
    assert_keeps(&reply.json["fallback"], &expected, "fallback");
}

pub fn skills_find_the_state_that_they_left(old: OldStore) {
    assert_eq!(old.dispatch("counter", &[]).payload(), 3);
    let by_path = old.dispatch("local/counter.skill.toml", &["--allow-state"]);
    assert_eq!(by_path.payload(), 3);
}

pub fn a_rule_still_holds_and_another_goes_on_counting(old: OldStore) {
    let vetoed = old.dispatch("pay", &[]);
    assert_eq!(vetoed.code(), "VETO");
    assert_eq!(vetoed.json["precheck"], "gate");

    let fired = || old.audit(&["--kind", "rule", "--skill", "daily"]).len();
    assert_eq!(fired(), 0);
    old.dispatch("daily", &["--input", r#"{"then": "LATE"}"#])
        .fails("LATE", "");
    assert_eq!(fired(), 1);
}
