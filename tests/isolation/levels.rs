//! Which isolation level a host gets, and what holds at the lower levels. Each test hides from the command the kernel
//! features that it must lack, so these run on any host.

use std::fs;
use std::net::UdpSocket;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::libc;
use serde_json::{Value, json};

use crate::support::layers::{LAYERS, may_lack};
use crate::support::{Fixture, Reply, assert_holds, eventually, has, host, needs};

const NEITHER: &str = "namespaces,landlock";
const WEAK: &str = "--allow-weak-isolation";
const NOBODY: u32 = 65534;

fn doctor(skill: &Fixture) -> (Value, Option<i32>) {
    let output = skill.sandbox(&["doctor", "--json"]).output().unwrap();
    (
        serde_json::from_slice(&output.stdout).unwrap(),
        output.status.code(),
    )
}

/// A skill at the `landlock` level, or where this host has no Landlock, at `weak`.
fn without_namespaces() -> Fixture {
    Fixture::empty().lacking("namespaces")
}

#[test]
fn the_host_lacks_only_what_ci_took_from_it() {
    let lacking: Vec<_> = LAYERS.into_iter().filter(|layer| !has(layer)).collect();
    let meant = may_lack().map_or(lacking.join(" "), |meant| meant.join(" "));
    assert_eq!(lacking.join(" "), meant);
    let skill = Fixture::sh("echo 1", "");
    assert_eq!(
        doctor(&skill).0["isolation"],
        skill.exec(&[]).json["isolation"]
    );
}

#[test]
fn without_namespaces_the_level_is_landlock_unless_a_policy_demands_more() {
    needs!("landlock");
    let skill = Fixture::sh("echo 1", "").lacking("namespaces");
    let isolation = &skill.exec(&[]).json["isolation"];
    assert_eq!(
        [&isolation["level"], &isolation["layers"][0]],
        ["landlock"; 2]
    );
    let (report, exit) = doctor(&skill);
    assert_eq!((&report["isolation"], exit), (isolation, Some(0)));
    assert_holds(
        &report["checks"][1],
        &["namespaces", "\"ok\":false", "remedy"],
    );

    skill.write("full.toml", "extends = 'default'\nisolation = 'full'");
    skill
        .exec(&["--policy", "full.toml", WEAK])
        .fails("ISOLATION_UNAVAILABLE", "is landlock, and not full");
}

#[test]
fn weak_isolation_runs_only_by_the_flag() {
    let skill = Fixture::sh("echo 1", "").lacking(NEITHER);
    let refused = skill.exec(&[]);
    assert_holds(refused.fails("ISOLATION_UNAVAILABLE", "is weak"), &[WEAK]);
    assert_eq!(refused.json["attempts"], 0);
    skill.says(&["run", "--", "true"], 125);
    let isolation = &skill.exec(&[WEAK]).json["isolation"];
    assert_eq!(
        [&isolation["level"], &isolation["layers"][0]],
        ["weak", "seccomp"]
    );
    let (report, exit) = doctor(&skill);
    assert_eq!((&report["isolation"], exit), (isolation, Some(2)));

    skill.write("p.toml", "extends = 'default'\nisolation = 'landlock'");
    skill
        .exec(&["--policy", "p.toml", WEAK])
        .fails("ISOLATION_UNAVAILABLE", "is weak");
}

