//! The filter's four answers, on the real kernel.

use std::fs;
use std::os::unix::net::UnixListener;

use nix::libc;
use sandbox::{Grants, Sandbox};
use serde_json::json;

use crate::support::{Fixture, has, needs};

fn call(number: libc::c_long, args: &str) -> String {
    format!("call {number} {args}")
}

#[tokio::test]
async fn every_number_gets_the_default_policys_answer() {
    needs!("namespaces");
    let policy: toml::Table = include_str!("../../policies/default.toml").parse().unwrap();
    let listed = |list: &str, name: &str| {
        policy["syscalls"][list]
            .as_array()
            .unwrap()
            .contains(&name.into())
    };
    let fixture = Fixture::probe("shielded", "");
    let sandbox = Sandbox::stateless();
    let skill = sandbox.load(fixture.path("skill"), &Grants::new()).unwrap();
    // The kernel never shows a filter x86-64's two uprobe calls.
    for number in (0..512).filter(|number| ![335, 336].contains(number)) {
        let real = |_: &_| cfg!(target_arch = "x86_64") || !(403..=423).contains(&number);
        let name = syscalls::Sysno::new(number)
            .filter(real)
            .map(|call| call.name());
        let name = name.map(|name| {
            if name == "fstatat" {
                "newfstatat"
            } else {
                name
            }
        });
        let result = sandbox.call(&skill, json!(number)).await;
        let denied: Vec<_> = result
            .denied
            .iter()
            .map(|denied| denied.name.clone())
            .collect();
        let found = match result.error {
            Some(error) => json!([error.code, error.details.unwrap()["syscall"]]),
            None => json!([result.payload.unwrap()["errno"], denied]),
        };
        let wanted = match name {
            None => json!([libc::ENOSYS, [format!("call {number}")]]),
            // Their arguments, all zero, are not among those allowed.
            Some(name @ ("socket" | "socketpair")) => json!([libc::EAFNOSUPPORT, [name]]),
            Some("splice" | "sendfile") => json!([libc::EINVAL, []]),
            // Init hears of these, which outranks the shield. Descriptor 0 is a pipe.
            Some("connect" | "listen" | "sendmsg" | "sendmmsg") => json!([libc::ENOTSOCK, []]),
            Some("ioctl") => json!([libc::ENOTTY, []]),
            Some(name) if listed("kill", name) => json!(["SYSCALL_DENIED", name]),
            Some(name) if listed("allow", name) || listed("absent", name) => {
                json!([libc::ENOSYS, []])
            }
            Some(name) => json!([libc::EPERM, [name]]),
        };
        assert_eq!(found, wanted, "{number} {name:?}");
    }
}

#[test]
fn a_call_that_only_serves_to_break_out_ends_the_skill_and_is_named() {
    // CLONE_FS makes a new user namespace invalid, and a bad descriptor the ioctl.
    let invalid = libc::CLONE_NEWUSER | libc::CLONE_FS;
    let tries = [
        ("ptrace", call(libc::SYS_ptrace, "-1 -1")),
        ("mount", call(libc::SYS_mount, "1 1 1")),
        ("clone", call(libc::SYS_clone, &invalid.to_string())),
        (
            "unshare",
            call(libc::SYS_unshare, &(libc::CLONE_NEWUSER | 1).to_string()),
        ),
        (
            "ioctl",
            call(libc::SYS_ioctl, &format!("-1 {}", libc::TIOCSTI)),
        ),
    ];
    for (name, words) in tries {
        let skill = Fixture::probe(&words, "");
        let outside = &skill.outside(&words)["errno"];
        assert_ne!(outside, 0);
        // A container's own filter answers first.
        if !has("namespaces") && outside == libc::EPERM {
            continue;
        }
        assert_eq!(
            skill.exec(&[]).fails("SYSCALL_DENIED", name)["details"]["syscall"],
            name
        );
    }
}

