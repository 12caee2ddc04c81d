//! `sandbox lock` and `sandbox sync`.

use serde_json::json;

use crate::support::server::{Server, response};
use crate::support::{Fixture, assert_holds, host};

fn lock(place: &Fixture) -> String {
    place.write("skills.lock", place.prints(&["lock"]))
}

#[test]
#[ignore = "needs git"]
fn sync_gives_another_machine_the_locked_commit_and_no_grant() {
    let place = Fixture::with_demo("echo one");
    place.commit();
    place.says(&["add", &place.source_url(), "--allow-env", "HOME"], 0);
    let file = lock(&place);
    place.write("source/demo/scripts/say.sh", "echo two");
    place.commit();

    let other = Fixture::empty();
    assert_eq!(
        other.says(&["sync", &file, "--check"], 1),
        "demo is not added\n"
    );
    other.says(&["sync", &file], 0);
    assert_eq!(other.dispatch("demo.say", &[]).text(), "one\n");
    assert_eq!(other.json(&["show", "demo"])["grants"], json!([]));
    assert_eq!(other.prints(&["lock"]), place.prints(&["lock"]));
    other.says(&["sync", &file, "--check"], 0);

    other.says(&["update", "--yes"], 0);
    assert_eq!(
        other.says(&["sync", &file, "--check"], 1),
        "demo has other files\n"
    );
    other.says(&["sync", &file], 0);
    assert_eq!(other.dispatch("demo.say", &[]).text(), "one\n");
}

#[test]
fn a_projects_own_skills_are_found_beside_its_lock_file_and_must_be_unchanged() {
    let place = Fixture::with_demo("echo one");
    place.says(&["add", "source"], 0);
    lock(&place);
    let other = Fixture::empty();
    host(
        &place.path(""),
        &format!("cp -r source skills.lock {}", other.text_path("skill")),
    );
    other.write("skill/source/demo/extra", "");
    assert_holds(
        other.says(&["sync", "skill/skills.lock"], 1),
        &["are not those that were locked"],
    );
    assert_eq!(other.listed(), json!([]));
    host(&other.path("skill"), "rm source/demo/extra");
    other.says(&["sync", "skill/skills.lock"], 0);
    assert_eq!(
        other.json(&["show", "demo"])["source"],
        other.text_path("skill/source")
    );
}

#[test]
fn a_skill_that_the_lock_file_lacks_is_set_aside_with_its_grants() {
    let place = Fixture::with_demo("echo one");
    place.publish("1.0.0", "echo 1", "", &[]);
    let without = place.write("without.lock", place.prints(&["lock"]));
    place.says(&["add", "source", "--allow-env", "HOME"], 0);
    let with = lock(&place);

    assert_eq!(
        place.says(&["sync", &without, "--check"], 1),
        "demo is not in the lock file\n"
    );
    assert_holds(place.says(&["sync", &without], 0), &["Deprecated demo"]);
    assert_eq!(place.listed(), json!(["test.skill"]));
    assert_eq!(place.dispatch("demo.say", &[]).code(), "SKILL_NOT_FOUND");
    place.says(&["sync", &without, "--check"], 0);

    place.says(&["sync", &with], 0);
    assert_eq!(place.dispatch("demo.say", &[]).text(), "one\n");
    assert_eq!(
        place.json(&["show", "demo"])["grants"],
        json!(["--allow-env HOME"])
    );
}

#[test]
fn a_lock_file_does_not_bring_other_code_into_a_skills_grants_unasked() {
    let place = Fixture::with_demo("echo one");
    place.says(&["add", "source"], 0);
    place.write("source/demo/scripts/say.sh", "echo two");
    place.says(&["update", "--yes"], 0);
    let file = lock(&place);
    place.says(&["rollback", "demo"], 0);
    place.says(&["grant", "demo", "--allow-env", "HOME"], 0);
    assert_holds(
        place.says(&["sync", &file], 1),
        &["modified  scripts/say.sh", "--yes"],
    );
    assert_eq!(place.dispatch("demo.say", &[]).text(), "one\n");
    place.says(&["sync", &file, "--yes"], 0);
    assert_eq!(place.dispatch("demo.say", &[]).text(), "two\n");
}

#[test]
fn a_bad_lock_file_is_named_and_changes_nothing() {
    let place = Fixture::with_demo("true");
    place.says(&["add", "source"], 0);
    let good = place.prints(&["lock"]);
    let with_source = |source: &str| good.replace("\"./source\"", source);
    for (text, words) in [
        (String::new(), "the key \"version\" is missing"),
        (
            good.replace("version = 1", "version = 2"),
            "has the format 2",
        ),
        (good.replace("digest", "digets"), "did you mean \"digest\"?"),
        (
            good.replace("path = \"", "path = \"../"),
            "not a path within the source",
        ),
        (
            format!("{good}\npackages = 'a'"),
            "there is no [packages.\"a\"]",
        ),
        (format!("{good}\nallow_env = ['HOME']"), "unknown key"),
        (with_source("'ext::true'"), "is not a source"),
        (with_source("'file:///absent'"), "\"commit\" is missing"),
        (
            with_source("'file:///absent'\ncommit = 'main'"),
            "is not a commit",
        ),
    ] {
        assert_holds(
            place.says(&["sync", &place.write("bad.lock", text)], 2),
            &["bad.lock", words],
        );
    }
    assert_eq!(place.listed(), json!(["demo"]));
    let saved_on_windows = place.write(
        "crlf.lock",
        format!("\u{feff}{}", good.replace('\n', "\r\n")),
    );
    place.says(&["sync", &saved_on_windows, "--check"], 0);
}

#[test]
fn packages_that_could_not_be_installed_stay_known_to_be_missing() {
    let mut place = Fixture::with_demo("true");
    let index = Server::new(|_| response("403 Forbidden", ""));
    place
        .env
        .insert("npm_config_registry", format!("http://{}", index.address()));
    place.env.insert("HOME", place.text_path(""));
    let added = place.says(&["add", "source", "--with", "npm:mistyped"], 1);
    assert_holds(
        added,
        &[
            "Its packages were not installed",
            "1 added, 1 without packages",
        ],
    );
    let file = lock(&place);
    place.says(&["remove", "demo", "--all"], 0);
    assert_holds(
        place.says(&["sync", &file], 1),
        &["the lock file has none of them"],
    );
    assert_holds(
        place.says(&["update"], 1),
        &["Its packages were not installed"],
    );

    assert_holds(
        place.says(&["update", "demo", "--without", "other"], 1),
        &["is not one of: npm:mistyped"],
    );
    place.says(&["update", "demo", "--without", "npm:mistyped"], 0);
    assert!(!place.prints(&["lock"]).contains("mistyped"));
}
