//! The public API, from a process that is large and threaded, with slots that are reused.

mod support;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fs, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use sandbox::{CallResult, Sandbox, Skill};
use serde_json::{Value, json};
use support::{Fixture, eventually, has, processes, status};
use tokio::task::JoinSet;

/// These tests count this process's children and descriptors, so they run one at a time.
fn alone() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

fn load(fixture: &Fixture) -> (Sandbox, Skill) {
    let sandbox = Sandbox::with_home(fixture.path("home"));
    let skill = sandbox
        .load(fixture.path("skill"), &support::layers::grants())
        .unwrap();
    (sandbox, skill)
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
        .block_on(work)
}

#[track_caller]
fn payload(result: CallResult) -> Value {
    result
        .payload
        .unwrap_or_else(|| panic!("{:?} {}", result.error, result.stderr))
        .into_value()
}

/// Zombies included, parents first.
fn descendants() -> Vec<i32> {
    let parent = |folder: PathBuf| {
        let pid = folder.file_name()?.to_str()?.parse().ok()?;
        Some((pid, status(&folder, "PPid").first()?.parse().ok()?))
    };
    let all: Vec<(i32, i32)> = fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| parent(entry.unwrap().path()))
        .collect();
    let mut found = vec![std::process::id() as i32];
    let mut next = 0;
    while let Some(&pid) = found.get(next) {
        found.extend(
            all.iter()
                .filter(|(_, parent)| *parent == pid)
                .map(|(child, _)| child),
        );
        next += 1;
    }
    found.split_off(1)
}

#[test]
fn a_reused_slot_carries_nothing_from_one_call_to_the_next() {
    let _alone = alone();
    let fixture = Fixture::probe("echo", "");
    let script = if has("namespaces") {
        r#"left=$(find /tmp "$HOME" /dev/shm /out -mindepth 1); set -- /proc/[0-9]*
        echo "[\"$left\", $#, $(./probe loopback), \"$(readlink /proc/self/ns/user)\"]"
        touch /tmp/a "$HOME/a" /dev/shm/a /out/a; sleep 20 &"#
    } else {
        r#"echo "[\"$(find "$TMPDIR" "$HOME" "$SKILL_OUT" -mindepth 1)\", \"$HOME\"]"
        touch "$TMPDIR/a" "$HOME/a" "$SKILL_OUT/a"; sleep 20 &"#
    };
    fixture.set(&["sh", "-c", script], "");
    let (sandbox, skill) = load(&fixture);
    // Each call is made from a runtime of its own.
    let seen = [(); 3].map(|()| payload(block_on(sandbox.call(&skill, json!({})))));
    assert_eq!(seen[0][0], "");
    if has("namespaces") {
        assert_eq!([&seen[0][1], &seen[0][2]["errno"]], [1, 0]);
    }
    assert_eq!(
        [&seen[1], &seen[2]],
        [&seen[0]; 2],
        "the same slot, as good as new"
    );
}

#[test]
fn usage_is_the_skills_own() {
    let _alone = alone();
    let ballast = std::hint::black_box(vec![1u8; 200 << 20]);
    let fixture = Fixture::sh("echo 1", "limits.memory = '16MiB'");
    let (sandbox, skill) = load(&fixture);
    let result = block_on(sandbox.call(&skill, json!({})));
    assert!(
        (1..16 << 20).contains(&result.usage.unwrap().peak_memory_bytes),
        "{result:?}"
    );
    drop(ballast);
}

#[test]
fn a_skill_outlives_the_thread_that_started_its_sandbox() {
    let _alone = alone();
    let fixture = Fixture::sh(
        r#"sleep 0.1; echo "\"$(readlink /proc/self/ns/user)\"""#,
        "",
    );
    let start = || {
        let (sandbox, skill) = load(&fixture);
        let first = payload(block_on(sandbox.call(&skill, json!({}))));
        (sandbox, skill, first, descendants()[..2].to_vec())
    };
    let (sandbox, skill, first, helpers) =
        thread::scope(|scope| scope.spawn(start).join().unwrap());
    assert_eq!(payload(block_on(sandbox.call(&skill, json!({})))), first);
    assert_eq!(descendants()[..2], helpers);
}

#[test]
fn counts_stay_flat_under_parallel_cancelled_calls() {
    let _alone = alone();
    let fixture = Fixture::sh("read -r pause; sleep $pause & wait; echo $pause", "");
    let counts = || {
        (
            descendants().len(),
            fs::read_dir("/proc/self/fd").unwrap().count(),
        )
    };
    // Tokio keeps a few descriptors from its first runtime on.
    block_on(async {});
    let before = counts();
    let shared = Arc::new(load(&fixture));
    for _ in 0..5 {
        block_on(async {
            let mut calls = JoinSet::new();
            for number in 0..24 {
                let shared = Arc::clone(&shared);
                calls.spawn(async move {
                    let (sandbox, skill) = &*shared;
                    if number % 3 == 0 {
                        assert_eq!(payload(sandbox.call(skill, json!(0)).await), 0);
                    } else {
                        let timeout = Duration::from_millis(number * 4);
                        assert!(
                            tokio::time::timeout(timeout, sandbox.call(skill, json!(20)))
                                .await
                                .is_err()
                        );
                    }
                });
            }
            calls.join_all().await;
        });
        // The spawner, and three processes for each of at most eight idle slots.
        eventually(|| descendants().len() <= 1 + 3 * 8);
    }
    drop(shared);
    assert_eq!(counts(), before);
}

#[test]
fn calls_go_on_after_the_helpers_are_killed() {
    let _alone = alone();
    let fixture = Fixture::sh("echo 1", "");
    let (sandbox, skill) = load(&fixture);
    payload(block_on(sandbox.call(&skill, json!({}))));
    // The spawner and the keeper. With namespaces, the next call's init and program die with that.
    let doomed = if has("namespaces") { 4 } else { 2 };
    let mut helpers = Vec::new();
    eventually(|| {
        helpers = descendants();
        helpers.truncate(doomed);
        helpers.len() == doomed
    });
    for pid in &helpers[..2] {
        kill(Pid::from_raw(*pid), Signal::SIGKILL).unwrap();
    }
    let dead = |pid: &i32| {
        status(format!("/proc/{pid}").as_ref(), "State")
            .first()
            .is_none_or(|state| state == "Z")
    };
    // A call that came while its sandbox was still dying would have an unknown outcome.
    eventually(|| helpers.iter().all(dead));
    assert_eq!(payload(block_on(sandbox.call(&skill, json!({})))), 1);
}

#[test]
fn a_call_beyond_the_concurrency_limit_is_busy_and_a_dropped_one_dies() {
    let _alone = alone();
    let fixture = Fixture::empty();
    let marker = fixture.text_path("marker");
    fixture.set_probe(&format!("linger detach {marker}"), "limits.concurrency = 1");
    let (sandbox, skill) = load(&fixture);
    let second = async {
        while processes(&marker).is_empty() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        sandbox.call(&skill, json!({})).await
    };
    let error = block_on(async {
        tokio::select! {
            first = sandbox.call(&skill, json!({})) => panic!("{first:?}"),
            second = second => second.error.unwrap(),
        }
    });
    assert_eq!((error.code.as_str(), error.retryable), ("BUSY", true));
    eventually(|| processes(&marker).is_empty());
}
