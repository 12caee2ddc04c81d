//! What is stored has been damaged: a call refuses it, and `verify` finds it.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use serde_json::json;

use super::PUBLISH;
use crate::support::registry::{ID, each};
use crate::support::{Fixture, assert_holds, eventually, host, needs};

const EDIT: &str = "chmod u+w answer; echo 2 >answer";

/// A published skill that prints its file `answer`. `prepare` is run in its folder first.
fn published(prepare: &str) -> Fixture {
    let place = Fixture::empty();
    place.write("skill/answer", "1\n");
    host(&place.path("skill"), prepare);
    place.publish("1.0.0", "cat answer", "", &[]);
    place
}

fn damage(place: &Fixture, script: &str) {
    host(&place.path("home/registry"), &format!("cd *; {script}"));
}

#[test]
fn a_damaged_version_is_refused_until_it_is_published_again() {
    needs!("sqlite");
    let large = "head -c 1000000 /dev/zero >large";
    for (prepare, change) in [
        (":", EDIT),
        (":", "chmod u+x answer"),
        (":", "touch added"),
        (":", "mkfifo added"),
        (":", "rm -r ../*"),
        (large, EDIT),
        (
            large,
            "chmod u+w large; cp -p large ../old; echo >>large; truncate -s 999999 large; echo >>large; touch -r ../old large; rm -f ../old",
        ),
    ] {
        let place = published(prepare);
        let server = place.serve(&[]);
        let check_runs = || {
            assert_eq!(place.dispatch(ID, &[]).payload(), 1);
            assert_eq!(server.call(ID, json!({}), &[]).json["payload"], 1);
            assert_holds(place.says(&["verify"], 0), &["test.skill@1.0.0  ok"]);
        };
        check_runs();

        damage(&place, change);
        place
            .dispatch(ID, &[])
            .fails("INVALID_MANIFEST", "is damaged");
        let refused = server.call(ID, json!({}), &[]);
        assert_eq!(refused.outcome().1, "INVALID_MANIFEST", "{change}");
        assert_holds(
            place.says(&["verify"], 1),
            &["test.skill@1.0.0  FAILED", "sandbox publish"],
        );

        place.says(&PUBLISH, 0);
        check_runs();
    }
}

#[test]
fn a_server_finds_damage_among_many_files_too() {
    needs!("sqlite");
    let place = published("touch $(seq 200)");
    let server = place.serve(&[]);
    assert_eq!(server.call(ID, json!({}), &[]).json["payload"], 1);
    damage(&place, EDIT);
    eventually(|| server.call(ID, json!({}), &[]).outcome().1 == "INVALID_MANIFEST");
}

#[test]
fn verify_finds_a_damaged_database_or_log_and_checks_the_rest() {
    needs!("sqlite");
    let results = |place: &Fixture| {
        let findings: Vec<_> = serde_json::from_str(&place.says(&["verify", "--json"], 1)).unwrap();
        each(&findings, "ok")
    };
    for (change, expected) in [
        (
            "UPDATE audit SET body = replace(body, 'operator', 'other')",
            json!([true, false, true]),
        ),
        (
            "UPDATE aliases SET body = replace(body, '1.0.0', '2.0.0')",
            json!([false, true, true]),
        ),
        (
            "INSERT INTO tokens VALUES ('', '{}')",
            json!([false, true, true]),
        ),
    ] {
        let place = published(":");
        place.says(&["verify"], 0);
        place.sql(change);
        assert_eq!(results(&place), expected, "{change}");
    }

    let place = published(":");
    place.sql("PRAGMA wal_checkpoint(TRUNCATE)");
    let path = place.path("home/state.db");
    let page: i64 = rusqlite::Connection::open(&path)
        .unwrap()
        .query_row(
            "SELECT rootpage FROM sqlite_schema WHERE name = 'audit_by_time'",
            [],
            |row| row.get(0),
        )
        .unwrap();
    let file = File::options().write(true).open(&path).unwrap();
    file.write_all_at(&[0; 4096], (page as u64 - 1) * 4096)
        .unwrap();
    assert_eq!(results(&place)[0], false);
    fs::write(path, "not a database at all").unwrap();
    assert_holds(place.says(&["verify"], 1), &["FAILED", "backup"]);
}

#[test]
fn verify_fails_when_the_database_is_gone_or_empty() {
    needs!("sqlite");
    for (damage, words) in [
        ("rm state.db*", "there is none"),
        ("rm state.db*; : >state.db", "FAILED"),
    ] {
        let place = published(":");
        host(&place.path("home"), damage);
        assert_holds(place.says(&["verify"], 1), &[words, "backup"]);
    }
}

#[test]
fn verify_does_not_exit_with_0_when_its_answer_is_lost() {
    let place = published(":");
    place.says(&["verify"], 0);
    let full = File::create("/dev/full").unwrap();
    let output = place.sandbox(&["verify"]).stdout(full).output().unwrap();
    assert_eq!(output.status.code(), Some(5));
}
