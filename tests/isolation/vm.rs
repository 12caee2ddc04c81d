//! What changes the host, or could hurt it: cgroups, device nodes and running out of memory. These
//! run only in the virtual machines of `.ci/vm`.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::support::gateway::schedule;
use crate::support::{BINARY, Fixture, Reply, eventually, has, host, needs, processes};

const USER: u32 = 1234;
const DIALOUT: u32 = 20;

/// A new group under the root, whose name is `name`.
fn group(name: &str) -> String {
    let path = format!("/sys/fs/cgroup/{name}");
    fs::create_dir(&path).unwrap();
    path
}

fn children(group: &str) -> String {
    host(Path::new(group), "find . -mindepth 1 -type d")
}

/// `exec`, as the only process of `group`.
fn exec_in(skill: &Fixture, group: &str, user: u32) -> Reply {
    let script = format!(
        "echo 0 >{group}/cgroup.procs && exec su -s /bin/sh {} -c 'exec {BINARY} exec ./skill --no-state'",
        if user == 0 { "root" } else { "user" }
    );
    host(&skill.path(""), "chmod -R a+rX .");
    let mut sh = Command::new("sh");
    sh.args(["-c", &script])
        .current_dir(skill.path(""))
        .output()
        .unwrap()
        .into()
}

#[test]
#[ignore = "needs a virtual machine"]
fn a_cgroup_is_used_only_if_it_was_delegated() {
    needs!("vm", "cgroup");
    let skill = Fixture::probe("hold 20 4", "limits.memory = '48MiB'");
    let unit = group("unit");
    let verdict = |user| {
        let reply = exec_in(&skill, &unit, user);
        reply.fails("MEMORY_LIMIT", "48MiB");
        reply.json["isolation"]["memory"].clone()
    };
    assert_eq!(
        (verdict(0), children(&unit)),
        (json!("watchdog"), String::new())
    );

    // What systemd does for a unit with User= and Delegate=yes.
    host(
        Path::new(&unit),
        &format!("chown {USER} . cgroup.procs cgroup.subtree_control"),
    );
    let mark = format!(
        "call {} {unit} user.delegate 1x 1 0",
        nix::libc::SYS_setxattr
    );
    assert_eq!(skill.outside(&mark)["errno"], 0);

    let mut other = Command::new("sleep").arg("30").spawn().unwrap();
    fs::write(format!("{unit}/cgroup.procs"), other.id().to_string()).unwrap();
    let shared = (verdict(USER), children(&unit));
    other.kill().and_then(|()| other.wait()).unwrap();
    assert_eq!(shared, (json!("watchdog"), String::new()));

    assert_eq!(
        (verdict(USER), children(&unit)),
        (json!("cgroup"), "./supervisor\n".into())
    );
}

#[test]
#[ignore = "needs a virtual machine"]
fn a_configured_cgroup_limits_each_call_and_is_left_empty() {
    needs!("vm", "cgroup");
    let skill = Fixture::empty();
    let ours = group("configured");
    let marker = skill.text_path("marker");
    skill.write("home/config.toml", format!("cgroup = {ours:?}"));
    skill.set_probe(
        &format!("linger detach {marker}"),
        "limits = { memory = '32MiB', processes = 9 }",
    );
    let mut supervisor = skill.exec_command(&[]).spawn().unwrap();
    eventually(|| processes(&marker).len() >= 2);
    let limits = host(
        Path::new(&ours),
        "cd call-*; cat memory.max memory.swap.max pids.max",
    );
    assert_eq!(limits, "33554432\n0\n9\n");
    supervisor.kill().and_then(|()| supervisor.wait()).unwrap();
    eventually(|| host(Path::new(&ours), "cat cgroup.events").contains("populated 0"));

    // Children that live between two samples of the watchdog, and that nobody waits for, are counted.
    skill.set_probe("spin 2 300", "limits.timeout = '60s'");
    assert!(skill.exec(&[]).json["usage"]["cpu_ms"].as_f64().unwrap() >= 600.0);
    assert_eq!(children(&ours), "");
}

