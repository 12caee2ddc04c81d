//! What a published skill can read and keep.

use crate::support::registry::ID;
use crate::support::{Fixture, host, needs};

#[test]
fn a_published_version_is_a_copy_that_keeps_its_grants() {
    needs!("namespaces_or_landlock");
    let place = Fixture::empty();
    let data = place.write("data/n", "7");
    place.write("p.toml", "extends = 'default'\nlimits.timeout = '7s'");
    place.install("skill/main", format!("#!/bin/sh\necho \"[$(cat {data}), $(cat \"$SKILL_CONTEXT\"), $(touch new 2>/dev/null; echo $?)]\"").as_bytes());
    place.publish(
        "1.0.0",
        "./main",
        "",
        &["--allow-read", "data", "--policy", "p.toml"],
    );
    host(&place.path(""), "rm -r skill p.toml");

    let reply = crate::support::Reply::from(
        place
            .sandbox(&["exec", "test:skill"])
            .current_dir("/")
            .output()
            .unwrap(),
    );
    let payload = reply.payload();
    assert_eq!(
        [&payload[0], &payload[1]["timeout_ms"], &payload[2]],
        [7, 7000, 1]
    );
    place.write(
        "home/config.toml",
        "[skills.'test.skill']\nlimits.timeout = '8s'",
    );
    assert_eq!(place.dispatch(ID, &[]).payload()[1]["timeout_ms"], 8000);
    assert_eq!(
        place.dispatch(ID, &["--timeout", "9s"]).payload()[1]["timeout_ms"],
        9000
    );
    place.write(
        "home/config.toml",
        "[skills.'test.skill']\nallow_read = ['data']",
    );
    place
        .dispatch(ID, &[])
        .fails("INVALID_CONFIG", "must be an absolute path");
}

#[test]
fn publishing_follows_no_symlink_and_runs_nothing() {
    needs!("namespaces_or_landlock");
    let place = Fixture::empty();
    place.write("outside/file", "the-hosts-own");
    place.write("skill/lib/n", "5");
    host(
        &place.path("skill"),
        r#"ln -s "$PWD/../outside/file" file; ln -s ../outside folder; ln -s loop loop; ln -s lib/n near"#,
    );
    place.publish(
        "1.0.0",
        "echo ran >>$RUNS; cat file folder/file near 2>/dev/null; :",
        "",
        &[],
    );
    assert_eq!(
        (
            place.runs().len(),
            host(&place.path("home"), "grep -rl the-hosts-own . || :")
        ),
        (0, "".into())
    );
    assert_eq!(place.dispatch(ID, &[]).payload(), 5);
    place.says(&["remove", ID, "--all"], 0);
    assert!(place.path("outside/file").exists());
}

#[test]
fn kept_state_goes_from_version_to_version_and_not_to_a_stranger() {
    let place = Fixture::empty();
    let count = r#"echo >>"$SKILL_STATE/n"; wc -l <"$SKILL_STATE/n""#;
    for (version, calls) in [("1.0.0", 1), ("1.1.0", 2)] {
        place.publish(version, count, "", &["--allow-state", "--promote"]);
        assert_eq!(place.dispatch(ID, &[]).payload(), calls);
    }
    assert_eq!(place.exec(&["--allow-state"]).payload(), 1);
    place.says(&["remove", ID, "--all"], 0);
    place.publish("1.1.0", count, "", &["--allow-state"]);
    assert_eq!(place.dispatch(ID, &[]).payload(), 1);
}
