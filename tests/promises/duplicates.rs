//! `dedupe` and idempotency keys.

use std::collections::BTreeSet;
use std::fs;

use serde_json::json;

use crate::support::registry::{ID, each};
use crate::support::{Fixture, Reply, eventually, host};

const KEY: [&str; 2] = ["--idempotency-key", "k"];
const PAY: &str = "echo paid >>$RUNS; wc -l <$RUNS";
/// Like `PAY`, but it answers only once the test has removed `shared/runs.shut`.
const PAY_SLOWLY: &str =
    "echo paid >>$RUNS; while test -e $RUNS.shut; do sleep 0.02; done; wc -l <$RUNS";

fn published(script: &str, rest: &str, flags: &[&str]) -> Fixture {
    let place = Fixture::empty();
    place.publish(
        "1.0.0",
        script,
        rest,
        &[flags, &["--timeout", "30s"]].concat(),
    );
    place
}

#[test]
fn fifty_processes_with_one_key_run_the_skill_once() {
    let place = published(PAY_SLOWLY, "", &[]);
    let shut = place.write("shared/runs.shut", "");
    let calls: Vec<_> = (0..50).map(|_| place.start(ID, &KEY)).collect();
    eventually(|| !place.runs().is_empty());
    fs::remove_file(shut).unwrap();
    let replies: Vec<_> = calls.into_iter().map(Reply::from).collect();
    assert!(replies.iter().all(|reply| reply.payload() == 1));
    let (duplicates, first): (Vec<_>, Vec<_>) = replies
        .iter()
        .partition(|reply| reply.json["deduplicated"] == true);
    assert_eq!((place.runs().len(), first.len()), (1, 1));
    assert!(
        duplicates
            .iter()
            .all(|reply| reply.json["duplicate_of"] == first[0].json["execution_id"])
    );
    let ids = BTreeSet::from_iter(
        place
            .audit(&["--kind", "call"])
            .iter()
            .map(|record| record["execution_id"].to_string()),
    );
    assert_eq!(ids.len(), 50);
    place.says(&["audit", "verify"], 0);
}

