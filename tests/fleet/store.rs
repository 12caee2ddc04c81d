//! What only PostgreSQL has. With `TEST_STORE`, the promise tests are the suite for both back ends.

use serde_json::json;

use crate::support::registry::ID;
use crate::support::services::{Service, psql};
use crate::support::{Fixture, assert_holds};

fn node(url: String) -> Fixture {
    let mut node = Fixture::empty();
    node.env.insert("SANDBOX_STORE", url);
    node
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_sqlite_store_moves_over_whole() {
    let mut old = Fixture::empty();
    let postgres = Service::postgres("");
    old.write("skill/large", vec![7; 9 << 20]);
    old.publish(
        "1.0.0",
        "echo ran >>$RUNS; wc -c <large",
        "",
        &["--audit-field", "note"],
    );
    old.publish("1.1.0", "exit 9", "", &[]);
    let token = old.token("ada", "other");
    let keyed = [
        "--token",
        &token,
        "--idempotency-key",
        "k",
        "--input",
        r#"{"note": "a\u0000\\u0000"}"#,
    ];
    old.dispatch(ID, &keyed).payload();
    old.dispatch("test.skill@1.1.0", &[])
        .fails("EXECUTION_CRASHED", "");
    let all = |place: &Fixture| {
        [
            "audit export",
            "audit verify",
            "list --json",
            "token list --json",
            "health --json",
        ]
        .map(|words| place.prints(&Vec::from_iter(words.split(' '))))
    };
    let before = all(&old);

    assert_holds(old.says(&["store", "move"], 2), &["no PostgreSQL store"]);
    old.env.insert("SANDBOX_STORE", postgres.url());
    assert_holds(
        old.says(&["store", "move"], 0) + &old.says(&["store", "move"], 2),
        &["The store is now in PostgreSQL", "not empty"],
    );
    let new = node(postgres.url());
    assert_eq!(all(&new), before);
    assert_eq!(new.dispatch(ID, &keyed).json["deduplicated"], true);
    assert_eq!(
        (new.dispatch(ID, &[]).payload(), old.runs().len()),
        (&json!(9 << 20), 2)
    );
    new.says(&["audit", "verify", "--head", &before[1]], 0);

    old.env.remove("SANDBOX_STORE");
    old.dispatch(ID, &[])
        .fails("STORE_UNAVAILABLE", "has moved");
    assert_eq!((all(&old), old.runs().len()), (before, 2));
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_later_format_another_encoding_or_files_with_another_digest_are_refused() {
    let postgres = Service::postgres("");
    let [one, other] = [(); 2].map(|()| node(postgres.url()));
    one.publish("1.0.0", "echo 1", "", &[]);
    psql(
        &postgres.url(),
        "UPDATE contents SET bytes = overlay(bytes placing '2' from position('echo 1' in bytes) + 5)",
    );
    other
        .dispatch(ID, &[])
        .fails("INVALID_MANIFEST", "another digest");
    crate::support::assert_holds(one.says(&["verify"], 1), &["its files in the database"]);
    one.publish("1.0.0", "echo 1", "", &[]);
    other.says(&["verify"], 0);
    crate::support::host(
        &other.path("home/registry"),
        "cd *; chmod u+w *; sed -i 's/echo 1/echo 2/' *",
    );
    assert_eq!(other.dispatch(ID, &[]).payload(), 1);
    psql(&postgres.url(), "UPDATE sandbox_format SET version = 99");
    one.dispatch(ID, &[])
        .fails("STORE_UNAVAILABLE", "it has format 99");
    psql(
        &postgres.url(),
        "CREATE DATABASE ascii ENCODING 'SQL_ASCII' TEMPLATE template0 LOCALE 'C'",
    );
    node(format!("postgres://test@127.0.0.1:{}/ascii", postgres.port))
        .dispatch(ID, &[])
        .fails("STORE_UNAVAILABLE", "not UTF8");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_jump_of_the_databases_clock_deletes_no_record_and_frees_no_key() {
    let postgres = Service::postgres("");
    let place = node(postgres.url());
    place.publish("1.0.0", "echo paid >>$RUNS; wc -l <$RUNS", "", &[]);
    let pay = || {
        place
            .dispatch(ID, &["--idempotency-key", "k"])
            .payload()
            .clone()
    };
    // The last reading becomes one that was `days` earlier by the database's clock, on the machine `boot`.
    let move_last_reading = |days: i64, boot: &str| {
        let wall = format!("(facts(body) ->> 'wall')::bigint - {}", days * 86_400_000);
        place.sql(&format!(
            "UPDATE clock SET body = (facts(body) || jsonb_build_object('wall', {wall}, 'boot', {boot}))::text"
        ));
    };
    assert_eq!(pay(), 1);
    for boot in ["facts(body) -> 'boot'", "'another'"] {
        for days in [730, -730, 3, -3] {
            move_last_reading(days, boot);
            assert_eq!(pay(), 1, "{days} days, on {boot}");
        }
    }
    assert_eq!(place.audit(&[]).len(), 10);

    // Time that passes with no node running counts, once the clock has kept to it. The first of these steps only
    // makes up for the last step back.
    for _ in 0..3 {
        move_last_reading(2, "'another'");
        pay();
    }
    assert_eq!(place.runs().len(), 2);
}

#[test]
fn a_skill_cannot_ask_for_the_stores_own_keys() {
    for needs in ["env = ['SANDBOX_STORE']", "secrets = ['SANDBOX_TOKEN']"] {
        Fixture::sh("echo 1", &format!("needs.{needs}"))
            .exec(&[])
            .fails("INVALID_MANIFEST", "cannot ask for SANDBOX_");
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
fn tls_is_verified_and_the_password_is_never_shown() {
    let [ours, theirs] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["localhost".into()]).unwrap());
    let prepare = format!(
        "umask 077; echo '{}' >server.crt; echo '{}' >server.key; echo 'ssl = on' >>postgresql.conf
        printf 'hostssl all ada all scram-sha-256\\nhost all test all trust\\n' >pg_hba.conf",
        ours.cert.pem(),
        ours.signing_key.serialize_pem()
    );
    let postgres = Service::postgres(&prepare);
    let place = Fixture::sh("echo 1", "");
    psql(
        &postgres.url(),
        "CREATE USER ada PASSWORD 'hunter2'; GRANT CREATE ON SCHEMA public TO ada",
    );
    let call = |host: &str, root: &rcgen::Certificate, password: &str| {
        let root = place.write("root.pem", root.pem());
        let password = place.write("password", password);
        let url = format!(
            "postgres://ada:{{{{PASSWORD}}}}@{host}:{}/postgres?sslmode=require&sslrootcert={root}",
            postgres.port
        );
        place.write(
            "home/config.toml",
            format!("store = '{url}'\nsecrets.PASSWORD.file = '{password}'"),
        );
        let reply = place.exec(&[]);
        assert!(!format!("{reply:?}").contains("hunter"));
        reply
    };
    assert_eq!(call("localhost", &ours.cert, "hunter2").payload(), 1);
    call("localhost", &theirs.cert, "hunter2").fails("STORE_UNAVAILABLE", "certificate");
    call("127.0.0.1", &ours.cert, "hunter2").fails("STORE_UNAVAILABLE", "certificate");
    call("localhost", &ours.cert, "hunter3")
        .fails("STORE_UNAVAILABLE", "password authentication failed");
}
