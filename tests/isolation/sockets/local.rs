//! What a call's processes share among themselves and not with the host: Unix sockets, shared memory and `/proc`.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;

use nix::libc;

use super::python;
use crate::support::{Fixture, host, needs};

#[test]
fn a_calls_processes_share_sockets_and_semaphores_and_read_their_own_proc() {
    let skill = Fixture::probe("together", "");
    skill.write("data/file", "");
    for flags in [&[][..], &["--allow-read", "data"]] {
        let reply = skill.exec(flags);
        assert_eq!((reply.errno(), reply.json.get("denied")), (0, None));
    }
}

#[test]
fn a_socket_file_that_is_moved_out_of_a_grant_still_cannot_be_reached() {
    needs!("namespaces_or_landlock");
    let skill = Fixture::probe("echo", "");
    let path = skill
        .write("data/run/.keep", "")
        .replace(".keep", "service");
    let service = UnixListener::bind(&path).unwrap();
    service.set_nonblocking(true).unwrap();
    host(&skill.path(""), "chmod -R a+rwX .");
    let data = skill.text_path("data");
    let script = format!(
        "ln -s {path} $TMPDIR/link; ./probe connect $TMPDIR/link; echo; mv {data}/run {data}/own; ./probe connect {data}/own/service"
    );
    let tries = skill.lines(&script, &["--allow-write", "data"]);
    assert_eq!(tries, vec![format!("{{\"errno\": {}}}", libc::EACCES); 2]);
    assert!(service.accept().is_err());
    assert_eq!(
        skill.outside(&format!("connect {data}/own/service"))["errno"],
        0
    );
}

#[test]
fn the_hosts_shared_memory_and_processes_stay_out_of_reach() {
    needs!("namespaces_or_landlock");
    let mut theirs = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    theirs.write_all(b"host").unwrap();
    fs::set_permissions(&theirs, fs::Permissions::from_mode(0o666)).unwrap();
    let shared = theirs.path().display();
    let pid = std::process::id();
    let read = format!(
        "for file in {shared} /dev/shm/..{} /proc/{pid}/cmdline /proc/self/../{pid}/cmdline /proc/self/task/{pid}/cmdline
        do head -c 1 $file >/dev/null 2>&1 && echo $file; done; :",
        &shared.to_string()["/dev".len()..]
    );
    assert_eq!(host("/".as_ref(), &read).lines().count(), 4);
    let script = format!("{read}; echo own >{shared}; cat {shared}; unlink {shared}");
    assert_eq!(Fixture::empty().lines(&script, &[]), ["own"]);
    assert_eq!(fs::read(&theirs).unwrap(), b"host");
    // The shell, and the subshell that `lines` adds.
    assert_eq!(
        Fixture::empty().lines("set -- /proc/[0-9]*; echo $#", &[]),
        ["2"]
    );
}

#[test]
fn a_shell_finds_its_files_while_its_children_end() {
    let script = "cd; : >f; n=0; while [ $((n += 1)) -le 150 ]; do /bin/true & for x in $HOME/f*; do [ -e $x ] || echo lost; done; done; wait";
    let skill = Fixture::empty().lacking("namespaces");
    assert_eq!(
        skill.lines(script, &["--allow-weak-isolation", "--processes", "256"]),
        [""; 0]
    );
}

#[test]
#[ignore = "needs python3"]
fn pythons_pools_and_local_sockets_work_beside_a_granted_folder() {
    for function in [
        "among_themselves",
        "many",
        "pools",
        "large_stack",
        "own_proc",
    ] {
        let skill = python(&[function]);
        skill.write("data/file", "");
        let reply = skill.exec(&["--allow-read", "data"]);
        assert_eq!(
            (reply.text(), reply.json.get("denied")),
            ("", None),
            "{function}"
        );
    }
}
