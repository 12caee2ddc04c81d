//! A server's warm sandboxes, and `prestart`.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use serde_json::json;

use crate::support::http::Served;
use crate::support::{Fixture, assert_holds, eventually, needs, status};

/// A script that notes its start, and answers with that note, its input and its context.
const EARLY: &str = r#"n=$(od -An -N4 -tu4 /dev/urandom); echo $n >>$RUNS; input=$(cat); echo "[$n, $input, $(cat "$SKILL_CONTEXT")]""#;

fn served(script: &str, rest: &str, config: &str) -> (Fixture, Served) {
    let place = Fixture::empty();
    place.offer("early", script, rest);
    place.write("home/config.toml", config);
    let server = place.serve(&["skills", "--allow-write", "shared"]);
    (place, server)
}

#[test]
fn a_prestarted_program_serves_one_call_and_its_wait_is_not_charged() {
    let (place, server) = served(EARLY, "prestart = true\nlimits.timeout = '2s'", "");
    let mut programs = BTreeSet::new();
    for number in 1..=3 {
        let result = server.call("early", json!(number), &[]).json;
        let payload = &result["payload"];
        assert_eq!(
            [&payload[1], &payload[2]["execution_id"]],
            [&json!(number), &result["execution_id"]],
            "{result}"
        );
        assert!(
            programs.insert(payload[0].as_u64())
                && place.runs()[number - 1].parse().ok() == payload[0].as_u64()
        );
        eventually(|| place.runs().len() == number + 1);
        std::thread::sleep(Duration::from_millis(if number == 1 { 2200 } else { 0 }));
    }
    assert_holds(
        server.get("/metrics", &[]).text,
        &[
            r#"{pool="miss",skill_id="early"} 1"#,
            r#"{pool="prestarted",skill_id="early"} 2"#,
        ],
    );
}

#[test]
fn a_prestarted_program_has_its_limits_while_it_waits_and_its_timeout_after() {
    let greedy = "echo >>$RUNS; test $(wc -l <$RUNS) = 2 && { dd if=/dev/zero of=$TMPDIR/f bs=1M count=40; sleep 20; }; echo 1";
    let (place, server) = served(greedy, "prestart = true\nlimits = { memory = '16MiB' }", "");
    server.call("early", json!({}), &[]);
    eventually(|| place.runs().len() == 2);
    eventually(|| {
        !server.tree().iter().any(|process| {
            std::fs::read_to_string(process.join("comm")).is_ok_and(|name| name == "sh\n")
        })
    });
    let after = server.call("early", json!({}), &[]).json;
    assert_holds(&after["warnings"], &["prestart is off", "MEMORY_LIMIT"]);
    assert_eq!(
        [
            after["payload"].clone(),
            server.call("early", json!({}), &[]).json["payload"].take()
        ],
        [1, 1]
    );
    assert_eq!(place.runs().len(), 4);

    let (place, server) = served(
        "echo >>$RUNS; grep -q hang && sleep 20; echo 1",
        "prestart = true\nlimits.timeout = '2s'",
        "",
    );
    server.call("early", json!({}), &[]);
    eventually(|| place.runs().len() == 2);
    assert_eq!(
        server.call("early", json!("hang"), &[]).outcome(),
        (200, "TIMEOUT")
    );
    assert_holds(
        server.get("/metrics", &[]).text,
        &[r#"{pool="prestarted",skill_id="early"} 1"#],
    );
}

#[test]
fn a_waiting_program_cannot_lead_its_context_to_another_file() {
    needs!("namespaces_or_landlock");
    let script = r#"ln -s $RUNS.target "$SKILL_CONTEXT"; echo >>$RUNS; cat"#;
    let (place, server) = served(script, "prestart = true", "");
    for number in 1..=2 {
        assert_eq!(server.call("early", json!(1), &[]).json["payload"], 1);
        eventually(|| place.runs().len() == number + 1);
    }
    assert!(!place.path("shared/runs.target").exists());
}

#[test]
fn no_waiting_program_outlasts_an_edit() {
    let (place, server) = served(
        "n=$(cat n); cat >/dev/null; echo $n | tee -a $RUNS",
        "prestart = true",
        "",
    );
    for number in 1..=2 {
        place.write("skills/early/n", number.to_string());
        eventually(|| {
            server.logged("loaded").len() > number
                && server.call("early", json!({}), &[]).json["payload"] == number
        });
    }
}

#[test]
fn the_pool_keeps_to_its_budget_and_is_dropped_when_idle() {
    let (place, server) = served(
        EARLY,
        "prestart = true",
        "serve = { pool_memory = '100MiB', pool_idle = '1s' }",
    );
    assert_eq!(server.tree().len(), 1);
    for _ in 0..2 {
        server.call("early", json!({}), &[]);
    }
    assert!(place.runs().len() == 2 && server.tree().len() > 2);
    assert_holds(
        server.get("/metrics", &[]).text,
        &[r#"{pool="hit",skill_id="early"} 1"#],
    );
    eventually(|| server.tree().len() == 2);
}

#[test]
fn prestart_needs_the_input_on_stdin() {
    Fixture::command(&["echo", "{{a}}"], "prestart = true")
        .exec(&[])
        .fails("INVALID_MANIFEST", "prestart needs");
}

#[test]
fn an_idle_sandbox_adds_no_load_and_leaves_no_descriptor_in_flight() {
    let (_place, server) = served("cat", "", "");
    assert_eq!(server.call("early", json!(1), &[]).json["payload"], 1);
    // The server, its spawner, and a slot's three processes.
    let is_asleep = |process: &std::path::PathBuf| {
        status(process, "State")
            .first()
            .is_some_and(|state| state == "S")
    };
    eventually(|| {
        let tree = server.tree();
        tree.len() >= 5 && tree.iter().all(is_asleep)
    });
    let sockets = fs::read_dir(server.tree()[0].join("fdinfo")).unwrap();
    let in_flight: Vec<_> = sockets
        .flat_map(|entry| fs::read_to_string(entry?.path()))
        .filter_map(|info| Some(info.split_once("scm_fds:")?.1.trim().to_owned()))
        .collect();
    assert!(!in_flight.is_empty());
    assert!(in_flight.iter().all(|count| count == "0"), "{in_flight:?}");
}

#[test]
fn more_skills_than_descriptors_are_all_served() {
    const SKILLS: usize = 160;
    let place = Fixture::empty();
    for number in 0..SKILLS {
        place.offer(&format!("s{number}"), "cat", "");
    }
    let serve = place.sandbox(&["serve", "skills", "--listen", "0"]);
    let mut limited = std::process::Command::new("sh");
    limited.args(["-c", r#"ulimit -n 128 && exec "$@""#, "sh"]);
    crate::limits::launched_by(&mut limited, &serve);
    let server = Served::start(&mut limited, &place.path("serve.log"));
    for number in (0..SKILLS).chain([SKILLS - 1]) {
        let answer = server.call(&format!("s{number}"), json!(1), &[]).json;
        assert_eq!(answer["payload"], 1, "{answer}");
    }
    // The last skill's sandbox was kept, in place of an older one.
    let hit = format!(r#"{{pool="hit",skill_id="s{}"}} 1"#, SKILLS - 1);
    assert_holds(server.get("/metrics", &[]).text, &[&hit]);
}