#[test]
#[ignore = "needs a virtual machine"]
fn a_serial_port_of_the_group_dialout_works_for_root_and_for_a_member() {
    needs!("vm");
    let port = "/dev/ttyS1";
    host(
        Path::new("/"),
        &format!("chown 0:{DIALOUT} {port}; chmod 660 {port}"),
    );
    let skill = Fixture::probe(&format!("ioctl {port} {}", nix::libc::TIOCMGET), "");
    host(&skill.path(""), "chmod -R a+rX .");
    let exec = |uid, gid| {
        let mut exec = skill.exec_command(&["--no-state", "--allow-device", port]);
        Reply::from(exec.uid(uid).gid(gid).output().unwrap())
    };
    assert_eq!(exec(0, 0).errno(), 0);
    exec(USER, USER).fails("DEVICE_UNAVAILABLE", "Permission denied");
    // By `su`, so that it is a supplementary group.
    let command =
        format!("{BINARY} exec ./skill --no-state --allow-weak-isolation --allow-device {port}");
    let member = Command::new("su")
        .args(["user", "-c", &command])
        .current_dir(skill.path(""))
        .output();
    assert_eq!(Reply::from(member.unwrap()).errno(), 0);
}

#[test]
#[ignore = "needs a virtual machine"]
fn on_a_small_gateway_a_flood_of_memory_ends_only_the_skill() {
    needs!("vm");
    let mut bystander = Command::new("sleep").arg("600").spawn().unwrap();
    let skill = Fixture::probe("flood 1024", "");
    let peaks = (0..20).map(|_| {
        // An emulated processor can take longer than edge allows to fill its memory.
        let reply = skill.exec(&[
            "--policy",
            "edge",
            "--force",
            "--timeout",
            "60s",
            "--cpu",
            "60s",
        ]);
        reply.fails("MEMORY_LIMIT", "50MB");
        assert_eq!(
            reply.json["isolation"]["memory"] == "cgroup",
            has("cgroup") && memory_is_controlled()
        );
        reply.json["usage"]["peak_memory_bytes"].as_u64().unwrap()
    });
    println!(
        "worst overshoot: {} bytes",
        peaks.max().unwrap() - 50_000_000
    );
    let ended = bystander.try_wait().unwrap();
    bystander.kill().and_then(|()| bystander.wait()).unwrap();
    assert_eq!(ended, None);
    assert!(!host(Path::new("/"), "dmesg").contains("global_oom"));
}

fn memory_is_controlled() -> bool {
    fs::read_to_string("/sys/fs/cgroup/cgroup.controllers")
        .unwrap()
        .contains("memory")
}

#[test]
#[ignore = "needs a virtual machine"]
fn on_a_small_gateway_twenty_schedules_run_in_one_server() {
    needs!("vm");
    let place = Fixture::empty();
    // An emulated processor can take longer than edge allows.
    place.publish(
        "1.0.0",
        "cat",
        "",
        &["--policy", "edge", "--timeout", "60s", "--cpu", "60s"],
    );
    let names = Vec::from_iter((0..20).map(|unit| format!("unit-{unit}")));
    let schedules = names.iter().map(|name| {
        schedule(
            name,
            &format!("every = '1s'\ninput.name = '{name}'\nto = ['log']"),
        )
    });
    place.configure(&String::from_iter(schedules));
    let _server = place.serve(&[]);
    let began = Instant::now();
    while names.iter().any(|name| place.messages(name).len() < 3) {
        assert!(began.elapsed() < Duration::from_secs(180));
        std::thread::sleep(Duration::from_secs(2));
    }
    for name in names {
        for message in place.messages(&name) {
            assert_eq!(message["payload"]["name"], name, "{message}");
        }
    }
    assert!(!host(Path::new("/"), "dmesg").contains("global_oom"));
}
