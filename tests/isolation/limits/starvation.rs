//! A timeout that the host caused does not count against the skill.

use std::process::Command;

use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::server::Server;
use crate::support::{Fixture, Reply, eventually, needs, processes};

/// The flags for a policy under which one timeout makes a skill unhealthy.
fn one_timeout(skill: &Fixture) -> [&'static str; 2] {
    skill.write("one.toml", "extends = 'default'\nhealth.timeouts = 1");
    ["--policy", "one.toml"]
}

#[test]
fn a_timeout_on_a_core_that_others_keep_busy_spoils_no_health() {
    let sleeper = Fixture::probe("linger ignore", "limits.timeout = '1s'");
    let reply = sleeper.exec(&one_timeout(&sleeper));
    reply.fails("TIMEOUT", "1s");
    assert_eq!(reply.json["health"], "unhealthy");

    // The processes that this thread starts inherit its one core.
    let mut core = CpuSet::new();
    core.set(sched_getcpu().unwrap()).unwrap();
    sched_setaffinity(Pid::from_raw(0), &core).unwrap();
    let worker = Fixture::probe("burn 900", "limits.timeout = '1s'");
    let spawn = |_| {
        let mut probe = Command::new(worker.path("skill/probe"));
        probe.args(["burn", "3000"]).spawn().unwrap()
    };
    let others: Vec<_> = (0..4).map(spawn).collect();
    let reply = worker.exec(&one_timeout(&worker));
    for mut other in others {
        other.kill().and_then(|()| other.wait()).unwrap();
    }
    reply.fails("TIMEOUT", "1s");
    assert!(reply.was_starved(), "{reply:?}");
    assert_eq!(reply.json["health"], "healthy");
}

#[test]
fn a_timeout_while_the_supervisor_serves_no_connection_spoils_no_health() {
    needs!("namespaces_or_landlock");
    let server = Server::hello();
    for (sent, health) in [(Signal::SIGCONT, "unhealthy"), (Signal::SIGSTOP, "healthy")] {
        let skill = Fixture::empty();
        let marker = skill.text_path("marker");
        skill.set_probe(&format!("linger ignore {marker}"), "limits.timeout = '2s'");
        let address = server.address();
        let flags = [one_timeout(&skill), ["--allow-host", &address]].concat();
        let supervisor = skill.exec_command(&flags).spawn().unwrap();
        let pid = Pid::from_raw(supervisor.id() as i32);
        eventually(|| !processes(&marker).is_empty());
        kill(pid, sent).unwrap();
        let ended = std::panic::catch_unwind(|| eventually(|| processes(&marker).is_empty()));
        kill(pid, Signal::SIGCONT).unwrap();
        assert!(ended.is_ok());
        let reply = Reply::from(supervisor.wait_with_output().unwrap());
        reply.fails("TIMEOUT", "2s");
        assert_eq!(reply.json["health"], health);
    }
}
