//! What else a skill sees of the host: its processes, variables, network and identity.

use std::net::TcpListener;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::process::Command;

use nix::libc;

use crate::support::{BINARY, Fixture, Reply, eventually, has, host, needs, processes, status};

#[test]
fn host_processes_can_be_neither_seen_nor_signalled() {
    needs!("namespaces");
    let mut bystander = Command::new("sleep").arg("30").spawn().unwrap();
    let ask = format!("call {} {} 0", libc::SYS_kill, bystander.id());
    let skill = Fixture::probe(&ask, "");
    let outside = skill.outside(&ask);
    let inside = skill.exec(&[]);
    bystander.kill().and_then(|()| bystander.wait()).unwrap();
    assert_eq!(
        (outside["errno"].as_i64(), inside.errno()),
        (Some(0), libc::ESRCH)
    );
    // The shell, and the subshell that `lines` adds. Init is hidden.
    assert_eq!(
        skill.lines("echo /proc/[0-9]*; cat /proc/cmdline", &[]),
        ["/proc/2 /proc/3"]
    );
}

#[test]
fn init_cannot_be_stopped_or_starved() {
    needs!("namespaces");
    let script = "kill -STOP 1; kill -KILL 1; kill -TERM 1; sleep 20";
    // Only in a PID namespace is the shell number 2, and number 1 our own init.
    let skill = Fixture::sh(
        &format!("test $$ = 2 || exit; {script}"),
        "limits.timeout = '300ms'",
    );
    skill.exec(&[]).fails("TIMEOUT", "300ms");
    // With neither a new limit nor a place for the old one, the call does nothing.
    skill.set_probe(
        &format!("call {} 1 {}", libc::SYS_prlimit64, libc::RLIMIT_NOFILE),
        "",
    );
    assert_eq!(skill.exec(&[]).errno(), libc::EPERM);
}

#[test]
fn only_granted_variables_are_passed_on() {
    let skill = Fixture::sh(
        r#"echo "[\"$TOKEN\", \"$UNITS\", \"$SANDBOX_HOME\"]""#,
        "env.UNITS = 'metric'",
    );
    let seen = |flags| {
        Reply::from(
            skill
                .exec_command(flags)
                .env("TOKEN", "t")
                .output()
                .unwrap(),
        )
        .payload()
        .to_string()
    };
    assert_eq!(seen(&["--allow-env", "TOKEN"]), r#"["t","metric",""]"#);
    assert_eq!(seen(&[]), r#"["","metric",""]"#);
}

#[test]
fn the_hosts_network_is_out_of_reach() {
    let skill = Fixture::empty();
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let name = skill.text_path("abstract");
    let _unix = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
    for target in [
        tcp.local_addr().unwrap().port().to_string(),
        format!("@{name}"),
    ] {
        let connect = format!("connect {target}");
        skill.set_probe(&connect, "");
        assert_eq!(skill.outside(&connect)["errno"], 0);
        let refusal = if has("namespaces") || target.starts_with('@') {
            libc::ECONNREFUSED
        } else {
            libc::EACCES
        };
        assert_eq!(skill.exec(&[]).errno(), refusal);
    }
}

#[test]
fn local_sockets_work_with_the_network_off() {
    needs!("namespaces");
    assert_eq!(Fixture::probe("loopback", "").exec(&[]).errno(), 0);
}

#[test]
fn a_skill_has_no_privileges_and_is_first_to_die() {
    let skill = Fixture::probe("echo", "");
    let marker = skill.text_path("marker");
    // With neither namespaces nor Landlock, the skill may lower its OOM score again.
    let lower = if has("namespaces_or_landlock") {
        "echo 0 >/proc/self/oom_score_adj"
    } else {
        ":"
    };
    skill.set(
        &[
            "sh",
            "-c",
            &format!("{lower}; exec ./probe linger ignore \"$0\"\"$1\""),
            &skill.text_path(""),
            "/marker",
        ],
        "",
    );
    let mut supervisor = skill.exec_command(&[]).spawn().unwrap();
    eventually(|| !processes(&marker).is_empty());
    let process = &processes(&marker)[0];
    let flags = [
        "CapInh",
        "CapPrm",
        "CapEff",
        "CapAmb",
        "NoNewPrivs",
        "Seccomp",
    ]
    .map(|key| status(process, key).concat());
    let score = std::fs::read_to_string(process.join("oom_score_adj"));
    supervisor.kill().and_then(|()| supervisor.wait()).unwrap();
    assert_eq!(flags.join(" "), "0000000000000000 ".repeat(4) + "1 2");
    assert_eq!(score.unwrap(), "1000\n");
    assert_eq!(skill.lines("ulimit -Hc", &[]), ["0"]);
}

#[test]
fn a_skill_is_never_the_hosts_root() {
    let skill = Fixture::empty();
    let marker = skill.text_path("marker");
    skill.set_probe(&format!("linger ignore {marker}"), "");
    let mut supervisor = skill.exec_command(&[]).spawn().unwrap();
    eventually(|| !processes(&marker).is_empty());
    let [uids, gids, groups] =
        ["Uid", "Gid", "Groups"].map(|key| status(&processes(&marker)[0], key));
    supervisor.kill().and_then(|()| supervisor.wait()).unwrap();
    if has("root") {
        assert_eq!([uids, gids, groups].concat(), ["65534"; 8]);
    } else {
        assert_eq!(uids, vec![nix::unistd::geteuid().to_string(); 4]);
    }
}

#[test]
fn a_skill_starts_with_default_signals_and_only_its_own_descriptors() {
    let skill = Fixture::empty();
    let inside = |program: &str| {
        let script = format!(
            r#"trap '' HUP PIPE USR1; exec 7</dev/null; exec "$0" run --allow-weak-isolation -- {program}"#
        );
        let output = Command::new("sh")
            .args(["-c", &script, BINARY])
            .env("SANDBOX_HOME", skill.path("home"))
            .output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    };
    assert_eq!(
        inside("grep -E '^Sig(Ign|Blk)' /proc/self/status"),
        "SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n"
    );
    // The fourth descriptor is the folder that `ls` is reading.
    assert_eq!(inside("ls /proc/self/fd"), "0\n1\n2\n3\n");
}

#[test]
fn what_a_program_expects_of_linux_is_there() {
    needs!("namespaces");
    let script = "whoami; id -gn; echo x >/dev/null; head -c 3 /dev/urandom | wc -c; head -c 2 /dev/zero | wc -c
        echo out >/dev/stdout; echo err >/dev/stderr; cat /dev/stdin; cd && pwd; echo é | wc -m; date +%z
        hostname -i | grep -o 127.0.0.1";
    let zone = Command::new("date")
        .arg("+%z")
        .env_remove("TZ")
        .output()
        .unwrap()
        .stdout;
    let zone = String::from_utf8(zone).unwrap();
    let wanted = [
        "skill",
        "skill",
        "3",
        "2",
        "out",
        "err",
        "{}",
        "/home/skill",
        "2",
        zone.trim(),
        "127.0.0.1",
    ];
    assert_eq!(Fixture::empty().lines(script, &[]), wanted);
}

#[test]
fn a_skill_may_use_every_core_that_its_supervisor_may() {
    let ours = host("/".as_ref(), "nproc");
    assert_eq!(Fixture::empty().lines("nproc", &[]), [ours.trim()]);
}
