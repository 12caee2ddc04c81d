//! What a call may store in its write grants, in scratch space, and on a disk that is nearly full.

use std::fs;
use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use nix::unistd::Pid;

use crate::support::{Fixture, Reply, eventually, needs, processes, status};

const MIB: usize = 1 << 20;
const GRANT: [&str; 2] = ["--allow-write", "data"];

/// A skill whose script runs in the granted folder `data`, and has the probe as `$PROBE`.
fn writer(script: &str) -> Fixture {
    let skill = Fixture::probe("echo", "");
    fs::create_dir(skill.path("data")).unwrap();
    let data = skill.text_path("data");
    let script = format!("PROBE=$PWD/probe; cd {data}; {{ {script}; }} >&2; echo 1");
    skill.set(&["sh", "-c", &script], "limits.timeout = '60s'");
    skill
}

fn with_growth(skill: &Fixture, limit: &str) -> Reply {
    skill.exec(&[&GRANT[..], &["--disk-growth", limit]].concat())
}

/// Runs the skill with a private disk of 16 MiB as its grant, after the script `prepare`.
fn on_small_disk(skill: &Fixture, prepare: &str, flags: &[&str]) -> Reply {
    let exec = skill.exec_command(&[&GRANT, flags].concat());
    let mount = format!(r#"mount -t tmpfs -o size=16m none data && {prepare} && exec "$@""#);
    let mut unshare = Command::new("unshare");
    unshare.args(["-m", "sh", "-c", &mount, "sh"]);
    Reply::from(super::launched_by(&mut unshare, &exec).output().unwrap())
}

#[test]
fn no_limit_cuts_a_file_that_is_rewritten_or_appended_to() {
    let skill = writer("head -c 3145728 /dev/zero >big && echo end >>big");
    let file = skill.write("data/big", vec![1; 3 * MIB]);
    let small = ["--disk", "1MiB", "--disk-growth", "1MiB"];
    skill.exec(&[GRANT.as_slice(), &small].concat()).payload();
    assert!(fs::read(file).unwrap() == [&vec![0; 3 * MIB][..], b"end\n"].concat());
}

#[test]
fn what_a_call_adds_to_its_grants_is_limited_over_all_files() {
    for script in [
        "for n in 1 2 3 4 5 6; do head -c 500000 /dev/zero >$n; done",
        "for n in $(seq 300); do head -c 8192 /dev/zero >$n; done",
        "head -c 3000000 /dev/zero >>old",
        "head -c 3000000 /dev/zero >new; mv new old",
        "head -c 3000000 /dev/zero >new; ln new other; rm new",
        "ln -s $PWD/new $TMPDIR/link; head -c 3000000 /dev/zero >$TMPDIR/link",
        "mkdir $TMPDIR/d; head -c 3000000 /dev/zero >$TMPDIR/d/f; mv $TMPDIR/d .",
        "$PROBE store hidden new 3",
        "$PROBE store nameless new 3",
        "$PROBE store mapped new 3",
        "$PROBE store reserved new 3",
    ] {
        for (limit, code) in [("4MiB", "success"), ("2MiB", "DISK_LIMIT")] {
            let skill = writer(script);
            skill.write("data/old", "");
            // The kernel does not count what is written to a tmpfs through a mapping. See docs/security.md.
            if script.contains("mapped")
                && statfs(&skill.path("data")).unwrap().filesystem_type() == TMPFS_MAGIC
            {
                continue;
            }
            let reply = with_growth(&skill, limit);
            assert_eq!(reply.code(), code, "{script}: {}", reply.json);
            if code != "success" {
                reply.fails(code, "more than 2MiB to its write grants");
            }
        }
    }
}

#[test]
fn writing_that_adds_nothing_does_not_count() {
    for script in [
        "head -c 9000000 /dev/zero | cat >/dev/null",
        "head -c 9000000 /dev/zero >$TMPDIR/f",
        "for n in $(seq 9); do head -c 1000000 /dev/zero >f; done",
        "for n in $(seq 9); do head -c 900000 /dev/zero >new; mv new f; done",
        "for n in 1 2 3; do mkdir d; for f in $(seq 300); do echo >d/$f; done; rm -r d; done",
        "mkdir d; mv old d/old; ln d/old again; mv d e",
        "rm old; head -c 4000000 /dev/zero >new",
        "dd if=/dev/zero of=sparse bs=1 count=1 seek=100000000",
    ] {
        let skill = writer(script);
        skill.write("data/old", vec![1; 3 * MIB]);
        let reply = with_growth(&skill, "2MiB");
        assert_eq!(reply.code(), "success", "{script}: {}", reply.json);
    }
}

#[test]
fn what_others_write_to_the_same_folder_does_not_count() {
    let skill = writer("echo >started; until test -e done; do sleep 0.01; done; echo >>started");
    let flags = [&GRANT[..], &["--disk-growth", "1MiB"]].concat();
    let call = skill.exec_command(&flags).spawn().unwrap();
    eventually(|| skill.path("data/started").exists());
    skill.write("data/theirs", vec![1; 3 * MIB]);
    skill.write("data/done", "");
    Reply::from(call.wait_with_output().unwrap()).payload();
}

#[test]
fn a_call_does_not_get_the_last_of_a_disk() {
    needs!("root", "namespaces");
    let run = |script: &str| on_small_disk(&writer(script), "true", &[]);
    run("$PROBE store plain f 8").payload();
    for how in ["plain", "reserved"] {
        let reply = run(&format!("$PROBE store {how} f 20"));
        reply.fails("DISK_LIMIT", "the last of the free space");
        assert_eq!(reply.json["health"], "healthy");
    }
}

#[test]
fn a_refused_reservation_in_scratch_space_is_the_disk_limit() {
    let skill = Fixture::probe("echo", "");
    let script = "./probe store reserved $TMPDIR/f 40; rm $TMPDIR/f";
    skill.set(&["sh", "-c", script], "");
    skill.exec(&[]).payload();
    let reply = skill.exec(&["--disk", "1MiB", "--memory", "16MiB"]);
    reply.fails("DISK_LIMIT", "1MiB to scratch space");
}

#[test]
fn scratch_space_that_fills_between_two_samples_cuts_no_file() {
    let skill = Fixture::empty();
    let marker = skill.text_path("marker");
    // It opens nothing while init is stopped, as without namespaces it would wait for init.
    skill.set_probe(&format!("overfill {marker}"), "limits.disk = '1MiB'");
    let call = skill.exec_command(&[]).spawn().unwrap();
    let is_in = |process: &_, state: &str| {
        status(process, "State")
            .first()
            .is_some_and(|its| its == state)
    };
    eventually(|| processes(&marker).iter().any(|one| is_in(one, "T")));
    let program = processes(&marker).remove(0);
    let pid = |key| Pid::from_raw(status(&program, key)[0].parse().unwrap());
    let init = pid("PPid");
    kill(init, Signal::SIGSTOP).unwrap();
    kill(pid("Pid"), Signal::SIGCONT).unwrap();
    let ended = std::panic::catch_unwind(|| eventually(|| is_in(&program, "Z")));
    kill(init, Signal::SIGCONT).unwrap();
    assert!(ended.is_ok());
    let reply = Reply::from(call.wait_with_output().unwrap());
    assert_eq!(reply.payload(), 50000);
}

#[test]
fn a_grant_that_is_too_large_to_walk_is_limited_by_what_its_disk_loses() {
    needs!("root", "namespaces");
    let fill = "for n in $(seq 1100); do true >data/$n; done";
    let run = |script| on_small_disk(&writer(script), fill, &["--disk-growth", "2MiB"]);
    run("for n in 1 2 3 4; do $PROBE store plain f 1; done").payload();
    run("$PROBE store plain f 4").fails("DISK_LIMIT", "2MiB to its write grants");
}

#[test]
fn the_disk_limit_lets_no_signal_interrupt_a_change_to_a_file() {
    let skill = Fixture::empty();
    fs::create_dir(skill.path("data")).unwrap();
    skill.set_probe(&format!("ticking {}", skill.text_path("data")), "");
    assert_eq!(skill.exec(&GRANT).errno(), 0);
}

#[test]
fn renaming_a_private_folder_above_a_grant_hides_no_growth() {
    needs!("root", "namespaces");
    let skill = writer("mv ${PWD%/*} ${PWD%/*}.moved; head -c 3000000 /dev/zero >new");
    on_small_disk(&skill, "true", &["--disk-growth", "4MiB"]).payload();
    let reply = on_small_disk(&skill, "true", &["--disk-growth", "2MiB"]);
    reply.fails("DISK_LIMIT", "more than 2MiB to its write grants");
}
