//! `--allow-device`, with a pseudo-terminal for a serial port.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{OpenOptionsExt, symlink};

use nix::fcntl::OFlag;
use nix::libc;
use nix::pty::{PtyMaster, posix_openpt, ptsname_r, unlockpt};
use nix::sys::termios::{SetArg, cfmakeraw, tcgetattr, tcsetattr};
use sandbox::Sandbox;
use serde_json::json;

use crate::support::{Fixture, Reply, assert_holds, layers, needs};

/// Sends `?` on a line, and prints the line that comes back.
const ASK: &str =
    r#"exec 3<>"$0"; stty 9600 <&3; echo '?' >&3; read -r answer <&3; echo "$answer""#;

pub struct Port {
    pub far_end: BufReader<PtyMaster>,
    pub path: String,
    /// Unless this end is held open, the far end reads only errors.
    _near_end: File,
}

impl Port {
    pub fn new() -> Self {
        let master = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC).unwrap();
        unlockpt(&master).unwrap();
        let path = ptsname_r(&master).unwrap();
        let near_end = File::options()
            .read(true)
            .custom_flags(libc::O_NOCTTY)
            .open(&path)
            .unwrap();
        let mut settings = tcgetattr(&near_end).unwrap();
        cfmakeraw(&mut settings);
        tcsetattr(&near_end, SetArg::TCSANOW, &settings).unwrap();
        Self {
            far_end: BufReader::new(master),
            path,
            _near_end: near_end,
        }
    }

    /// Plugs the port in under the name `by-id` in `place`.
    fn plugged(place: &Fixture) -> Self {
        let port = Self::new();
        let link = place.path("by-id");
        let _ = fs::remove_file(&link);
        symlink(&port.path, link).unwrap();
        port
    }

    fn says(&mut self, line: &str) {
        writeln!(self.far_end.get_mut(), "{line}").unwrap();
    }

    fn hears(&mut self) -> String {
        let mut waiting = [nix::poll::PollFd::new(
            self.far_end.get_ref().as_fd(),
            nix::poll::PollFlags::POLLIN,
        )];
        assert!(
            !self.far_end.buffer().is_empty() || nix::poll::poll(&mut waiting, 15_000u16) == Ok(1)
        );
        let mut line = String::new();
        self.far_end.by_ref().read_line(&mut line).unwrap();
        line.trim().into()
    }
}

fn asking() -> Fixture {
    let skill = Fixture::empty();
    let link = skill.text_path("by-id");
    skill.set(
        &["sh", "-c", ASK, &link],
        &format!("needs.devices = [{link:?}]"),
    );
    skill
}

#[test]
fn a_skill_talks_on_the_port_that_it_was_granted() {
    let skill = asking();
    let mut port = Port::plugged(&skill);
    let link = skill.text_path("by-id");
    skill
        .exec(&[])
        .fails("GRANT_REQUIRED", &format!("--allow-device {link}"));
    skill.write(
        "p.toml",
        format!("extends = 'default'\non_request.devices = [{link:?}]"),
    );
    for grant in [["--allow-device", "by-id"], ["--policy", "p.toml"]] {
        port.says("21.5");
        assert_eq!(skill.exec(&grant).payload(), 21.5);
        assert_eq!(port.hears(), "?");
    }
}

#[test]
fn a_port_brings_its_ioctls_and_nothing_else() {
    needs!("namespaces_or_landlock");
    let skill = Fixture::empty();
    let port = Port::new();
    let other = Port::new();
    let ioctl = |port_path: &str, request| {
        skill.set_probe(&format!("ioctl {port_path} {request}"), "");
        skill.exec(&["--allow-device", &port.path])
    };
    // The second call could not open the port if the first had left it exclusive.
    for request in [libc::TIOCEXCL, libc::TCGETS] {
        assert_eq!(ioctl(&port.path, request).errno(), 0);
    }
    // The ioctl's argument, zero, stops the output.
    skill.set_probe(&format!("ioctl {} {} 0", port.path, libc::TCXONC), "");
    assert_eq!(skill.exec(&["--allow-device", &port.path]).errno(), 0);
    skill.lines(
        &format!("echo still >{}", port.path),
        &["--allow-device", &port.path],
    );
    // The ioctl asks for the line discipline that the port already has.
    assert_eq!(ioctl(&port.path, libc::TIOCSETD).errno(), libc::ENOTTY);
    assert!([libc::ENOENT, libc::EACCES].contains(&ioctl(&other.path, libc::TCGETS).errno()));
    assert_eq!(
        skill.outside(&format!("ioctl {} {}", other.path, libc::TIOCSETD))["errno"],
        0
    );
    ioctl(&port.path, libc::TIOCSTI).fails("SYSCALL_DENIED", "ioctl");
}

