//! Each limit, for the whole process tree. Every skill here stops by itself.

mod disk;
mod starvation;

use std::process::Command;

use serde_json::json;

use crate::support::{Fixture, assert_holds, has};

/// The same skill succeeds with the first amount, and fails with `code` under the second.
#[track_caller]
fn needs_more(skill: &Fixture, flag: &str, [enough, too_little]: [&str; 2], code: &str) {
    skill.exec(&[flag, enough]).payload();
    let reply = skill.exec(&[flag, too_little]);
    assert_eq!(
        reply.fails(code, too_little)["details"]["limit"],
        too_little
    );
    assert_eq!(reply.json["health"], "unhealthy");
}

/// Adds `command` to the arguments of `launcher`, which gets its variables and its folder.
pub fn launched_by<'a>(launcher: &'a mut Command, command: &Command) -> &'a mut Command {
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => launcher.env(name, value),
            None => launcher.env_remove(name),
        };
    }
    launcher
        .arg(command.get_program())
        .args(command.get_args())
        .current_dir(command.get_current_dir().unwrap())
}

#[test]
fn memory_is_counted_over_all_processes() {
    needs_more(
        &Fixture::probe("hold 20 4", ""),
        "--memory",
        ["128MiB", "48MiB"],
        "MEMORY_LIMIT",
    );
}

#[test]
fn pages_that_processes_share_count_once() {
    let reply = Fixture::probe("share 40 4", "limits.memory = '64MiB'").exec(&[]);
    assert_eq!(reply.errno(), 0);
    assert!(reply.json["usage"]["peak_memory_bytes"].as_u64().unwrap() >= 40 << 20);
}

#[test]
fn shared_memory_cannot_be_hidden_from_the_count() {
    needs_more(
        &Fixture::probe("hide 96", ""),
        "--memory",
        ["128MiB", "48MiB"],
        "MEMORY_LIMIT",
    );
}

#[test]
fn a_process_cannot_hide_behind_its_dead_first_thread() {
    needs_more(
        &Fixture::probe("headless 64", ""),
        "--memory",
        ["128MiB", "32MiB"],
        "MEMORY_LIMIT",
    );
}

#[test]
fn scratch_files_count_as_memory() {
    let skill = Fixture::sh("dd if=/dev/zero of=$TMPDIR/big bs=1M count=40; echo 1", "");
    needs_more(&skill, "--memory", ["64MiB", "32MiB"], "MEMORY_LIMIT");
}

#[test]
fn a_spike_between_two_looks_is_still_over_the_limit() {
    for words in ["spike 18", "spike 18 keep"] {
        let skill = Fixture::probe(words, "");
        for _ in 0..10 {
            needs_more(&skill, "--memory", ["32MiB", "16MiB"], "MEMORY_LIMIT");
        }
    }
}

#[test]
fn a_skill_that_has_slept_is_measured_when_it_wakes() {
    let skill = Fixture::probe("echo", "");
    skill.set(&["sh", "-c", "sleep 0.3; exec ./probe flood 96"], "");
    needs_more(&skill, "--memory", ["128MiB", "16MiB"], "MEMORY_LIMIT");
}

#[test]
fn untouched_address_space_and_mapped_files_are_free() {
    assert_eq!(
        Fixture::probe("reserve 1500", "limits.memory = '16MiB'")
            .exec(&[])
            .errno(),
        0
    );
    let skill = Fixture::probe("map big", "limits.memory = '16MiB'");
    skill.write("skill/big", vec![1; 48 << 20]);
    assert_eq!(skill.exec(&[]).errno(), 0);
}

#[test]
fn many_mapped_files_are_never_taken_for_a_spike() {
    let skill = Fixture::probe("maps small 64", "limits.memory = '16MiB'");
    skill.write("skill/small", vec![1; 2 << 20]);
    for _ in 0..10 {
        assert_eq!(skill.exec(&[]).errno(), 0);
    }
}

#[test]
fn the_size_of_the_sandboxs_own_processes_is_not_charged() {
    let skill = Fixture::probe("reserve 1", "limits.memory = '4MiB'");
    assert_eq!(skill.exec(&[]).errno(), 0);
}

#[test]
fn a_shared_mapping_that_is_gone_is_not_charged_again() {
    needs_more(
        &Fixture::probe("remap 40", ""),
        "--memory",
        ["64MiB", "32MiB"],
        "MEMORY_LIMIT",
    );
}

