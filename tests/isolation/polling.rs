//! `exec --every`.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Child;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::support::{Fixture, assert_holds, eventually};

/// The first `count` results. The poller must then stop cleanly on a signal.
fn poll(skill: &Fixture, flags: &[&str], count: usize) -> Vec<Value> {
    let mut poller = skill
        .exec_command(&[&["--every", "20ms"], flags].concat())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(poller.stdout.take().unwrap()).lines();
    let results = lines
        .by_ref()
        .take(count)
        .map(|line| serde_json::from_str(&line.unwrap()).unwrap());
    let results: Vec<_> = results.collect();
    kill(Pid::from_raw(poller.id() as i32), Signal::SIGTERM).unwrap();
    lines.for_each(drop);
    assert_eq!(
        (poller.wait().unwrap().code(), results.len()),
        (Some(0), count)
    );
    results
}

#[test]
fn polls_share_a_slot_and_never_overlap() {
    let script = r#"cd "$SKILL_STATE"; echo >>ticks; sleep 0.05; echo "[$(wc -l <ticks), \"$HOME $(readlink /proc/self/ns/user)\"]""#;
    let results = poll(&Fixture::sh(script, ""), &["--allow-state"], 4);
    for (number, result) in (1..).zip(&results) {
        assert_eq!(result["payload"][0], number, "{result}");
    }
    assert_eq!(results[1]["payload"][1], results[3]["payload"][1]);
}

#[test]
fn polling_goes_on_through_failures_that_may_pass() {
    let codes = |skill: &Fixture, flags| {
        poll(skill, flags, 4)
            .iter()
            .map(|result| result["error"]["code"].clone())
            .collect::<Vec<_>>()
    };
    let skill = Fixture::sh("exit 9", "");
    assert_eq!(
        codes(&skill, &["--allow-device", "absent"]),
        ["DEVICE_UNAVAILABLE"; 4]
    );
    let crash = "EXECUTION_CRASHED";
    assert_eq!(codes(&skill, &[]), [crash, crash, crash, "SKILL_UNHEALTHY"]);
}

#[test]
fn polling_stops_at_what_only_the_operator_can_mend() {
    let skill = Fixture::command(&["no-such-program"], "");
    skill
        .exec(&["--every", "20ms"])
        .fails("START_FAILED", "no-such-program");
    skill
        .exec(&["--every", "20ms", "--input", "{"])
        .fails("INVALID_INPUT", "");
    assert_holds(
        skill.says(&["exec", "./skill", "--every", "5"], 2),
        &["--every"],
    );

    skill.set(&["echo", "1"], "");
    let mut poller = skill.exec_command(&["--every", "20ms"]).spawn().unwrap();
    drop(poller.stdout.take());
    assert_eq!(poller.wait().unwrap().code(), Some(5));
}

#[test]
fn a_signal_ends_polling_while_its_reader_stalls() {
    let skill = Fixture::sh(
        "head -c 300000 /dev/zero | tr '\\0' a",
        "output.format = 'text'",
    );
    let (_unread, pipe) = std::io::pipe().unwrap();
    let mut command = skill.exec_command(&["--every", "20ms"]);
    command.stdout(pipe.try_clone().unwrap()).stderr(pipe);
    let mut poller = Poller(command.spawn().unwrap());
    eventually(|| skill.path("home/state.db").exists() && !skill.audit(&[]).is_empty());
    kill(Pid::from_raw(poller.0.id() as i32), Signal::SIGTERM).unwrap();
    eventually(|| poller.0.try_wait().unwrap().is_some());
    assert_eq!(poller.0.wait().unwrap().code(), Some(5));
}

/// It is killed when this is dropped.
struct Poller(Child);

impl Drop for Poller {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn polling_follows_edits_of_the_skill_the_configuration_and_the_policy() {
    let mut skill = Fixture::empty();
    skill.env.insert("COLOUR", "red".into());
    let replace = |path: &str, text: String| {
        fs::rename(skill.write("draft", text), skill.path(path)).unwrap();
    };
    let edit = |version: &str| {
        let script = r#"echo "[\"$COLOUR\", $(ulimit -n)]""#;
        let command = json!(["sh", "-c", script]);
        replace(
            "skill/skill.toml",
            format!("id = 'a'\nversion = '{version}'\ncommand = {command}"),
        );
    };
    let policy = |files: u32| format!("extends = 'default'\nlimits.open_files = {files}");
    edit("1.0.0");
    skill.write("policy.toml", policy(50));
    let mut command = skill.exec_command(&["--every", "20ms", "--policy", "./policy.toml"]);
    let log = skill.path("log");
    let mut poller = Poller(
        command
            .stderr(fs::File::create(&log).unwrap())
            .spawn()
            .unwrap(),
    );
    let mut lines = BufReader::new(poller.0.stdout.take().unwrap()).lines();
    let mut becomes = |expected: Value| {
        eventually(|| {
            let result: Value = lines.next().unwrap().unwrap().parse().unwrap();
            json!([result["version"], result["payload"]]) == expected
        });
    };
    becomes(json!(["1.0.0", ["", 50]]));
    edit("1.1.0");
    becomes(json!(["1.1.0", ["", 50]]));
    let table = format!(
        "[skills.a]\npath = {:?}\nallow_env = ['COLOUR']",
        skill.path("skill")
    );
    replace("home/config.toml", table);
    becomes(json!(["1.1.0", ["red", 50]]));
    replace("policy.toml", policy(60));
    becomes(json!(["1.1.0", ["red", 60]]));

    edit("no version");
    replace("policy.toml", "no policy".into());
    eventually(|| {
        becomes(json!(["1.1.0", ["red", 60]]));
        fs::read_to_string(&log)
            .unwrap()
            .matches("an edit is ignored")
            .count()
            == 2
    });
    edit("1.1.0");
    replace("policy.toml", policy(70));
    replace("home/config.toml", String::new());
    becomes(json!(["1.1.0", ["", 70]]));
}
