//! `publish`: what is stored, and what is refused.

mod damage;

use std::fs::{self, File};
use std::io::{BufRead, BufReader};

use serde_json::json;

use crate::support::registry::ID;
use crate::support::{Fixture, Reply, assert_holds, eventually, host};

const PUBLISH: [&str; 4] = ["publish", "./skill", "--allow-write", "shared"];

#[test]
fn a_version_never_changes() {
    let place = Fixture::with_versions(&["1.0.0"]);
    host(
        &place.path("skill"),
        "touch skill.toml; mkdir .git; echo new >.git/HEAD",
    );
    assert_holds(place.says(&PUBLISH, 0), &["Already published"]);
    place.dispatch(ID, &[]).payload();
    assert_holds(
        place.says(&["publish", "./skill"], 2),
        &["other grants", "--force"],
    );
    place.write("skill/more", "");
    assert_holds(
        place.says(&[&PUBLISH[..], &["--force"]].concat(), 2),
        &["other content"],
    );
    assert_eq!(place.audit(&["--kind", "publish"]).len(), 1);
    assert_eq!(
        fs::read_dir(place.path("home/registry")).unwrap().count(),
        1
    );
}

#[test]
fn a_new_version_shows_what_more_it_asks_for_and_inherits_no_grant() {
    let place = Fixture::empty();
    place.publish(
        "1.0.0",
        "echo 1",
        "needs.env = ['A']",
        &["--allow-env", "A", "--permission", "pay"],
    );
    place.version(
        "1.1.0",
        "echo 1",
        "needs.env = ['A', 'B']\nlimits.memory = '1GiB'",
    );
    let more = "Beyond 1.0.0, it asks to see your variables B; have memory = 1GiB.";
    assert_holds(
        place.says(&PUBLISH, 2),
        &["--allow-env A --allow-env B", more],
    );
    assert_holds(
        place.says(
            &["publish", "./skill", "--allow-env", "A", "--allow-env", "B"],
            0,
        ),
        &[more],
    );
    assert_eq!(
        place.json(&["show", "test.skill@1.1.0"])["permissions"],
        json!(["pay"])
    );
    place.publish("1.2.0", "echo 1", "", &["--afresh"]);
    assert_eq!(
        place.json(&["show", "test.skill@1.2.0"])["permissions"],
        json!([])
    );
}

#[test]
fn a_new_version_says_if_its_policy_is_another() {
    let place = Fixture::empty();
    place.publish("1.0.0", "echo 1", "", &["--policy", "edge"]);
    let said = place.publish("1.1.0", "echo 2", "", &[]);
    assert!(
        said.contains("Its policy is default, where that of 1.0.0 is edge."),
        "{said}"
    );

    place.configure("[skills.'test.skill']\npolicy = 'edge'");
    let said = place.publish("1.2.0", "echo 3", "", &[]);
    assert!(!said.contains("Its policy"), "{said}");
}

#[test]
fn a_version_that_would_break_callers_is_refused_unless_forced_or_major() {
    let schemas = |input: &str, output: &str| {
        format!("input.schema = {{ {input} }}\noutput.schema = {{ properties = {{ {output} }} }}")
    };
    let city = "properties.city.type = ['string', 'null']";
    let both = "a = {}, b = {}";
    let place = Fixture::empty();
    place.write("skill/tests.toml", "[[case]]\nname = 'north'\ninput.city = 'Oslo'\n[[case]]\ninput.city = 1\ncode = 'INVALID_INPUT'");
    place.publish("1.0.0", "echo {}", &schemas(city, both), &[]);
    let changes = [
        (
            schemas(&format!("{city}, required = ['day']"), both),
            "\"day\" is newly required",
        ),
        (
            schemas("properties.city.type = 'string'", both),
            "\"city\" can no longer be of the type null",
        ),
        (schemas(city, "a = {}"), "\"b\" is dropped"),
        (
            schemas(&format!("{city}, not.properties.city.const = 'Oslo'"), both),
            "the test \"north\" is refused",
        ),
    ];
    for (rest, words) in &changes {
        place.version("1.1.0", "echo {}", rest);
        assert_holds(
            place.says(&PUBLISH, 2),
            &["BREAKING_CHANGE", words, "2.0.0"],
        );
    }
    assert_eq!(place.json(&["show", ID])["versions"], json!(["1.0.0"]));
    place.publish(
        "1.0.1",
        "echo {}",
        &schemas(
            &format!("{city}, properties.day.default = 1, required = ['day']"),
            "a = {}, b = {}, c = {}",
        ),
        &[],
    );
    place.publish("2.0.0", "echo {}", &changes[0].0, &[]);
    assert_holds(
        place.publish("1.1.0", "echo {}", &changes[2].0, &["--force"]),
        &["It breaks callers"],
    );
}