#[test]
fn a_crash_after_a_refused_allocation_is_a_crash_that_names_it() {
    let reply = Fixture::probe("reserve 8000", "").exec(&[]);
    let error = reply.fails("EXECUTION_CRASHED", "SIGABRT");
    assert_eq!(error["details"]["requested_bytes"], 8000u64 << 20);
    assert_holds(&error["suggestion"], &["--memory"]);
}

#[test]
fn cpu_is_counted_over_all_processes_even_unwaited_ones() {
    needs_more(
        &Fixture::probe("spin 100 8", "limits.timeout = '60s'"),
        "--cpu",
        ["5s", "300ms"],
        "CPU_LIMIT",
    );
}

#[test]
fn processes_and_threads_are_limited_for_this_call_alone() {
    // Another call of the same user holds more than the limit meanwhile.
    let other = Fixture::empty();
    let marker = other.text_path("marker");
    other.set(
        &[
            "sh",
            "-c",
            "for i in 1 2 3 4 5 6 7 8 9 10 11 12; do (sleep 20; true) & done; wait",
            &marker,
        ],
        "",
    );
    let mut bystander = other.exec_command(&[]).spawn().unwrap();
    crate::support::eventually(|| crate::support::processes(&marker).len() > 12);
    let counts = ["count processes", "count threads"]
        .map(|words| Fixture::probe(words, "limits.processes = 10").exec(&[]));
    let within = Fixture::probe("count processes 7", "limits.processes = 10").exec(&[]);
    bystander.kill().and_then(|()| bystander.wait()).unwrap();
    for reply in counts {
        if has("namespaces") || has("cgroup") {
            assert_eq!(reply.payload(), 9);
        } else {
            reply.fails("PROCESS_LIMIT", "10 processes");
        }
    }
    assert_eq!(within.payload(), 7);
}

#[test]
fn open_files_are_limited() {
    assert_eq!(
        Fixture::probe("count files", "limits.open_files = 20")
            .exec(&[])
            .payload(),
        17
    );
}

#[test]
fn disk_bounds_all_private_folders_together() {
    let script = r#"for d in "$TMPDIR" "$HOME" "${SKILL_METADATA%/*}" "$SKILL_OUT"; do head -c 1000000 /dev/zero >"$d/f"; done; echo 1"#;
    needs_more(
        &Fixture::sh(script, ""),
        "--disk",
        ["5MB", "3MB"],
        "DISK_LIMIT",
    );
}

#[test]
fn disk_bounds_the_number_of_files() {
    let skill = Fixture::sh(
        "cd $TMPDIR && for n in $(seq 1500); do true >$n; done 2>/dev/null; echo 1",
        "limits = { timeout = '60s', cpu = '60s' }",
    );
    needs_more(&skill, "--disk", ["16MiB", "1MiB"], "DISK_LIMIT");
}

#[test]
fn output_is_limited_to_the_byte() {
    needs_more(
        &Fixture::sh("echo 123456789", ""),
        "--output",
        ["10B", "9B"],
        "OUTPUT_LIMIT",
    );
    Fixture::sh("dd if=/dev/zero bs=1M count=200", "")
        .exec(&[])
        .fails("OUTPUT_LIMIT", "8MiB");
}

#[test]
fn only_the_end_of_stderr_is_kept() {
    let reply = Fixture::sh(
        "(dd if=/dev/zero bs=1M count=10; yes | head -c 10000; echo end) >&2; echo 1",
        "",
    )
    .exec(&[]);
    assert_eq!(reply.json["stderr"], format!("{}end\n", "y\n".repeat(4094)));
}

#[test]
fn megabytes_move_both_ways_at_once() {
    let skill = Fixture::probe("echo", "");
    let text = json!("é".repeat(3 << 20));
    skill.write("input.json", text.to_string());
    assert!(*skill.exec(&["--input", "@input.json"]).payload() == text);
    skill.set(&["echo", "1"], "");
    assert_eq!(skill.exec(&["--input", "@input.json"]).payload(), 1);
}

#[test]
fn no_exit_code_or_signal_passes_for_a_verdict() {
    for ending in [
        "exit 124",
        "exit 137",
        "kill -KILL $$",
        "kill -XCPU $$",
        "kill -XFSZ $$",
        "kill -SYS $$",
    ] {
        assert_eq!(
            Fixture::sh(ending, "").exec(&[]).code(),
            "EXECUTION_CRASHED",
            "{ending}"
        );
    }
}
