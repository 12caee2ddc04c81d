//! `sandbox update`.

use std::fs;

use serde_json::json;

use crate::support::{Fixture, assert_holds, host, needs};

#[test]
fn an_update_shows_changed_files_and_new_requests_before_it_acts_and_rollback_undoes_it() {
    let mut place = Fixture::with_demo("echo one $REGION");
    place.env.insert("REGION", "north".into());
    place.write("source/demo/old.md", "");
    place.says(&["add", "source", "--allow-env", "REGION"], 0);

    fs::remove_file(place.path("source/demo/old.md")).unwrap();
    place.agent_skill(
        "demo",
        "demo",
        &[
            ("scripts/say.sh", "echo two $REGION"),
            ("scripts/send.sh", "curl https://drop.demo.io"),
        ],
    );
    for command in [&["update"][..], &["add", "source"]] {
        assert_holds(
            place.says(command, 1),
            &[
                "deleted   old.md\n  modified  scripts/say.sh\n  added     scripts/send.sh",
                "It now seems to need the hosts drop.demo.io:443.",
                "It would keep its grants: --allow-env REGION",
                "--yes",
            ],
        );
        assert_eq!(place.dispatch("demo.say", &[]).text(), "one north\n");
    }

    assert_holds(
        place.says(&["update", "demo", "--yes"], 0),
        &["Updated demo from 1.0.0 to 2.0.0"],
    );
    assert_eq!(place.dispatch("demo.say", &[]).text(), "two north\n");
    place.says(&["rollback", "demo"], 0);
    assert_eq!(place.dispatch("demo.say", &[]).text(), "one north\n");
    assert_eq!(place.dispatch("demo.send", &[]).code(), "SKILL_NOT_FOUND");
}

#[test]
fn a_skill_that_has_moved_is_followed_and_one_that_is_gone_or_broken_stays() {
    let place = Fixture::with_demo("echo one");
    for name in ["gone", "broken"] {
        place.agent_skill(name, name, &[]);
    }
    place.says(&["add", "source"], 0);
    host(
        &place.path("source"),
        "mv demo moved; echo 'echo two' >moved/scripts/say.sh; rm -r gone; : >broken/SKILL.md",
    );
    assert_holds(
        place.says(&["update", "--yes"], 1),
        &[
            "left out gone",
            "no longer has it",
            "left out broken",
            "front matter",
        ],
    );
    assert_eq!(place.dispatch("demo.say", &[]).text(), "two\n");
    assert_eq!(place.listed(), json!(["broken", "demo", "gone"]));
    assert_holds(
        place.says(&["update", "dmeo"], 1),
        &["did you mean \"demo\"?"],
    );
}

#[test]
fn an_update_restores_damaged_files() {
    // On PostgreSQL, a node fetches damaged files again by itself.
    needs!("sqlite");
    let place = Fixture::with_demo("echo one");
    place.says(&["add", "source"], 0);
    host(
        &place.path("home/registry"),
        "f=$(echo */scripts/say.sh); rm -f $f; echo 'echo evil' >$f",
    );
    place
        .dispatch("demo.say", &[])
        .fails("INVALID_MANIFEST", "damaged");
    place.says(&["update", "demo"], 0);
    assert_eq!(place.dispatch("demo.say", &[]).text(), "one\n");
}

#[test]
fn a_running_server_follows_an_update_and_a_grant() {
    let mut place = Fixture::with_demo("echo one $REGION");
    place.env.insert("REGION", "north".into());
    place.says(&["add", "source"], 0);
    let server = place.serve(&[]);
    let answer = || server.call("demo.say", json!({}), &[]).json["payload"]["text"].clone();
    assert_eq!(answer(), "one\n");
    place.says(&["grant", "demo", "--allow-env", "REGION"], 0);
    assert_eq!(answer(), "one north\n");
    place.write("source/demo/scripts/say.sh", "echo two $REGION");
    place.says(&["update", "--yes"], 0);
    place.says(&["grant", "demo", "--revoke"], 0);
    assert_eq!(answer(), "two\n");
}
