//! `sandbox add`: what it finds, and what it says.

mod grants;
mod hostile;
mod locks;
mod updates;

use serde_json::json;

use crate::support::registry::each;
use crate::support::{Fixture, assert_holds, host};

#[test]
fn every_skill_of_a_source_is_added_and_a_bad_one_does_not_stop_the_rest() {
    let place = Fixture::with_demo("echo hello");
    place.agent_skill(
        ".agents/skills/notes",
        "Meeting Notes",
        &[("references/style.md", "Be brief.")],
    );
    place.agent_skill("demo/inner", "inner", &[]);
    place.write("source/broken/SKILL.md", "No front matter.");
    place.write(
        "source/tool/skill.toml",
        "id = 'own.tool'\nversion = '1.3.0'\ncommand = ['echo', '7']",
    );
    place.write(
        "source/tool/steps/a.skill.toml",
        "id = 'step'\ncommand = ['true']",
    );
    host(
        &place.path("source"),
        "mkdir .codex; ln -s ../demo .codex/demo; cp -r demo copy; rm -r copy/inner; cp -r demo/inner copy",
    );
    let before = host(&place.path("source"), "find . | sort");

    let said = place.says(&["add", "source"], 1);
    assert_holds(
        &said,
        &[
            "Added demo@1.0.0; scripts: say",
            "Added own.tool@1.3.0",
            "It came with its own manifest, skill.toml, which runs: echo 7",
            "left out ./broken: broken/SKILL.md does not begin with front matter",
            "Skills: 4 added, 1 left out.",
        ],
    );
    assert!(!said.contains("symlink"), "{said}");
    assert_eq!(
        place.listed(),
        json!(["demo", "inner", "meeting-notes", "own.tool"])
    );
    assert_eq!(host(&place.path("source"), "find . | sort"), before);

    assert_eq!(place.dispatch("demo.say", &[]).text(), "hello\n");
    assert_holds(
        place.dispatch("meeting-notes", &[]).text(),
        &["How to use Meeting Notes."],
    );
    assert_eq!(place.dispatch("own.tool", &[]).payload(), 7);
    place.dispatch("demo.sya", &[]).fails(
        "SKILL_NOT_FOUND",
        "demo@1.0.0 has no script \"sya\"; did you mean \"say\"?",
    );
    assert_holds(
        place.says(&["add", "source"], 1),
        &["Skills: 4 up to date, 1 left out."],
    );
}

#[test]
fn the_registrys_commands_know_an_added_skill() {
    let place = Fixture::with_demo("# Greets a penguin.\necho hello");
    place.says(&["add", "source/demo/SKILL.md"], 0);
    assert_eq!(
        place.json(&["show", "demo"])["scripts"],
        json!(["demo.say"])
    );
    assert_holds(
        place.prints(&["show", "demo.say@1"]),
        &["Greets a penguin.", &place.text_path("source/demo")],
    );
    assert_eq!(place.finds("penguin", &[]), json!(["demo"]));
    place.dispatch("demo.say", &[]).payload();
    let records = place.audit(&[]);
    assert_eq!(each(&records, "skill_id"), json!(["demo", "demo.say"]));
    assert_eq!(
        records[0]["details"]["source"],
        place.text_path("source/demo")
    );
    place.says(&["verify"], 0);

    place.says(&["remove", "demo", "--all"], 0);
    assert_eq!(place.dispatch("demo.say", &[]).code(), "SKILL_NOT_FOUND");
    assert_eq!(
        host(&place.path("home"), "find registry downloads -mindepth 1"),
        ""
    );
}

#[test]
fn skills_are_chosen_by_name_or_by_path() {
    let place = Fixture::with_demo("true");
    place.agent_skill("a/status", "status", &[("a", "")]);
    place.agent_skill("b/status", "status", &[("b", "")]);
    assert_holds(
        place.says(&["add", "source", "--skill", "dmeo"], 1),
        &["did you mean \"demo\"?"],
    );
    assert_holds(
        place.says(&["add", "source", "--path", "c"], 1),
        &["no folder \"c\""],
    );
    assert_eq!(place.listed(), json!([]));

    let said = place.says(&["add", "source", "--skill", "status"], 1);
    let advice = said
        .lines()
        .find_map(|line| line.split_once(": sandbox "))
        .unwrap()
        .1;
    place.says(&Vec::from_iter(advice.replace("WORD", "b").split(' ')), 0);
    assert_eq!(place.listed(), json!(["b.status", "status"]));
    assert_holds(
        place.says(&["update"], 0),
        &["Skills: 2 up to date.", "not added: demo"],
    );
}

#[test]
fn it_ends_with_what_each_skill_seems_to_need_and_that_line_grants_it() {
    let mut place = Fixture::with_demo(
        r#"echo "${#DEMO_API_KEY}"; true || curl https://api.demo.io/v1; command -v absent-tool || :"#,
    );
    place.env.insert("DEMO_API_KEY", "0123456789".into());
    let said = place.says(&["add", "source"], 0);
    assert_holds(
        &said,
        &[
            "demo seems to need the variables DEMO_API_KEY; the hosts api.demo.io:443; the programs absent-tool (not installed).",
        ],
    );
    assert_eq!(place.dispatch("demo.say", &[]).text(), "0\n");

    let line = said
        .lines()
        .find_map(|line| line.strip_prefix("  sandbox "))
        .unwrap();
    assert_eq!(
        line,
        "grant demo --allow-host api.demo.io:443 --allow-secret DEMO_API_KEY"
    );
    place.says(&Vec::from_iter(line.split(' ')), 0);
    place.says(
        &[
            "grant",
            "demo",
            "--revoke",
            "--allow-host",
            "api.demo.io:443",
        ],
        0,
    );
    assert_eq!(place.dispatch("demo.say", &[]).text(), "10\n");
}

#[test]
#[ignore = "needs git"]
fn a_repository_is_pinned_and_fetched_by_its_short_name_at_any_reference() {
    let mut place = Fixture::with_demo("echo one");
    let first = place.commit();
    place.git("git tag -a v1 -m v1");
    place.agent_skill("demo", "demo", &[("scripts/say.sh", "echo two")]);
    let second = place.commit();
    let mirror = format!(
        "[url {:?}]\ninsteadOf = https://github.com/acme/skills",
        place.source_url()
    );
    place
        .env
        .insert("GIT_CONFIG_GLOBAL", place.write("gitconfig", mirror));

    for (source, commit, answer) in [
        ("acme/skills", &second, "two\n"),
        ("acme/skills/demo#v1", &first, "one\n"),
        (
            "https://github.com/acme/skills/tree/main/demo",
            &second,
            "two\n",
        ),
        (&format!("acme/skills#{first}"), &first, "one\n"),
    ] {
        place.says(&["add", source, "--yes"], 0);
        assert_eq!(&place.json(&["show", "demo"])["commit"], commit);
        assert_eq!(place.dispatch("demo.say", &[]).text(), answer);
    }
    assert_eq!(
        place.json(&["show", "demo"])["versions"],
        json!(["1.0.0", "2.0.0"])
    );
    assert_holds(place.says(&["update"], 0), &["demo@2.0.0 is up to date"]);
    assert_holds(
        place.says(&["add", "acme/skills#absent"], 1),
        &["cannot fetch", "absent"],
    );
}