#[test]
fn what_landlock_misses_of_a_host_file_is_closed_too() {
    needs!("landlock");
    let skill = without_namespaces();
    let file = skill.write("data/file", "old");
    // The skill's user owns the file, so that only the sandbox is in the way.
    for path in ["", "data"] {
        fs::set_permissions(skill.path(path), fs::Permissions::from_mode(0o755)).unwrap();
    }
    if has("root") {
        chown(&file, Some(NOBODY), Some(NOBODY)).unwrap();
    }
    let here = libc::AT_FDCWD;
    let before = fs::metadata(&file).unwrap();
    let tries = [
        format!("call {} {here} {file} 0600", libc::SYS_fchmodat),
        format!("call {} {here} {file} -1 -1 0", libc::SYS_fchownat),
        format!("call {} {here} {file} 0 0", libc::SYS_utimensat),
        format!("call {} {file} 0", libc::SYS_truncate),
        format!("call {} {here} {file} {}", libc::SYS_openat, libc::O_TRUNC),
        format!(
            "call {} {here} {file} {}",
            libc::SYS_openat,
            libc::O_TRUNC | 3
        ),
    ];
    let xattr = format!("call {} {file} user.a b 1 0", libc::SYS_setxattr);
    for words in tries.iter().chain([&xattr]) {
        skill.set_probe(words, "");
        for grants in [&[][..], &["--allow-read", "data"]] {
            assert_ne!(skill.exec(grants).errno(), 0, "{words}");
        }
    }
    let indirect = format!(
        "cd; ln -s {file} link; chmod 600 link; touch link; chmod 600 /proc/self/fd/3 3<{file}; ln {file} hard; :"
    );
    skill.lines(&indirect, &["--allow-read", "data"]);
    let after = fs::metadata(&file).unwrap();
    assert_eq!(
        (after.ctime(), after.ctime_nsec(), after.len()),
        (before.ctime(), before.ctime_nsec(), 3)
    );
    for words in &tries {
        assert_eq!(skill.outside(words)["errno"], 0, "{words}");
    }
}

#[test]
fn modes_and_times_can_be_set_in_scratch_space() {
    let script = "cd; mkdir d; : >d/a; chmod 751 d/a; touch -t 200102030405 d/a; ln -s a d/l; cp -a d $TMPDIR/e
        cd $TMPDIR/e; chown $(id -u) a; stat -c '%a %y' a | cut -c-20";
    assert_eq!(
        without_namespaces().lines(script, &[WEAK]),
        ["751 2001-02-03 04:05"]
    );
}

#[test]
fn without_namespaces_no_datagram_leaves() {
    let skill = without_namespaces();
    let listener = UdpSocket::bind("127.0.0.1:0").unwrap();
    let send = format!("send {}", listener.local_addr().unwrap().port());
    skill.set_probe(&send, "");
    let reply = skill.exec(&[WEAK]);
    assert_eq!(
        (reply.errno(), &reply.json["denied"][0]["kind"]),
        (libc::EACCES, &json!("host"))
    );
    listener.set_nonblocking(true).unwrap();
    assert!(listener.recv(&mut [0]).is_err());
    assert_eq!(skill.outside(&send)["errno"], 0);
    eventually(|| listener.recv(&mut [0]).is_ok());
}

#[test]
fn without_namespaces_no_other_process_of_its_user_can_be_touched() {
    let mut sleep = Command::new("sleep");
    if has("root") {
        sleep.uid(NOBODY).gid(NOBODY);
    }
    let mut bystander = sleep.arg("30").process_group(0).spawn().unwrap();
    let pid = bystander.id();
    // None of these system calls changes anything that matters.
    let tries = [
        format!("call {} {pid} 0", libc::SYS_kill),
        format!("call {} -{pid} 0", libc::SYS_kill),
        format!("call {} {pid} {pid} 0", libc::SYS_tgkill),
        format!("call {} 0 {pid} 19", libc::SYS_setpriority),
        format!("call {} {pid} 8 ????????", libc::SYS_sched_setaffinity),
        format!(
            "call {} {pid} {} 0 0",
            libc::SYS_prlimit64,
            libc::RLIMIT_CORE
        ),
    ];
    let mut errnos = Vec::new();
    for skill in [without_namespaces(), Fixture::empty().lacking(NEITHER)] {
        for words in &tries {
            skill.set_probe(words, "");
            errnos.push((
                words,
                skill.exec(&[WEAK]).errno(),
                skill.outside(words)["errno"].clone(),
            ));
        }
        // The skill can signal its own processes, but not init.
        let script = "sleep 20 & kill $! && echo own; kill -0 $PPID 2>/dev/null || echo 'not init'";
        assert_eq!(skill.lines(script, &[WEAK])[..2], ["own", "not init"]);
    }
    bystander.kill().and_then(|()| bystander.wait()).unwrap();
    for (words, inside, outside) in errnos {
        assert!(
            [libc::ESRCH, libc::EPERM].contains(&inside),
            "{words}: {inside}"
        );
        // Root may lack the right to change another user's limits.
        assert!(
            outside == 0 || (has("root") && Some(words) == tries.last()),
            "{words}: {outside}"
        );
    }
}

