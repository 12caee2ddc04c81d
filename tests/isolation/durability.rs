//! The store on a full disk, which the test mounts in a user namespace.

use std::process::Command;

use crate::support::gateway::schedule;
use crate::support::http::Served;
use crate::support::{BINARY, Fixture, assert_holds, eventually, needs};

#[test]
fn a_full_disk_is_a_clear_error_and_loses_nothing() {
    needs!("namespaces");
    let place = Fixture::empty();
    place.version("1.0.0", "echo >>$RUNS; echo 1", "");
    let script = r#"mkdir home; mount -t tmpfs -o size=2m none home
        "$0" publish ./skill --allow-write shared; "$0" exec test.skill --idempotency-key k
        "$0" audit export >before; head -c 2m /dev/zero >home/filler
        "$0" exec test.skill; echo exec $?; sed -i s/1.0.0/1.1.0/ skill/skill.toml
        head -c 2m /dev/zero >>home/filler; "$0" publish ./skill; echo publish $?
        rm home/filler; "$0" audit verify; "$0" audit export | head -2 | cmp - before && "$0" exec test.skill --idempotency-key k"#;
    let mut unshare = Command::new("unshare");
    let unshare = unshare
        .args(["-Urm", "sh", "-c", script, BINARY])
        .env("SANDBOX_HOME", place.path("home"));
    let output = crate::support::feed(unshare.current_dir(place.path("")), b"");
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_holds(
        &said,
        &[
            "disk is full",
            "exec 3\n",
            "publish 3\n",
            "is intact",
            "\"deduplicated\":true",
        ],
    );
    assert_eq!(place.runs().len(), 1, "{said}");
}

#[test]
fn a_server_goes_on_for_good_on_a_partition_of_four_megabytes() {
    needs!("namespaces", "sqlite");
    let place = Fixture::empty();
    // Each call leaves 8 KiB of log in the audit log, and 8 kB for an output that is never there.
    place.version("1.0.0", "printf %8000d 1 >&2; printf '\"%8000d\"' 1", "");
    let ticks = schedule("a", "every = '10ms'\nrecord = 'all'\nto = ['up']");
    place.write(
        "config.toml",
        format!("{ticks}[outputs.up]\nfile = '/absent/log'"),
    );
    let script = r#"mkdir home; mount -t tmpfs -o size=4m none home; cp config.toml home
        "$0" publish ./skill >&2; exec "$0" serve --listen 0 --no-auth"#;
    let mut unshare = Command::new("unshare");
    unshare
        .args(["-Urm", "sh", "-ec", script, BINARY])
        .env("SANDBOX_HOME", place.path("home"));
    let server = Served::start(
        unshare.current_dir(place.path("")),
        &place.path("serve.log"),
    );
    let wal = format!(
        "/proc/{}/root{}",
        server.child.id(),
        place.text_path("home/state.db-wal")
    );
    for calls in (50..=600).step_by(50) {
        eventually(|| server.logged("call").len() >= calls);
        assert!(std::fs::metadata(&wal).unwrap().len() < 512 << 10);
    }
    let failed = Vec::from_iter(
        server
            .logged("call")
            .into_iter()
            .filter(|call| call["status"] != "success" || call.get("warnings").is_some()),
    );
    assert_eq!(failed.first(), None);
    assert_eq!(server.logged("outbox").first(), None);
    assert!(!server.logged("messages_dropped").is_empty());
}