#[test]
fn only_the_listed_kinds_of_device_can_be_granted() {
    let skill = Fixture::sh("echo 1", "");
    for path in ["/dev/null", "skill/skill.toml", "skill"] {
        skill
            .exec(&["--allow-device", path])
            .fails("START_FAILED", "not a serial port");
    }
}

#[test]
fn an_absent_device_is_unavailable_and_leaves_health_alone() {
    let skill = asking();
    let grant = ["--allow-device", "by-id"];
    for _ in 0..4 {
        let reply = skill.exec(&grant);
        assert_eq!(
            reply.fails("DEVICE_UNAVAILABLE", "by-id")["retryable"],
            true
        );
        assert_eq!(
            (&reply.json["health"], &reply.json["attempts"]),
            (&json!("healthy"), &json!(0))
        );
    }

    skill.set(&["sh", "-ec", ASK, &skill.text_path("by-id")], "");
    let mut port = Port::plugged(&skill);
    let call = skill.exec_command(&grant).spawn().unwrap();
    port.hears();
    fs::remove_file(skill.path("by-id")).unwrap();
    drop(port);
    let reply = Reply::from(call.wait_with_output().unwrap());
    reply.fails("DEVICE_UNAVAILABLE", "during the call");
    assert_eq!(reply.json["health"], "healthy");
}

#[tokio::test]
async fn a_device_that_is_plugged_in_again_is_found_by_the_next_call() {
    let fixture = asking();
    let sandbox = Sandbox::stateless();
    let grants = layers::grants().allow_device(fixture.path("by-id"));
    let skill = sandbox.load(fixture.path("skill"), &grants).unwrap();
    for number in 0..3 {
        let mut port = Port::plugged(&fixture);
        for _ in 0..2 {
            port.says(&number.to_string());
            let result = sandbox.call(&skill, json!({})).await;
            assert_eq!(
                result.payload.as_deref(),
                Some(&json!(number)),
                "{result:?}"
            );
        }
    }
}

#[test]
fn calls_take_turns_on_a_device() {
    let first = Fixture::empty();
    let second = Fixture::empty();
    let mut port = Port::new();
    first.set(
        &["sh", "-c", &format!(r#"{ASK}; echo done >&3"#), &port.path],
        "limits.timeout = '60s'",
    );
    second.set(
        &["sh", "-c", r#"echo second >"$0"; echo 2"#, &port.path],
        "",
    );
    let path = port.path.clone();
    let grant = ["--allow-device", &path];
    let holder = first.exec_command(&grant).spawn().unwrap();
    assert_eq!(port.hears(), "?");

    let waiter = second.exec_command(&grant).spawn().unwrap();
    let impatient = second.exec(&[&grant[..], &["--timeout", "300ms"]].concat());
    assert_holds(impatient.fails("BUSY", &path), &["another call"]);
    port.says("1");
    assert_eq!([port.hears(), port.hears()], ["done", "second"]);
    for (call, wanted) in [(holder, 1), (waiter, 2)] {
        assert_eq!(
            Reply::from(call.wait_with_output().unwrap()).payload(),
            wanted
        );
    }
}

#[test]
fn a_granted_class_brings_the_folders_that_its_links_lead_to() {
    needs!("namespaces_or_landlock");
    let skill = Fixture::empty();
    let read = |flags: &[&str]| {
        let script = "for file in mem/null/dev mem/zero/dev net/lo/type; do cat /sys/class/$file 2>/dev/null || echo no; done";
        skill.lines(script, flags)
    };
    let grant = ["--allow-read", "/sys/class/mem"];
    assert_eq!(read(&[]), ["no"; 3]);
    assert_eq!(read(&grant), ["1:3", "1:5", "no"]);
    assert_eq!(
        read(&[&grant[..], &["--deny", "/sys/class/mem/zero"]].concat()),
        ["1:3", "no", "no"]
    );
}

#[test]
fn a_can_interface_that_is_absent_or_of_another_kind_is_refused() {
    let skill = Fixture::sh("echo 1", "needs.devices = ['can:absent0']");
    skill
        .exec(&[])
        .fails("GRANT_REQUIRED", "--allow-device can:absent0");
    skill
        .exec(&["--allow-device", "can:absent0"])
        .fails("DEVICE_UNAVAILABLE", "can:absent0");
    skill.says(&["publish", "./skill", "--allow-device", "can:absent0"], 0);
    skill
        .dispatch("test.skill", &[])
        .fails("DEVICE_UNAVAILABLE", "device can:absent0");
    skill.set(&["echo", "1"], "");
    skill
        .exec(&["--allow-device", "can:lo"])
        .fails("START_FAILED", "not a CAN interface");
}