#[test]
fn the_timeout_ends_a_process_that_outruns_any_search() {
    let skill = without_namespaces();
    let log = skill.write("log", "");
    fs::set_permissions(skill.path(""), fs::Permissions::from_mode(0o755)).unwrap();
    fs::set_permissions(&log, fs::Permissions::from_mode(0o666)).unwrap();
    skill.set_probe(
        &format!("hop {log}"),
        "limits = { timeout = '1s', processes = 256 }",
    );
    skill
        .exec(&[WEAK, "--allow-write", "log"])
        .fails("TIMEOUT", "1s");
    let hops = || fs::metadata(&log).unwrap().len();
    let at_the_end = hops();
    std::thread::sleep(std::time::Duration::from_millis(200));
    assert!(at_the_end > 2 && hops() == at_the_end, "{at_the_end}");
}

#[test]
fn the_calls_folder_is_removed_whatever_it_holds() {
    let skill = without_namespaces();
    fs::create_dir(skill.path("tmp")).unwrap();
    fs::set_permissions(skill.path(""), fs::Permissions::from_mode(0o755)).unwrap();
    fs::set_permissions(skill.path("tmp"), fs::Permissions::from_mode(0o777)).unwrap();
    let exec = || {
        Reply::from(
            skill
                .exec_command(&[WEAK])
                .env("TMPDIR", skill.path("tmp"))
                .output()
                .unwrap(),
        )
    };
    skill.set(&["sh", "-c", "echo \\\"$HOME\\\""], "");
    assert_holds(exec().payload(), &[&skill.text_path("tmp")]);
    for (depth, code) in [(20, "success"), (5000, "DISK_LIMIT")] {
        skill.set_probe(&format!("nest {depth}"), "");
        assert_eq!(exec().code(), code);
        eventually(|| fs::read_dir(skill.path("tmp")).unwrap().count() == 0);
    }
}

#[test]
fn a_deleted_file_that_is_still_open_counts_against_the_disk() {
    let script = "cd; exec 3>a 4>b; rm a b; head -c 800000 /dev/zero >&3; head -c 800000 /dev/zero >&4; sleep 1; echo 1";
    let skill = Fixture::sh(script, "").lacking("namespaces");
    skill.exec(&[WEAK, "--disk", "2MB"]).payload();
    skill
        .exec(&[WEAK, "--disk", "1MB"])
        .fails("DISK_LIMIT", "1MB");
}

#[test]
fn in_and_out_have_their_names_at_every_level() {
    let manifest = r#"command = ['sh', '-c', 'cp "$1" "${2#--to=}"; cp "$0" "$3"; cat "$OWN"', '{{f}}', { each = 'args' }, '/out/c']
        env.OWN = '/skill/own'
        input.files = ['f']"#;
    let skill = Fixture::manifest(manifest).lacking("namespaces");
    skill.write("skill/own", "7");
    let reply = skill.call(
        json!({"f": {"name": "a", "text": "x"}, "args": ["/in/a", "--to=/out/b"]}),
        &[WEAK],
    );
    assert_eq!(
        (reply.payload(), reply.files()),
        (&json!(7), vec!["b", "c"])
    );
}

#[test]
fn roots_own_files_can_be_granted_and_the_result_says_how() {
    needs!("landlock", "root");
    let skill = without_namespaces();
    let granted = skill.write("data/granted", "1");
    let other = skill.write("other", "2");
    fs::set_permissions(&granted, fs::Permissions::from_mode(0o600)).unwrap();
    skill.set_probe(
        &format!("call {} 0 {granted} {}", libc::SYS_faccessat, libc::R_OK),
        "",
    );
    assert_eq!(skill.exec(&["--allow-read", "data"]).errno(), 0);
    skill.set(&["sh", "-c", &format!("cat {granted} {other}; :")], "");
    let reply = skill.exec(&["--allow-read", "data"]);
    assert_eq!(
        (reply.payload(), &reply.json["isolation"]["missing"]),
        (&json!(1), &json!(["file_modes"]))
    );
    skill
        .lacking(NEITHER)
        .exec(&["--allow-read", "data", WEAK])
        .fails("START_FAILED", "runs as nobody");
}

