//! Real databases: behind a `tcp` client, and as an input.

use std::fs;

use crate::support::services::Service;
use crate::support::{Fixture, needs};
use base64::prelude::*;
use serde_json::json;

#[test]
#[ignore = "needs Debian's postgresql"]
fn psql_reaches_postgresql_through_a_tcp_client() {
    needs!("namespaces_or_landlock");
    let skill = Fixture::sh(
        r#"psql -XAtc 'select 6 * 7' "postgres://test@$SKILL_CLIENT_DB/postgres""#,
        "",
    );
    let server = Service::postgres("");
    skill.write(
        "home/config.toml",
        format!("clients.db.tcp = 'localhost:{}'", server.port),
    );
    assert_eq!(skill.exec(&["--allow-client", "db"]).payload(), 42);
}

/// A database in WAL mode with 2 MB of padding, whose second row is only in its log while the connection is open.
fn live_database(place: &Fixture) -> rusqlite::Connection {
    place.write("d/a.db", "");
    let connection = rusqlite::Connection::open(place.path("d/a.db")).unwrap();
    let sql = "pragma journal_mode = wal; create table t (n); create table padding as select zeroblob(2000000);
        insert into t values (2); pragma wal_checkpoint(truncate); insert into t values (3)";
    connection.execute_batch(sql).unwrap();
    connection
}

#[test]
#[ignore = "needs Debian's sqlite3"]
fn sqlite_reads_a_database_in_wal_mode_however_it_came() {
    let skill = Fixture::command(
        &[
            "sh",
            "-c",
            "sqlite3 $(find $0 -name a.db) 'select sum(n) from t'",
            "{{f}}",
        ],
        "input.files = ['f']",
    );
    let connection = live_database(&skill);
    let content = || ["d/a.db", "d/a.db-wal"].map(|name| fs::read(skill.path(name)).unwrap());
    let before = content();
    assert_eq!(skill.exec(&["--file", "f=d/a.db"]).payload(), 5);
    assert_eq!(skill.exec(&["--file", "f=d"]).payload(), 5);
    assert!(content() == before);

    connection
        .execute_batch("drop table padding; vacuum")
        .unwrap();
    drop(connection);
    let base64 = BASE64_STANDARD.encode(fs::read(skill.path("d/a.db")).unwrap());
    let inline = json!({"f": {"name": "a.db", "base64": base64}});
    assert_eq!(skill.call(inline, &[]).payload(), 5);
}

#[test]
#[ignore = "needs Debian's sqlite3"]
fn the_sqlite_example_gives_the_newest_rows_or_fails() {
    let skill = Fixture::empty();
    skill.write(
        "skill/skill.toml",
        include_str!("../../skills/sqlite-query/skill.toml"),
    );
    let query = |flags: &[&str]| {
        let flags = [&["--file", "database=d/a.db"], flags].concat();
        skill.call(json!({"sql": "select sum(n) as n from t"}), &flags)
    };
    // Too large to copy. Without namespaces SQLite then looks for its side files on the host.
    let check_large = || {
        let large = query(&["--disk", "1MiB"]);
        if large.json["isolation"]["level"] == "landlock" {
            large.fails("QUERY_FAILED", "");
        } else {
            assert_eq!(large.text(), "n\n5\n");
        }
    };
    let connection = live_database(&skill);
    assert_eq!(query(&[]).text(), "n\n5\n");
    assert_eq!(query(&["--policy", "strict"]).text(), "n\n5\n");
    check_large();
    drop(connection);
    check_large();
}

#[test]
#[ignore = "needs Debian's sqlite3"]
fn a_database_that_is_being_written_is_copied_as_it_was_at_one_moment() {
    let script = "sqlite3 $(find $0 -name a.db) 'select sum(n) from t'";
    for (mode, reopens) in [("delete", false), ("wal", false), ("wal", true)] {
        let skill = Fixture::command(&["sh", "-c", script, "{{f}}"], "input.files = ['f']");
        let path = skill.write("d/a.db", "");
        let open = || {
            let connection = rusqlite::Connection::open(&path).unwrap();
            connection
                .execute_batch("pragma synchronous = off; pragma wal_autocheckpoint = 1")
                .unwrap();
            connection
        };
        let connection = open();
        let fill = format!(
            "pragma journal_mode = {mode};
            create table t as with recursive ids(id) as (select 1 union all select id + 1 from ids where id < 1000)
            select 0 as n, zeroblob(3000) from ids"
        );
        connection.execute_batch(&fill).unwrap();
        let kept = (!reopens).then_some(connection);
        let transfer = "begin; update t set n = n + 1 where rowid = 1; update t set n = n - 1 where rowid = 1000; commit";
        std::thread::scope(|scope| {
            let calls = scope.spawn(|| {
                for input in ["f=d/a.db", "f=d", "f=d/a.db", "f=d"] {
                    assert_eq!(
                        skill.exec(&["--file", input]).payload(),
                        0,
                        "{mode} {input}"
                    );
                }
            });
            while !calls.is_finished() {
                match &kept {
                    Some(connection) => connection.execute_batch(transfer),
                    None => open().execute_batch(transfer),
                }
                .unwrap();
                std::thread::sleep(std::time::Duration::from_micros(300));
            }
        });
    }
}

#[test]
fn a_live_writers_journal_is_left_out_and_a_database_that_stays_locked_is_refused() {
    let skill = Fixture::empty();
    let connection = rusqlite::Connection::open(skill.write("a.db", "")).unwrap();
    connection
        .execute_batch("create table t (n); begin; insert into t values (1)")
        .unwrap();
    skill.set(
        &["sh", "-c", "ls $(dirname $0) | wc -l", "{{f}}"],
        "input.files = ['f']",
    );
    assert!(skill.path("a.db-journal").exists());
    assert_eq!(skill.exec(&["--file", "f=a.db"]).payload(), 1);
    connection.execute_batch("commit; begin exclusive").unwrap();
    skill
        .exec(&["--file", "f=a.db"])
        .fails("START_FAILED", "kept it locked");
}