#[test]
fn a_special_file_or_an_enormous_folder_is_refused_and_leaves_nothing() {
    let place = Fixture::empty();
    place.version("1.0.0", "echo 1", "");
    host(&place.path("skill"), "mkfifo pipe");
    assert_holds(place.says(&PUBLISH, 2), &["\"pipe\" is not a file"]);
    fs::remove_file(place.path("skill/pipe")).unwrap();
    File::create(place.path("skill/sparse"))
        .unwrap()
        .set_len(257 << 20)
        .unwrap();
    assert_holds(place.says(&PUBLISH, 2), &["more than 256MiB"]);
    fs::remove_file(place.path("skill/sparse")).unwrap();
    for number in 0..20_000 {
        fs::hard_link(
            place.path("skill/skill.toml"),
            place.path(&format!("skill/{number}")),
        )
        .unwrap();
    }
    assert_holds(place.says(&PUBLISH, 2), &["more than 20000 files"]);
    assert_eq!(
        (
            place.json(&["list"]),
            fs::read_dir(place.path("home/registry")).unwrap().count()
        ),
        (json!([]), 0)
    );
}

#[test]
fn the_sandboxs_own_folder_is_not_published_with_the_skill_around_it() {
    let place = Fixture::empty();
    place.write(
        "skill.toml",
        "id = 'a'\ncommand = ['sh', '-c', 'ls']\noutput.format = 'text'",
    );
    place.write("home/config.toml", "");
    place.says(&["publish", "."], 0);
    assert_eq!(place.dispatch("a", &[]).text(), "skill\nskill.toml\n");
}

#[test]
fn check_and_test_take_an_id() {
    let place = Fixture::empty();
    place.write("skill/tests.toml", "[[case]]\npayload = 1");
    place.publish(
        "1.0.0",
        "echo 1",
        "needs.env = ['A']",
        &["--allow-env", "A"],
    );
    assert_holds(place.says(&["test", ID], 0), &["1 passed"]);
    assert!(!place.says(&["check", ID], 0).contains("will not run"));
}

#[test]
fn removing_a_version_refuses_new_calls_and_lets_a_running_one_finish() {
    let place = Fixture::empty();
    place.write("skill/answer", "1");
    let script = "echo >>$RUNS; while test -e $RUNS.shut; do sleep 0.02; done; cat answer";
    place.publish("1.0.0", script, "", &["--timeout", "30s"]);
    let shut = place.write("shared/runs.shut", "");
    let call = place.start(ID, &[]);
    eventually(|| !place.runs().is_empty());
    let mut remove = place.sandbox(&["remove", ID, "--all"]).spawn().unwrap();
    let mut said = String::new();
    BufReader::new(remove.stderr.take().unwrap())
        .read_line(&mut said)
        .unwrap();
    assert_holds(said, &["running calls"]);
    place.dispatch(ID, &[]).fails("SKILL_NOT_FOUND", "");

    fs::remove_file(shut).unwrap();
    assert_eq!(Reply::from(call).payload(), 1);
    assert!(remove.wait().unwrap().success());
    assert_eq!(host(&place.path("home/registry"), "ls"), "");
}