#[test]
fn root_that_cannot_change_its_user_runs_with_no_capability_and_says_so() {
    needs!("root");
    let skill = Fixture::command(
        &["grep", "^CapEff", "/proc/self/status"],
        "output.format = 'text'",
    );
    let reply = skill.lacking("namespaces,setuid").exec(&[WEAK]);
    assert_eq!(reply.text(), "CapEff:\t0000000000000000\n");
    assert_eq!(
        reply.json["isolation"]["missing"],
        json!(["unprivileged_user"])
    );
}

#[test]
fn without_a_listener_calls_are_still_refused_and_limits_still_hold() {
    for features in ["listener", "listener,namespaces"] {
        let skill = Fixture::empty().lacking(features);
        let exec = |words: &str| {
            skill.set_probe(words, "limits.memory = '32MiB'");
            skill.exec(&[WEAK])
        };
        let denied = exec(&format!("call {} 0xffffffff", libc::SYS_personality));
        assert_eq!(
            (denied.errno(), denied.json.get("denied")),
            (libc::EPERM, None)
        );
        assert_holds(&denied.json["isolation"]["missing"], &["seccomp_listener"]);
        exec(&format!("call {} -1 -1", libc::SYS_ptrace)).fails("SYSCALL_DENIED", "cannot name");
        exec("hold 20 4").fails("MEMORY_LIMIT", "32MiB");
    }
}

#[test]
fn without_a_proc_of_its_own_the_level_is_still_full() {
    needs!("namespaces", "root");
    let skill = Fixture::empty().lacking("proc");
    assert_eq!(
        skill.lines("echo /proc/[0-9]* $$; head -c 8 /proc/meminfo", &[]),
        ["/proc/[0-9]* 2", "MemTotal"]
    );
    skill.set_probe("hold 20 4", "");
    let isolation = &skill.exec(&[]).json["isolation"];
    assert_eq!(
        (&isolation["level"], &isolation["missing"]),
        (&json!("full"), &json!(["proc"]))
    );
    skill
        .exec(&["--memory", "48MiB"])
        .fails("MEMORY_LIMIT", "48MiB");
    skill.set_probe("spin 100 8", "");
    skill.exec(&["--cpu", "300ms"]).fails("CPU_LIMIT", "300ms");
}

#[test]
fn a_configured_cgroup_that_is_none_runs_nothing() {
    let skill = Fixture::sh("echo 1", "");
    skill.write(
        "home/config.toml",
        format!("cgroup = {:?}", skill.path("skill")),
    );
    skill
        .exec(&[])
        .fails("ISOLATION_UNAVAILABLE", "not in a cgroup v2");
    skill.write("home/config.toml", "\ncgrup = '/x'");
    skill
        .exec(&[])
        .fails("INVALID_CONFIG", "config.toml:2: unknown key \"cgrup\"");
}

#[test]
fn a_skill_cannot_lower_its_level_by_what_it_ships() {
    needs!("namespaces");
    let skill = Fixture::sh("echo 1", "output.cwd = true\nlimits.disk = '64KiB'");
    // Mirroring these files fills the sandbox's root file system.
    for number in 0..450 {
        skill.write(&format!("skill/{number:0150}"), "");
    }
    skill.exec(&[]).fails("START_FAILED", "in the sandbox");
}

#[test]
fn clearing_a_calls_folder_follows_no_link_that_was_put_in_its_place() {
    let skill = without_namespaces();
    let victim = skill.write("victim/file", "");
    skill.set(&["sleep", "20"], "");
    host(&skill.path(""), "mkdir tmp; chmod -R a+rwX .");
    let mut call = skill
        .exec_command(&[WEAK])
        .env("TMPDIR", skill.path("tmp"))
        .spawn()
        .unwrap();
    eventually(|| host(&skill.path("tmp"), "find . -name context.json").contains("context"));
    host(
        &skill.path("tmp"),
        "cd sandbox-*; mv call moved; ln -s ../../victim call",
    );
    call.kill().and_then(|()| call.wait()).unwrap();
    eventually(|| fs::read_dir(skill.path("tmp")).unwrap().count() == 0);
    assert!(fs::exists(victim).unwrap());
}
