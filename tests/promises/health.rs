//! Health, across processes.

mod inputs;
mod trials;

use std::fs;

use serde_json::{Value, json};

use crate::support::{Fixture, Reply, needs};

/// Does as its input says: `"crash"`, `"hang"`, or anything else.
fn obedient() -> Fixture {
    Fixture::sh(
        r#"case $(cat) in *crash*) exit 9;; *hang*) sleep 20;; esac; echo 1"#,
        "",
    )
}

const CRASH: [&str; 2] = ["--input", "\"crash\""];

fn listed(skill: &Fixture) -> Value {
    serde_json::from_slice(
        &skill
            .sandbox(&["health", "--json"])
            .output()
            .unwrap()
            .stdout,
    )
    .unwrap()
}

fn at_once(skill: &Fixture, count: usize, flags: &[&str]) -> Vec<Reply> {
    let calls: Vec<_> = (0..count)
        .map(|_| skill.exec_command(flags).spawn().unwrap())
        .collect();
    calls
        .into_iter()
        .map(|call| call.wait_with_output().unwrap().into())
        .collect()
}

#[test]
fn one_crash_makes_a_skill_unhealthy_until_it_is_reset() {
    let skill = obedient();
    assert_eq!(listed(&skill), json!([]));
    assert_eq!(skill.exec(&CRASH).json["health"], "unhealthy");
    let refused = skill.exec(&CRASH);
    let details = &refused.fails("SKILL_UNHEALTHY", "after EXECUTION_CRASHED")["details"];
    assert_eq!(refused.json["attempts"], 0);
    let entry = &listed(&skill)[0];
    assert_eq!(
        [&entry["skill_id"], &entry["health"]],
        ["test.skill", "unhealthy"]
    );
    let time = |key: &str| humantime::parse_rfc3339(details[key].as_str().unwrap()).unwrap();
    assert_eq!(
        time("next_trial")
            .duration_since(time("since"))
            .unwrap()
            .as_secs(),
        30
    );

    for name in ["./skill", "test.skill"] {
        skill.exec(&CRASH).fails("SKILL_UNHEALTHY", "");
        assert!(
            skill
                .sandbox(&["health", "reset", name])
                .output()
                .unwrap()
                .status
                .success()
        );
        assert_eq!(listed(&skill), json!([]));
        skill.exec(&CRASH).fails("EXECUTION_CRASHED", "");
    }
}

#[test]
fn three_timeouts_in_a_row_do_too() {
    let skill = obedient();
    let health: Vec<_> = (0..100)
        .map(|_| skill.exec(&["--input", "\"hang\"", "--timeout", "50ms"]))
        .filter(|reply| !reply.was_starved())
        .take(3)
        .map(|reply| reply.json["health"].clone())
        .collect();
    assert_eq!(health, ["healthy", "healthy", "unhealthy"]);
}

#[test]
fn a_forced_call_runs_and_can_heal() {
    let skill = obedient();
    for input in ["crash 1", "crash 2", "crash 3"] {
        skill.call(json!(input), &[]);
    }
    skill.exec(&[]).fails("SKILL_UNHEALTHY", "");
    assert_eq!(skill.exec(&["--force"]).json["health"], "healthy");
    assert_eq!(skill.exec(&[]).payload(), 1);
}

#[test]
fn editing_a_skill_or_changing_its_grants_clears_its_health() {
    let skill = obedient();
    skill.exec(&CRASH);
    skill.write("skill/lib/helper.sh", "new");
    assert_eq!(listed(&skill)[0]["health"], "healthy");
    assert_eq!(skill.exec(&CRASH).code(), "EXECUTION_CRASHED");
    for flags in [["--memory", "300MB"], ["--allow-env", "A"]] {
        skill.exec(&CRASH);
        assert_eq!(skill.exec(&[]).json["health"], "healthy");
        assert_eq!(skill.exec(&CRASH).code(), "SKILL_UNHEALTHY");
        let changed = skill.exec(&[&flags[..], &CRASH].concat());
        assert_eq!(changed.code(), "EXECUTION_CRASHED");
    }
}

#[test]
fn a_skill_cannot_spoil_the_health_of_another_with_its_id() {
    let good = obedient();
    let impostor = obedient();
    let crashed = impostor
        .exec_command(&CRASH)
        .env("SANDBOX_HOME", good.path("home"))
        .output()
        .unwrap();
    assert_eq!(Reply::from(crashed).json["health"], "unhealthy");
    assert_eq!(good.exec(&CRASH).code(), "EXECUTION_CRASHED");
}

#[test]
fn parallel_calls_lose_no_count() {
    let skill = obedient();
    skill.write(
        "p.toml",
        "extends = 'default'\nhealth.timeouts = 100\nlimits.timeout = '50ms'",
    );
    let mut counted = 0;
    // So many calls at once can starve one of them, which then does not count.
    for _ in 0..4 {
        let replies = at_once(&skill, 20, &["--policy", "p.toml", "--input", "\"hang\""]);
        assert!(
            replies.iter().all(|reply| reply.code() == "TIMEOUT"),
            "{replies:?}"
        );
        counted += replies.iter().filter(|reply| !reply.was_starved()).count();
        assert_eq!(listed(&skill)[0]["timeouts"], counted, "{replies:?}");
        if counted >= 20 {
            return;
        }
    }
    panic!("the host starved all but {counted} calls");
}

#[test]
fn a_state_folder_that_cannot_be_used_is_an_error_with_a_way_round() {
    let skill = obedient();
    skill.write("home", "a file is in the way");
    let reply = skill.exec(&[]);
    assert!(
        reply.fails("STORE_UNAVAILABLE", "home")["suggestion"]
            .as_str()
            .unwrap()
            .contains("--no-state")
    );
    assert_eq!(reply.json["attempts"], 0);
    let reply = skill.exec(&["--no-state"]);
    assert_eq!(
        (reply.payload(), reply.json.get("health")),
        (&json!(1), None)
    );
}

#[test]
fn a_store_that_is_newer_or_not_ours_is_left_as_it_is() {
    needs!("sqlite");
    let skill = obedient();
    skill.exec(&[]).payload();
    let path = skill.path("home/state.db");
    let changes = [
        ("PRAGMA user_version = 99", "format 99"),
        ("PRAGMA application_id = 7", "another program's"),
    ];
    for (change, words) in changes {
        rusqlite::Connection::open(&path)
            .unwrap()
            .execute_batch(change)
            .unwrap();
        let before = fs::read(&path).unwrap();
        skill.exec(&[]).fails("STORE_UNAVAILABLE", words);
        assert_eq!(fs::read(&path).unwrap(), before);
    }
}
