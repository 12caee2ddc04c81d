//! What a call costs a PostgreSQL store: the empty database on this machine that `BENCH_STORE` names.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use crate::contest::{self, Call, Contender, INPUT, command};
use crate::http::Served;
use crate::{BINARY, CALLERS, SATURATION};

pub fn compare(scratch: &Path, rounds: usize, settle: Duration) {
    let url = std::env::var("BENCH_STORE").expect("BENCH_STORE names the database");
    let [sqlite, one, two, three] = ["sqlite", "one", "two", "three"].map(|name| {
        let home = scratch.join(name);
        fs::create_dir(&home).unwrap();
        fs::write(
            home.join("config.toml"),
            if name == "sqlite" {
                String::new()
            } else {
                format!("store = {url:?}")
            },
        )
        .unwrap();
        command(
            &home,
            &[BINARY, "publish", scratch.join("skill").to_str().unwrap()],
        )();
        let mut server = Served::start(
            Command::new(BINARY)
                .args(["serve", "--listen", "0"])
                .env("SANDBOX_HOME", &home),
            &home.join("log"),
        );
        server.token = command(
            &home,
            &[BINARY, "token", "create", name, "--permission", "bench"],
        )()
        .trim()
        .into();
        server
    });
    let contenders = &mut [
        Contender::new("SQLite", None, over_http(&sqlite, false)),
        Contender::new("PostgreSQL", None, over_http(&one, false)),
        Contender::new("SQLite, with keys", None, over_http(&sqlite, true)),
        Contender::new("PostgreSQL, with keys", None, over_http(&one, true)),
    ];
    contest::interleave(contenders, rounds, settle);

    let ask = |sql: &str| {
        String::from_utf8(
            Command::new("psql")
                .args(["-XAtc", sql, &url])
                .output()
                .unwrap()
                .stdout,
        )
        .unwrap()
    };
    let number = |sql: &str| ask(sql).trim().parse::<f64>().unwrap();
    let nanoseconds = |pid: &str| {
        fs::read_to_string(format!("/proc/{pid}/schedstat"))
            .ok()?
            .split(' ')
            .next()?
            .parse::<f64>()
            .ok()
    };
    let used = || {
        let cpu: f64 = ask("SELECT pid FROM pg_stat_activity")
            .lines()
            .filter_map(nanoseconds)
            .sum();
        [
            number("SELECT max(id) FROM audit"),
            cpu / 1e6,
            number("SELECT pg_current_wal_lsn() - '0/0'"),
            number("SELECT pg_total_relation_size('audit')"),
        ]
    };
    println!("\nThree nodes, with {CALLERS} callers for {SATURATION:?}:");
    for (name, is_keyed) in [("without keys", false), ("with keys", true)] {
        let before = used();
        let nodes = std::sync::Mutex::new([&one, &two, &three].into_iter().cycle());
        contest::saturate(name, CALLERS, SATURATION, || {
            over_http(nodes.lock().unwrap().next().unwrap(), is_keyed)
        });
        let after = used();
        let [cpu, wal, audit] =
            [1, 2, 3].map(|figure| (after[figure] - before[figure]) / (after[0] - before[0]));
        println!(
            "    each costs PostgreSQL {cpu:.2} ms of CPU, {wal:.0} bytes of WAL and {audit:.0} of audit log: {:.0} million a day for each core",
            86.4 / cpu
        );
    }
}

fn over_http(server: &Served, is_keyed: bool) -> Call<'_> {
    let mut connection = server.connect();
    Box::new(move || {
        let key = is_keyed.then(|| format!("Idempotency-Key: {}", uuid::Uuid::new_v4()));
        connection
            .ask(&server.dispatch(
                "bench.echo",
                INPUT.parse().unwrap(),
                &Vec::from_iter(key.as_deref()),
            ))
            .text
    })
}