#[test]
fn a_forbidden_call_in_any_process_ends_them_all() {
    let skill = Fixture::probe("echo", "");
    skill.set(
        &[
            "sh",
            "-c",
            &format!(
                "./probe {} >/dev/null; echo 1",
                call(libc::SYS_ptrace, "-1 -1")
            ),
        ],
        "",
    );
    skill.exec(&[]).fails("SYSCALL_DENIED", "ptrace");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_foreign_abi_ends_the_skill() {
    Fixture::probe(&call(0x4000_0000 + libc::SYS_getpid, "0"), "")
        .exec(&[])
        .fails("SYSCALL_DENIED", "foreign ABI");
    // A kernel without 32-bit support faults before the filter is asked.
    let skill = Fixture::probe("foreign", "");
    let supported = std::process::Command::new(skill.path("skill/probe"))
        .arg("foreign")
        .output()
        .unwrap()
        .status
        .success();
    assert_eq!(
        skill.exec(&[]).code(),
        if supported {
            "SYSCALL_DENIED"
        } else {
            "EXECUTION_CRASHED"
        }
    );
}

#[test]
fn probes_fail_softly() {
    let probes = [
        libc::SYS_clone3,
        libc::SYS_io_uring_setup,
        libc::SYS_pkey_alloc,
        libc::SYS_mbind,
        libc::SYS_memfd_create,
    ];
    for words in probes.map(|number| call(number, "-1 -1 -1")) {
        let reply = Fixture::probe(&words, "").exec(&[]);
        assert_eq!(
            (reply.errno(), reply.json.get("denied")),
            (libc::ENOSYS, None)
        );
    }
    let reply = Fixture::probe("connect /var/run/nscd/socket", "").exec(&[]);
    assert!(
        reply.errno() != 0 && reply.json.get("denied").is_none(),
        "{reply:?}"
    );
}

#[test]
fn an_unlisted_call_gets_an_error_and_is_named_until_it_is_granted() {
    // This persona only asks for the current one.
    let skill = Fixture::probe(&call(libc::SYS_personality, "0xffffffff"), "");
    assert_eq!(skill.exec(&["--allow-syscall", "personality"]).errno(), 0);
    let reply = skill.exec(&[]);
    assert_eq!(reply.errno(), libc::EPERM);
    assert_eq!(
        reply.json["denied"],
        json!([{"kind": "syscall", "name": "personality"}])
    );
}

#[test]
fn only_ordinary_socket_families_are_offered() {
    needs!("namespaces");
    let open = |family: i32| {
        Fixture::probe(
            &call(libc::SYS_socket, &format!("{family} {}", libc::SOCK_DGRAM)),
            "",
        )
        .exec(&[])
    };
    assert_eq!(open(libc::AF_INET).errno(), 0);
    let reply = open(libc::AF_PACKET);
    assert_eq!(
        (reply.errno(), &reply.json["denied"][0]["name"]),
        (libc::EAFNOSUPPORT, &json!("socket"))
    );
}

#[test]
fn strict_allows_one_process_no_exec_and_no_socket() {
    let strict = ["--policy", "strict"];
    assert_eq!(
        Fixture::probe("count processes", "")
            .exec(&strict)
            .payload(),
        0
    );
    assert_eq!(
        Fixture::probe("count threads 3", "")
            .exec(&strict)
            .payload(),
        3
    );
    for words in [
        call(libc::SYS_execve, "/none"),
        call(libc::SYS_socket, "1 1"),
    ] {
        let skill = Fixture::probe(&words, "");
        assert_ne!(skill.exec(&[]).errno(), libc::EPERM);
        assert_eq!(skill.exec(&strict).errno(), libc::EPERM);
    }
}

#[test]
fn a_socket_in_the_skills_own_folder_cannot_be_reached_without_landlock() {
    needs!("namespaces");
    let skill = Fixture::empty().lacking("landlock");
    fs::create_dir(skill.path("skill/run")).unwrap();
    let socket = skill.path("skill/run/service");
    let service = UnixListener::bind(&socket).unwrap();
    // Where root cannot have an idmapped mount, the skill gets a copy of its folder, which has no sockets.
    skill.set(&["sh", "-c", "ls run"], "output.format = 'text'");
    let refusal = match skill.exec(&[]).text().is_empty() {
        true => libc::ENOENT,
        false => libc::EACCES,
    };
    skill.set_probe("connect run/service", "");
    let outside = skill.outside(&format!("connect {}", socket.display()));
    assert_eq!(outside["errno"], 0);
    service.accept().unwrap();
    assert_eq!(skill.exec(&[]).errno(), refusal);
    service.set_nonblocking(true).unwrap();
    assert!(service.accept().is_err());
    // The skill can still use sockets of its own.
    skill.set_probe("together", "");
    assert_eq!(skill.exec(&[]).errno(), 0);
}
