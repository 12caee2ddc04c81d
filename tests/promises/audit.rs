//! The audit log.

use serde_json::json;
use sha2::{Digest, Sha256};

use crate::support::registry::{ID, each};
use crate::support::{Fixture, assert_holds, host, needs};

/// One publication and five calls.
fn six_records() -> Fixture {
    let place = Fixture::with_versions(&["1.0.0"]);
    for user in ["a", "b", "c", "d", "e"] {
        place.dispatch(ID, &["--user", user]).payload();
    }
    place
}

#[test]
fn each_call_is_recorded_with_no_input_but_the_named_fields() {
    let place = Fixture::empty();
    place.publish(
        "1.0.0",
        "echo 1",
        "input.schema.properties.n.type = 'integer'",
        &["--audit-field", "tx.id", "--audit-field", "n"],
    );
    let reply = place.dispatch(
        ID,
        &[
            "--user",
            "ada",
            "--input",
            r#"{"tx": {"id": "t' OR 1 --"}, "n": 7, "card": "private-4111"}"#,
        ],
    );
    place
        .dispatch(ID, &["--input", r#"{"n": "x", "card": "private-4111"}"#])
        .fails("INVALID_INPUT", "");
    place.dispatch("absent", &[]).fails("SKILL_NOT_FOUND", "");
    place.write("skill/skill.toml", "broken");
    place.exec(&[]).fails("INVALID_MANIFEST", "");

    let all = place.audit(&[]);
    assert_eq!(
        each(&all, "code"),
        json!([
            null,
            null,
            "INVALID_INPUT",
            "SKILL_NOT_FOUND",
            "INVALID_MANIFEST"
        ])
    );
    for key in [
        "skill_id",
        "version",
        "execution_id",
        "trace_id",
        "status",
        "duration_ms",
        "input_hash",
        "output_hash",
    ] {
        assert_eq!(all[1][key], reply.json[key], "{key}");
    }
    assert_eq!(
        [&all[1]["caller"], &all[1]["user_id"], &all[1]["digest"]],
        [&json!("operator"), &json!("ada"), &all[0]["digest"]]
    );
    assert_eq!(
        host(&place.path("home"), "grep -rl private-4111 . || :"),
        ""
    );

    let filters: [(&[&str], _); 9] = [
        (&["--skill", ID], json!([1, 2, 3])),
        (&["--skill", "test.skill@2.0.0"], json!([])),
        (&["--user", "ada"], json!([2])),
        (&["--status", "perm_failure", "--limit", "2"], json!([4, 5])),
        (
            &["--field", "tx.id=t' OR 1 --", "--field", "n=7"],
            json!([2]),
        ),
        (&["--field", "n=x"], json!([3])),
        (
            &["--since", all[3]["time"].as_str().unwrap()],
            json!([4, 5]),
        ),
        (&["--until", all[1]["time"].as_str().unwrap()], json!([1])),
        (&["--since", "7d", "--until", "1h"], json!([])),
    ];
    for (flags, wanted) in filters {
        assert_eq!(
            each(
                place
                    .json(&[&["audit"], flags].concat())
                    .as_array()
                    .unwrap(),
                "seq"
            ),
            wanted,
            "{flags:?}"
        );
    }
    assert_holds(place.says(&["audit"], 0), &["ada (operator)", "n=7"]);
    assert_holds(
        place.says(&["audit", "--status", "sucess"], 2),
        &["did you mean success?"],
    );
}

#[test]
fn a_skill_filter_takes_a_prefix_and_refuses_an_id_that_never_existed() {
    let place = Fixture::stock(&[("order.pay", ""), ("order.ship", ""), ("orders", "")]);
    place.version("1.0.0", "echo 1", "id = local.only");
    place.exec(&[]).payload();
    place
        .dispatch("order.pya", &[])
        .fails("SKILL_NOT_FOUND", "");
    place.says(&["remove", "order.ship", "--all"], 0);
    let ids = |skill| {
        each(
            &place.audit(&["--skill", skill, "--kind", "publish"]),
            "skill_id",
        )
    };
    assert_eq!(ids("order.*"), json!(["order.pay", "order.ship"]));
    assert_eq!(ids("order.ship"), json!(["order.ship"]));
    assert_eq!(
        [ids("local.only"), ids("order.pya")],
        [json!([]), json!([])]
    );
    for (skill, nearest) in [
        ("order.pyaa", "order.pay"),
        ("order.shp@1.0.0", "order.ship"),
        ("local.onyl", "local.only"),
        ("ordre.*", "order.*"),
        ("order", "orders"),
    ] {
        let said = place.says(&["audit", "--skill", skill], 1);
        assert_holds(
            said,
            &["SKILL_NOT_FOUND", &format!("did you mean {nearest:?}?")],
        );
    }
}

#[test]
fn an_export_can_be_checked_without_the_sandbox() {
    let place = six_records();
    let mut previous = String::new();
    for line in place.prints(&["audit", "export"]).lines() {
        let (body, hash) = line.rsplit_once(",\"hash\":").unwrap();
        assert!(body.ends_with(&format!("\"prev\":\"{previous}\"")));
        previous = hex::encode(Sha256::digest(format!("{body}}}")));
        assert_eq!(hash, format!("\"{previous}\"}}"));
    }
    assert_eq!(
        place.prints(&["audit", "verify"]),
        format!("{}6:{previous}", place.chain())
    );
}

#[test]
fn verify_finds_an_edited_removed_or_reordered_record() {
    let changes = [
        (
            "UPDATE audit SET body = replace(body, '\"b\"', '\"z\"')",
            "record 3 was edited",
        ),
        ("DELETE FROM audit WHERE seq = 3", "record 3 was removed"),
        (
            "DELETE FROM audit WHERE seq <= 2",
            "record 2 was removed, and not by retention",
        ),
        (
            "UPDATE audit SET seq = -seq WHERE seq IN (3, 4); UPDATE audit SET seq = 7 + seq WHERE seq < 0",
            "record 3 is out of order",
        ),
        (
            "DELETE FROM audit WHERE seq = 3; UPDATE audit SET seq = seq - 1 WHERE seq > 3",
            "record 3 is out of order",
        ),
    ];
    for (change, words) in changes {
        let place = six_records();
        place.sql(change);
        assert_holds(place.says(&["audit", "verify"], 1), &[words]);
    }
    let place = six_records();
    let forged = place
        .prints(&["audit", "export", "--user", "b"])
        .replace("\"b\"", "\"z\"");
    let forged = format!("{}}}", forged.rsplit_once(",\"hash\"").unwrap().0);
    place.sql(&format!(
        "UPDATE audit SET body = '{forged}', hash = '{}' WHERE seq = 3",
        hex::encode(Sha256::digest(&forged))
    ));
    assert_holds(
        place.says(&["audit", "verify"], 1),
        &["record 3 was edited or replaced"],
    );
}

#[test]
fn a_saved_head_finds_a_cut_tail() {
    let place = six_records();
    let head = place.prints(&["audit", "verify"]);
    place.dispatch(ID, &[]);
    place.says(&["audit", "verify", "--head", &head], 0);
    place.sql("DELETE FROM audit WHERE seq > 5");
    place.says(&["audit", "verify"], 0);
    assert_holds(
        place.says(&["audit", "verify", "--head", &head], 1),
        &["cut after record 5"],
    );
    place.dispatch(ID, &[]);
    assert_holds(
        place.says(&["audit", "verify", "--head", &head], 1),
        &["rewritten"],
    );
}

#[test]
fn retention_bounds_the_log_and_keeps_it_verifiable() {
    let place = six_records();
    let head = place.prints(&["audit", "verify"]);
    place.write("home/config.toml", "audit.max_size = '8KiB'");
    for _ in 0..30 {
        place.dispatch(ID, &[]).payload();
    }
    let kept = place.prints(&["audit", "export"]);
    assert!(kept.len() < 8192 && kept.lines().count() > 4, "{kept}");
    place.says(&["audit", "verify"], 0);
    assert_holds(
        place.says(&["audit", "verify", "--head", &head], 1),
        &["retention has removed it"],
    );

    place.write("home/config.toml", "audit.max_age = '1ms'");
    place.dispatch(ID, &[]).payload();
    assert_eq!(each(&place.audit(&[]), "kind"), json!(["call", "prune"]));
    place.says(&["audit", "verify"], 0);
    place.sql("DELETE FROM audit WHERE seq = (SELECT min(seq) FROM audit)");
    assert_holds(place.says(&["audit", "verify"], 1), &["not by retention"]);
}

#[test]
fn the_operator_can_record_only_failures_and_counts() {
    let place = Fixture::with_versions(&["1.0.0"]);
    place.write("home/config.toml", "audit.record = 'failures'");
    for input in ["1", "{", "1", "1"] {
        place.dispatch(ID, &["--input", input]);
    }
    assert_eq!(
        each(&place.audit(&[]), "code"),
        json!([null, "INVALID_INPUT"])
    );
    place.write(
        "home/config.toml",
        "audit = { record = 'failures', count_every = '1ms' }",
    );
    assert_eq!(
        place.audit(&["--kind", "count"])[0]["details"]["successes"],
        3
    );
    assert_eq!(
        [(); 2].map(|()| place.dispatch(ID, &["--idempotency-key", "k"]).json["attempts"].clone()),
        [1, 0]
    );
}

#[test]
fn a_call_that_cannot_be_recorded_does_not_run() {
    needs!("sqlite");
    let place = Fixture::empty();
    place.publish("1.0.0", "echo >>$RUNS; echo 1", "fallback.payload = 0", &[]);
    place.sql(
        "CREATE TRIGGER full BEFORE INSERT ON running BEGIN SELECT raise(FAIL, 'no room'); END",
    );
    let reply = place.dispatch(ID, &[]);
    reply.fails("STORE_UNAVAILABLE", "no room");
    assert_eq!((place.runs().len(), reply.json.get("fallback")), (0, None));
}

#[test]
fn an_answer_is_not_lost_if_the_store_fails_during_its_call() {
    needs!("sqlite");
    let place = Fixture::with_versions(&["1.0.0"]);
    place.sql("CREATE TRIGGER full BEFORE INSERT ON audit WHEN new.body LIKE '%success%' BEGIN SELECT raise(FAIL, 'no room'); END");
    let reply = place.dispatch(ID, &[]);
    assert_eq!(reply.payload(), "1.0.0");
    assert_holds(&reply.json["warnings"], &["was not recorded"]);
    assert_eq!(
        place.audit(&["--status", "OUTCOME_UNKNOWN"])[0]["execution_id"],
        reply.json["execution_id"]
    );
}
