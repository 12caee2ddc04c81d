//! A call ends on time, and leaves nothing.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::time::{Duration, SystemTime};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::{Fixture, Reply, eventually, processes, status};

/// A skill that would live for half a minute, and the word that marks its processes.
fn lingering(how: &str, rest: &str) -> (Fixture, String) {
    let skill = Fixture::empty();
    let marker = skill.text_path("marker");
    skill.set_probe(&format!("linger {how} {marker}"), rest);
    (skill, marker)
}

fn signal(child: &Child, signal: Signal) {
    kill(Pid::from_raw(child.id() as i32), signal).unwrap();
}

fn is_asleep(child: &Child) -> bool {
    let mut threads = fs::read_dir(format!("/proc/{}/task", child.id())).unwrap();
    threads.all(|thread| {
        let status = fs::read_to_string(thread.unwrap().path().join("status"));
        status.is_ok_and(|status| status.contains("State:\tS"))
    })
}

#[test]
fn the_timeout_ends_a_skill_that_ignores_signals_stops_itself_or_detaches() {
    for how in ["ignore", "stop", "detach"] {
        let (skill, marker) = lingering(how, "limits.timeout = '200ms'");
        // More than a pipe holds, and none of it is read.
        let input = skill.write("input.json", format!("\"{}\"", "x".repeat(1 << 20)));
        let reply = skill.exec(&["--input", &format!("@{input}")]);
        assert_eq!(
            reply.fails("TIMEOUT", "200ms")["details"]["outcome"],
            "unknown"
        );
        assert_eq!(processes(&marker).len(), 0, "{how}");
        assert_init_reported(&reply);
    }
}

/// The supervisor kills an init that is two seconds late, and then has no measurements.
#[track_caller]
fn assert_init_reported(reply: &Reply) {
    assert_ne!(
        reply.json["usage"]["peak_memory_bytes"], 0,
        "{}",
        reply.json
    );
}

#[test]
fn the_timeout_holds_against_a_skill_that_is_slow_to_measure() {
    let reply = Fixture::probe("stall", "limits.timeout = '2s'").exec(&[]);
    reply.fails("TIMEOUT", "2s");
    assert_init_reported(&reply);
}

#[test]
fn the_timeout_holds_even_if_init_does_not_answer() {
    let (skill, marker) = lingering("ignore", "limits.timeout = '1s'");
    let supervisor = skill.exec_command(&[]).spawn().unwrap();
    eventually(|| !processes(&marker).is_empty());
    let init = status(&processes(&marker)[0], "PPid")[0].parse().unwrap();
    kill(Pid::from_raw(init), Signal::SIGSTOP).unwrap();
    Reply::from(supervisor.wait_with_output().unwrap()).fails("TIMEOUT", "1s");
    eventually(|| processes(&marker).is_empty());
}

#[test]
fn a_skill_cannot_block_its_init_with_the_lock_of_a_pipe() {
    for how in ["splice", "sendfile"] {
        let skill = Fixture::probe(&format!("block {how}"), "");
        assert_eq!(skill.exec(&[]).errno(), nix::libc::EINVAL);
    }
    let copy = Fixture::sh(
        "echo 1 >$TMPDIR/a; cp $TMPDIR/a $TMPDIR/b; cat $TMPDIR/b | cat",
        "",
    );
    assert_eq!(copy.exec(&[]).payload(), 1);
}

#[test]
fn orphans_that_hold_the_pipes_neither_delay_nor_outlive_a_call() {
    let (skill, marker) = lingering("abandon", "");
    assert_eq!(skill.exec(&[]).errno(), 0);
    assert_eq!(processes(&marker).len(), 0);
}

#[test]
fn sigint_and_sigterm_cancel_and_leave_nothing() {
    for sent in [Signal::SIGINT, Signal::SIGTERM] {
        let (skill, marker) = lingering("detach", "");
        let tmp = skill.text_path("tmp");
        let helpers = skill.text_path("helpers");
        fs::create_dir(&tmp).unwrap();
        let supervisor = skill
            .exec_command(&["--user", &helpers])
            .env("TMPDIR", &tmp)
            .spawn()
            .unwrap();
        eventually(|| processes(&marker).len() >= 2);
        signal(&supervisor, sent);
        let reply = Reply::from(supervisor.wait_with_output().unwrap());
        assert_eq!(reply.fails("CANCELLED", "")["retryable"], false);
        assert_eq!(reply.json["health"], "healthy");
        assert_eq!(processes(&marker).len() + processes(&helpers).len(), 0);
        assert_eq!(fs::read_dir(&tmp).unwrap().count(), 0);
    }
}

#[test]
fn a_signal_while_the_input_is_awaited_cancels_too() {
    let skill = Fixture::sh("echo 1", "");
    let mut supervisor = skill
        .exec_command(&[])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    let _open = supervisor.stdin.take();
    let caught = || status(format!("/proc/{}", supervisor.id()).as_ref(), "SigCgt");
    eventually(|| {
        u64::from_str_radix(&caught()[0], 16).unwrap() & 1 << (Signal::SIGTERM as u32 - 1) != 0
    });
    signal(&supervisor, Signal::SIGTERM);
    Reply::from(supervisor.wait_with_output().unwrap())
        .fails("CANCELLED", "before the skill started");
}

