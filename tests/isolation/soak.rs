//! Many calls of every kind. `SOAK_CALLS` says how many; docs/performance.md has a long run.

mod neighbours;

use std::collections::BTreeMap;
use std::fs;

use serde_json::json;

use crate::support::http::{Served, kilobytes};
use crate::support::{Fixture, eventually, processes};

const CALLERS: usize = 4;
/// Of each twenty calls, how many go to each skill, and the code that they must end with.
const MIX: [(&str, usize, &str); 5] = [
    ("good", 16, "success"),
    ("crash", 1, "EXECUTION_CRASHED"),
    ("hang", 1, "TIMEOUT"),
    ("greedy", 1, "MEMORY_LIMIT"),
    ("left", 1, "CANCELLED"),
];

/// Once its pools are empty: the server's processes, descriptors and mounts, and its memory in kB.
fn at_rest(server: &Served) -> ([usize; 3], u64) {
    let own = server.tree().remove(0);
    let sockets = || {
        fs::read_dir(own.join("fd"))
            .unwrap()
            .flatten()
            .filter(|fd| {
                fs::read_link(fd.path()).is_ok_and(|to| to.to_string_lossy().starts_with("socket:"))
            })
            .count()
    };
    eventually(|| server.tree().len() == 2);
    let mut last = usize::MAX;
    eventually(|| std::mem::replace(&mut last, sockets()) == sockets());
    let mounts = fs::read_to_string(own.join("mountinfo"))
        .unwrap()
        .lines()
        .count();
    // The store opens a connection when it first needs one more. It keeps four, with two files each and one in common.
    let files = fs::read_dir(own.join("fd")).unwrap().flatten();
    let files = files.filter_map(|fd| fs::read_link(fd.path()).ok());
    let (databases, others): (Vec<_>, Vec<_>) =
        files.partition(|file| file.to_string_lossy().contains("state.db"));
    assert!(databases.len() <= 9, "{databases:?}");
    (
        [server.tree().len(), others.len(), mounts],
        kilobytes(&own, "status", "RssAnon:"),
    )
}

/// One skill of each kind for each caller, so that no call meets another's outage.
fn caller(server: &Served, number: usize, rounds: usize) {
    let mut connection = server.connect();
    for (kind, _, code) in MIX
        .iter()
        .flat_map(|kind| vec![kind; kind.1])
        .cycle()
        .take(rounds * 20)
    {
        let request = server.dispatch(&format!("{kind}{number}"), json!({"n": number}), &[]);
        if *code == "CANCELLED" {
            let mut leaving = server.connect();
            let mark = format!("{}/{number}", server.url);
            leaving.send(&server.dispatch(&format!("{kind}{number}"), json!({"mark": mark}), &[]));
            eventually(|| !processes(&mark).is_empty());
            drop(leaving);
            eventually(|| processes(&mark).is_empty());
        } else {
            assert_eq!(connection.ask(&request).outcome(), (200, *code));
        }
    }
}

#[test]
fn each_call_of_a_soak_gets_its_verdict_and_one_record_and_nothing_piles_up() {
    let calls: usize = std::env::var("SOAK_CALLS").map_or(480, |calls| calls.parse().unwrap());
    let place = Fixture::probe("echo", "");
    let commands = [
        r#"["./probe", "echo"]"#,
        r#"["sh", "-c", "exit 9"]"#,
        "['sleep', '20']\nlimits.timeout = '20ms'",
        "['./probe', 'flood', '64']\nlimits.memory = '8MiB'",
        "['sh', '-c', 'sleep 20; :', '{{mark}}']",
    ];
    for ((kind, ..), command) in MIX.iter().zip(commands) {
        for number in 0..CALLERS {
            place.write(
                &format!("skill/{kind}{number}.skill.toml"),
                format!("id = '{kind}{number}'\ncommand = {command}"),
            );
        }
    }
    place.write(
        "p.toml",
        "extends = 'default'\nhealth = { wait = '0ms', max_wait = '0ms' }",
    );
    place.write(
        "home/config.toml",
        "serve = { pool_idle = '500ms', request_timeout = '60s' }",
    );
    let server = &place.serve(&["skill", "--policy", "p.toml"]);
    let rounds = calls / 20 / CALLERS / 2;
    let [(counts, memory), (later_counts, later_memory)] = [(); 2].map(|()| {
        std::thread::scope(|scope| {
            (0..CALLERS)
                .for_each(|number| drop(scope.spawn(move || caller(server, number, rounds))))
        });
        at_rest(server)
    });
    println!(
        "halfway {counts:?} and {memory} kB, at the end {later_counts:?} and {later_memory} kB"
    );
    assert_eq!(counts, later_counts);

    let mut recorded = BTreeMap::new();
    for record in place.audit(&["--kind", "call"]) {
        let kind = record["skill_id"]
            .as_str()
            .unwrap()
            .trim_end_matches(char::is_numeric)
            .to_owned();
        *recorded
            .entry((
                kind,
                record["code"].as_str().unwrap_or("success").to_owned(),
            ))
            .or_insert(0) += 1;
    }
    assert_eq!(
        recorded,
        MIX.map(|(kind, share, code)| ((kind.into(), code.into()), share * rounds * CALLERS * 2))
            .into()
    );
    place.says(&["audit", "verify"], 0);
}
