//! The store on a full disk, which the test mounts in a user namespace.

use std::process::Command;

use crate::support::{BINARY, Fixture, assert_holds, needs};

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
