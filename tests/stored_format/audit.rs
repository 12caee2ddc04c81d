//! The audit log, with its attempts, lost calls, counts and snapshots.

use serde_json::{Value, json};

use crate::old_store::{OldStore, assert_keeps};
use crate::support::registry::each;

pub fn the_log_verifies_and_gives_each_record_as_it_was(old: OldStore) {
    let stored = old.select(
        r#"SELECT substr(body, 1, length(body) - 1) || ',"hash":"' || hash || '"}' FROM audit"#,
    );
    // This records the lost calls, so the head is the same only if those are written byte for byte as they were.
    let verified = old.json(&["audit", "verify"]);
    assert_keeps(&verified, &old.facts["verified"], "audit verify");

    let exported = old.prints(&["audit", "export"]);
    assert_eq!(exported.lines().count(), verified["records"]);
    for line in stored {
        assert!(exported.lines().any(|other| other == line), "{line}");
    }

    // Unlike the export, the table is made from parsed records.
    let table = old.prints(&["audit", "--limit", "1000"]);
    let rows = Vec::from_iter(table.lines().skip(1));
    assert_eq!(rows.len(), old.all("table").len());
    for (row, expected) in rows.iter().zip(old.all("table").values()) {
        assert_eq!(Vec::from_iter(row.split_whitespace()).join(" "), *expected);
    }

    for (flags, expected) in old.all("filters") {
        let found = old.audit(&Vec::from_iter(flags.split(' ')));
        assert_eq!(each(&found, "seq"), *expected, "{flags}");
    }
    for (trace, expected) in old.all("logs") {
        let lines = Value::from(old.json_lines(&["logs", trace]));
        assert_keeps(&lines, expected, "logs");
    }
}

pub fn a_new_record_extends_the_chain(mut old: OldStore) {
    let before = old.json(&["audit", "verify"]);
    old.place.env.insert("SANDBOX_NODE", "a".into());
    old.dispatch("again", &[]).payload();
    let head = before["head"].as_str().unwrap();
    let after = old.json(&["audit", "verify", "--head", head]);
    assert_eq!(after["records"], before["records"].as_u64().unwrap() + 1);
}

pub fn successes_that_were_only_counted_get_their_record(old: OldStore) {
    let counts = || old.audit(&["--kind", "count", "--skill", "again@1.0.0"]);
    assert_eq!(counts().len(), 0);
    old.configure(&["audit.count_every = '1h'"]);
    let expected = json!([{"details": {"successes": 3}}]);
    assert_keeps(&counts().into(), &expected, "counts");
}

#[cfg(feature = "snapshots")]
pub fn the_next_snapshot_is_not_due_and_has_only_what_is_new(old: OldStore) {
    let place = format!("audit.snapshots.to = {:?}", old.path("snapshots"));
    old.configure(&[&place, "audit.snapshots.every = '1ms'"]);
    // Without the mark in the store, a server would write a snapshot as it starts.
    let server = old.serve(&[]);
    std::thread::sleep(std::time::Duration::from_millis(300));
    drop(server);

    let heads = old.facts["files"]["snapshots/heads"].as_str().unwrap();
    let is_new = |record: &&Value| {
        let chain = record["node"].as_str().unwrap_or_default();
        let saved = heads.split(',').find_map(|head| {
            let (node, rest) = head.split_once('=').unwrap_or(("", head));
            let seq: u64 = rest.split(':').next().unwrap().parse().unwrap();
            (node == chain).then_some(seq)
        });
        record["seq"].as_u64() > saved
    };
    let new = old.audit(&[]).iter().filter(is_new).count();
    let said = old.says(&["audit", "snapshot"], 0);
    crate::support::assert_holds(said, &[&format!("Wrote {new} new records")]);
}