#[test]
fn a_key_belongs_to_one_input_and_one_caller() {
    let place = published(PAY, "", &[]);
    let call = |input: &str, flags: &[&str]| {
        place.dispatch(ID, &[&KEY[..], &["--input", input], flags].concat())
    };
    assert_eq!(
        [
            call(r#"{"a":1,"b":2}"#, &[]).payload(),
            call(r#"{ "b": 2, "a": 1 }"#, &[]).payload()
        ],
        [1, 1]
    );
    call("{}", &[]).fails("IDEMPOTENCY_CONFLICT", "another input");
    assert_eq!(call("{}", &["--user", "ada"]).payload(), 2);
    assert_eq!(
        call("{}", &["--token", &place.token("ada", "read_only")]).payload(),
        3
    );
    assert_eq!(
        place
            .exec(&[&KEY[..], &["--allow-write", "shared"]].concat())
            .payload(),
        4
    );
    place
        .exec(&[&KEY[..], &["--no-state"]].concat())
        .fails("INVALID_CONFIG", "needs a state folder");

    let place = published(PAY, "", &["--share-duplicates"]);
    assert_eq!(
        ["ada", "bob"].map(|user| place
            .dispatch(ID, &[&KEY[..], &["--user", user]].concat())
            .payload()
            .clone()),
        [1, 1]
    );
}

#[test]
fn dedupe_holds_for_its_window_and_a_key_for_its_own() {
    let place = published(PAY, "dedupe = '1h'", &[]);
    let payload = |flags: &[&str]| place.dispatch(ID, flags).payload().clone();
    assert_eq!(
        [
            payload(&[]),
            payload(&[]),
            payload(&KEY),
            payload(&["--input", "[]"])
        ],
        [1, 1, 1, 2]
    );
    place.sql("UPDATE claims SET expires = expires - 7200000; UPDATE kept SET expires = expires - 7200000");
    assert_eq!([payload(&[]), payload(&KEY)], [3, 1]);
}

#[test]
fn an_upgrade_or_a_crash_since_does_not_make_it_run_again() {
    let place = published(PAY, "", &[]);
    place.dispatch(ID, &KEY).payload();
    place.publish(
        "1.1.0",
        "exit 9",
        "input.schema.properties.new.default = 1",
        &["--promote"],
    );
    assert_eq!(place.dispatch(ID, &[]).json["health"], "unhealthy");
    let again = place.dispatch(ID, &KEY);
    assert_eq!(
        [again.payload(), &again.json["version"]],
        [&json!(1), &json!("1.0.0")]
    );
}

#[test]
fn after_a_supervisor_dies_only_an_idempotent_skill_runs_again() {
    for (rest, code, runs) in [
        ("", "OUTCOME_UNKNOWN", 1),
        ("idempotent = true", "success", 2),
    ] {
        let place = published(PAY_SLOWLY, rest, &[]);
        let shut = place.write("shared/runs.shut", "");
        let mut first = place.start(ID, &KEY);
        eventually(|| !place.runs().is_empty());
        let waiting = place.start(ID, &KEY);
        first.kill().and_then(|()| first.wait()).unwrap();
        fs::remove_file(shut).unwrap();
        assert_eq!(
            [Reply::from(waiting).code(), place.dispatch(ID, &KEY).code()],
            [code; 2]
        );
        assert_eq!(place.runs().len(), runs);
        let lost = place.audit(&["--status", "OUTCOME_UNKNOWN"]);
        assert_eq!(
            lost.iter()
                .filter(|record| record.get("attempts").is_none())
                .count(),
            1
        );
    }
}

#[test]
fn a_failure_is_repeated_unless_running_again_is_safe() {
    let own = |retryable| {
        format!(
            r#"echo '{{"error": {{"code": "NO", "retryable": {retryable}, "details": 1E2}}}}'; exit 1"#
        )
    };
    let once = "idempotent = true\nretry.max_attempts = 1";
    for (script, rest, runs) in [
        ("exit 9", "", 1),
        ("echo x", "", 1),
        (&own(false), "", 1),
        (&own(true), "", 2),
        ("exit 9", once, 2),
    ] {
        let place = published(&format!("echo >>$RUNS; {script}"), rest, &[]);
        let [first, second] =
            [(); 2].map(|()| place.dispatch(ID, &[&KEY[..], &["--force"]].concat()));
        assert_eq!(
            (place.runs().len(), &first.json["error"]),
            (runs, &second.json["error"]),
            "{script}"
        );
    }
}

#[test]
fn a_call_that_was_refused_uses_up_no_key() {
    let place = published(&format!("grep -q crash && exit 9; {PAY}"), "", &[]);
    for input in ["\"crash 1\"", "\"crash 2\"", "\"crash 3\""] {
        place.dispatch(ID, &["--input", input]);
    }
    place.dispatch(ID, &KEY).fails("SKILL_UNHEALTHY", "");
    assert_eq!(
        place
            .dispatch(ID, &[&KEY[..], &["--force"]].concat())
            .payload(),
        1
    );
}

#[test]
fn a_duplicate_gets_the_same_digits_and_files_and_the_store_no_secret() {
    let script = r#"echo hi "$PW" >"$SKILL_OUT/a"; echo "[1E2, null, \"$PW\"]""#;
    let place = published(
        script,
        "dedupe = '1h'\nfallback.cache = '1h'",
        &["--allow-secret", "PW"],
    );
    let call = |flags: &[&str]| {
        Reply::from(
            place
                .sandbox(&[&["exec", ID], flags].concat())
                .env("PW", "hunter22")
                .output()
                .unwrap(),
        )
    };
    assert!(call(&[]).stdout.contains(r#"[1E2,null,"********"]"#));
    assert_eq!(call(&["--out", "out"]).payload()[2], "********");
    assert_eq!(
        fs::read_to_string(place.path("out/a")).unwrap(),
        "hi ********\n"
    );
    assert_eq!(
        host(
            &place.path("home"),
            "grep -rl -e hunter22 -e aHVudGVy . || :"
        ),
        ""
    );

    let place = published("echo '[1E2]'", "dedupe = '1h'", &[]);
    assert!(
        [(); 2]
            .iter()
            .all(|()| place.dispatch(ID, &[]).stdout.contains("[1E2]"))
    );
    let hashes = each(&place.audit(&["--kind", "call"]), "output_hash");
    assert_eq!(hashes[0], hashes[1]);
}

#[test]
fn a_result_that_was_dropped_for_room_leaves_its_claim() {
    let place = published(PAY, "", &[]);
    place.write("home/config.toml", "results.max_size = '1KiB'");
    for key in ["k", "l", "m"] {
        place.dispatch(ID, &["--idempotency-key", key]).payload();
    }
    place
        .dispatch(ID, &KEY)
        .fails("OUTCOME_UNKNOWN", "left no result");
}

#[test]
fn a_small_result_outlasts_a_cache_that_is_rewritten_and_a_few_large_results() {
    let place = published(PAY, "", &[]);
    let large = r#"printf '"%020000d"' 0"#;
    place.publish("1.0.0", large, "id = large\nfallback.cache = '1h'", &[]);
    place.write("home/config.toml", "results.max_size = '64KiB'");
    place.dispatch(ID, &KEY).payload();
    for _ in 0..5 {
        place.dispatch("large", &[]).payload();
    }
    assert_eq!(place.dispatch(ID, &KEY).payload(), 1);

    for key in ["a", "b", "c", "d"] {
        place
            .dispatch("large", &["--idempotency-key", key])
            .payload();
    }
    assert_eq!(place.dispatch(ID, &KEY).payload(), 1);
    let repeat = |key| place.dispatch("large", &["--idempotency-key", key]);
    repeat("a").fails("OUTCOME_UNKNOWN", "left no result");
    assert_eq!(repeat("d").json["deduplicated"], true);
}

#[test]
fn a_lost_calls_claim_ends_with_its_window() {
    let place = published(PAY_SLOWLY, "dedupe = '1h'", &[]);
    let shut = place.write("shared/runs.shut", "");
    let mut first = place.start(ID, &[]);
    eventually(|| !place.runs().is_empty());
    first.kill().and_then(|()| first.wait()).unwrap();
    fs::remove_file(shut).unwrap();
    place.dispatch(ID, &[]).fails("OUTCOME_UNKNOWN", "");
    place.sql("UPDATE claims SET expires = 0");
    assert_eq!(place.dispatch(ID, &[]).payload(), 2);
}

#[test]
fn sharing_repeats_nothing_and_gives_no_result_to_who_may_not_have_it() {
    let place = published(PAY, "", &[]);
    place.dispatch(ID, &KEY).payload();
    place.publish("1.1.0", PAY, "", &["--share-duplicates", "--promote"]);
    assert_eq!(place.dispatch(ID, &KEY).payload(), 1);

    place.publish("2.0.0", PAY, "permissions = ['hr']", &[]);
    place
        .dispatch("test.skill@2", &["--idempotency-key", "private"])
        .payload();
    place
        .dispatch(
            ID,
            &[
                "--idempotency-key",
                "private",
                "--token",
                &place.token("agent", "read_only"),
            ],
        )
        .fails("PERMISSION_DENIED", "lacks hr");

    place.says(&["remove", ID, "--all"], 0);
    place.publish("1.0.0", PAY, "", &[]);
    place.dispatch(ID, &KEY).fails("OUTCOME_UNKNOWN", "");
    assert_eq!(place.runs().len(), 2);
}