#[test]
fn nothing_outlives_a_supervisor_that_is_killed() {
    let (skill, marker) = lingering("detach", "limits.timeout = '60s'");
    let mut supervisor = skill.exec_command(&[]).spawn().unwrap();
    eventually(|| processes(&marker).len() >= 2);
    let parent =
        |process: &PathBuf| Some(format!("/proc/{}", status(process, "PPid").first()?).into());
    let own = PathBuf::from(format!("/proc/{}", supervisor.id()));
    let above = std::iter::successors(Some(processes(&marker).remove(0)), parent);
    let helpers: Vec<_> = above.take_while(|process| *process != own).collect();
    assert!((3..=6).contains(&helpers.len()), "{helpers:?}");
    assert!(
        !fs::read_to_string("/proc/self/mountinfo")
            .unwrap()
            .contains(&skill.text_path(""))
    );
    supervisor.kill().and_then(|()| supervisor.wait()).unwrap();
    let is_dead = |process: &PathBuf| {
        status(process, "State")
            .first()
            .is_none_or(|state| state == "Z")
    };
    eventually(|| processes(&marker).is_empty() && helpers.iter().all(is_dead));
}

#[test]
fn the_timeout_holds_while_the_supervisor_is_stopped() {
    let (skill, marker) = lingering("ignore", "limits.timeout = '2s'");
    let supervisor = skill.exec_command(&[]).spawn().unwrap();
    eventually(|| !processes(&marker).is_empty());
    signal(&supervisor, Signal::SIGSTOP);
    let ended = std::panic::catch_unwind(|| eventually(|| processes(&marker).is_empty()));
    signal(&supervisor, Signal::SIGCONT);
    assert!(ended.is_ok());
    Reply::from(supervisor.wait_with_output().unwrap()).fails("TIMEOUT", "2s");
}

#[test]
fn a_stopped_supervisor_keeps_no_skill_waiting_on_its_pipes() {
    let skill = Fixture::empty();
    let marker = skill.text_path("marker");
    let data = skill.write("data/started", "").replace("/started", "");
    let script = format!(
        "echo >{data}/started; until test -e {data}/go; do sleep 0.01; done; cat; seq 100000 >&2"
    );
    skill.set(&["sh", "-c", &script, &marker], "");
    let text = format!("\"{}\"", "x".repeat(1 << 20));
    skill.write("input.json", &text);
    let flags = ["--input", "@input.json", "--allow-write", "data"];
    let supervisor = skill.exec_command(&flags).spawn().unwrap();
    eventually(|| fs::read(skill.path("data/started")).unwrap() == b"\n");
    // The skill can start before the supervisor is back from sending the pipes, and has closed its copies.
    eventually(|| is_asleep(&supervisor));
    signal(&supervisor, Signal::SIGSTOP);
    skill.write("data/go", "");
    let ended = std::panic::catch_unwind(|| eventually(|| processes(&marker).is_empty()));
    signal(&supervisor, Signal::SIGCONT);
    assert!(ended.is_ok());
    let reply = Reply::from(supervisor.wait_with_output().unwrap());
    assert!(*reply.payload() == text.trim_matches('"'));
    let stderr = reply.json["stderr"].as_str().unwrap();
    assert!(stderr.ends_with("99999\n100000\n"));
}

#[test]
fn a_skill_never_sees_its_input_end_because_the_supervisor_died() {
    let skill = Fixture::empty();
    let log = skill.write("data/log", "");
    let noted = || fs::read_to_string(&log).unwrap();
    skill.set_probe(&format!("hangup {log}"), "");
    let flags = ["--input", "@input.json", "--allow-write", "data"];
    skill.write("input.json", "1");
    assert_eq!(skill.exec(&flags).errno(), 0);
    assert_eq!(noted(), "waiting, closed");

    // More than a pipe holds, so the input is not complete.
    skill.write("input.json", format!("\"{}\"", "x".repeat(2 << 20)));
    let mut supervisor = skill.exec_command(&flags).spawn().unwrap();
    eventually(|| noted() == "waiting");
    supervisor.kill().and_then(|()| supervisor.wait()).unwrap();
    eventually(|| processes(&log).is_empty());
    assert_eq!(noted(), "waiting");
}

#[test]
fn a_scratch_folder_whose_keeper_is_gone_is_removed_by_a_later_call() {
    let mut place = Fixture::sh("echo 1", "").lacking("namespaces");
    let tmp = tempfile::tempdir().unwrap();
    fs::set_permissions(&tmp, fs::Permissions::from_mode(0o777)).unwrap();
    place
        .env
        .insert("TMPDIR", tmp.path().to_str().unwrap().into());
    let folders = || {
        Vec::from_iter(
            fs::read_dir(&tmp)
                .unwrap()
                .map(|entry| entry.unwrap().path()),
        )
    };
    let weak = "--allow-weak-isolation";
    let server = place.serve(&["skill", weak]);
    assert_eq!(server.call("test.skill", 1.into(), &[]).json["payload"], 1);
    eventually(|| server.tree().len() == 5 && folders()[0].join("call").exists());
    let [folder] = &folders()[..] else {
        panic!("{:?}", folders());
    };
    let sweep = || {
        let old = SystemTime::now() - Duration::from_secs(3600);
        fs::File::open(folder).unwrap().set_modified(old).unwrap();
        place.exec(&[weak]).payload();
    };
    sweep();
    assert!(folder.exists());

    // The server, the spawner, the keeper, init and the waiting program, in that order.
    let helpers = &server.tree()[2..];
    for helper in helpers {
        let pid = helper
            .file_name()
            .unwrap()
            .to_str()
            .unwrap()
            .parse()
            .unwrap();
        let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
    }
    assert!(folder.exists());
    eventually(|| {
        sweep();
        !folder.exists()
    });
}
