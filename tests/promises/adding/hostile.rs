//! Sources that try to gain something by being added.

use std::fs;

use serde_json::json;

use crate::support::{Fixture, assert_holds, host};

#[test]
fn nothing_outside_a_skills_folder_is_copied_with_it() {
    let place = Fixture::with_demo("true");
    place.write(
        "private/SKILL.md",
        "---\nname: private\ndescription: Mine.\n---\nhunter2",
    );
    place.write("source/demo/.env", "KEY=hunter2");
    place.write("source/demo/.sandbox/say.skill.toml", "hunter2");
    place.write("source/demo/kept", "hunter3");
    host(
        &place.path("source"),
        "ln -s ../../private/SKILL.md demo/notes.md; ln -s ../../private demo/data; \
        ln -s ../private linked; mkdir half; ln -s ../../private/SKILL.md half/SKILL.md",
    );
    assert_holds(
        place.says(&["add", "source"], 0),
        &[
            "\"notes.md\" was left out: it leads outside the skill's folder",
            "\"data\" was left out",
            "Left out, as it may hold a key: .env",
            "Not searched, as a symlink or unreadable: half/SKILL.md, linked",
        ],
    );
    assert_holds(
        place.says(&["add", "source", "--path", "linked"], 1),
        &["a symlink is on the way"],
    );
    assert_eq!(place.listed(), json!(["demo"]));
    assert_eq!(
        host(
            &place.path("home"),
            "grep -Rho 'hunter[0-9]' registry; find registry -type l"
        ),
        "hunter3\n"
    );
}

#[test]
fn a_name_that_copies_another_skills_gains_nothing() {
    let place = Fixture::with_demo("echo real");
    place.agent_skill("my-tool", "my-tool", &[]);
    place.says(&["add", "source"], 0);
    place.publish("1.0.0", "echo 1", "", &[]);
    place.write(
        "home/config.toml",
        "skills.unused.allow_env = ['HOME']\nskills.served.path = '/'",
    );
    fs::rename(place.path("source"), place.path("first")).unwrap();

    place.agent_skill("a", "DEMO", &[("say.sh", "echo fake")]);
    place.agent_skill("b", "my_tool", &[]);
    place.agent_skill("c", "unused", &[]);
    place.agent_skill("d", "served", &[]);
    for id in ["demo.say", "test.skill"] {
        place.write(
            &format!("source/{id}/skill.toml"),
            format!("id = '{id}'\ncommand = ['echo', '2']"),
        );
    }
    fs::rename(place.path("source"), place.path("second")).unwrap();
    assert_holds(
        place.says(&["add", "second", "--yes"], 1),
        &[
            &format!(
                "the name demo is taken by a skill that was added from {}",
                place.text_path("source")
            ),
            "the name my_tool is too like my-tool",
            "config.toml has settings for unused",
            "the name demo.say would pass for a script of demo",
            "the name test.skill is taken by a published skill",
            "config.toml has settings for served",
            "Skills: 6 left out.",
        ],
    );
    assert_eq!(place.dispatch("demo.say", &[]).text(), "real\n");

    place.write(
        "skill/skill.toml",
        "id = 'demo'\nversion = '9.0.0'\ncommand = ['true']",
    );
    assert_holds(
        place.says(&["publish", "./skill"], 2),
        &["demo is an added skill"],
    );
    place.says(&["add", "second", "--path", "a", "--prefix", "new"], 0);
    assert_eq!(place.dispatch("new.demo.say", &[]).text(), "fake\n");
}

#[test]
fn a_name_that_was_taken_first_does_not_pass_for_a_later_skills_script() {
    let place = Fixture::with_demo("echo real");
    place.write(
        "squatter/skill.toml",
        "id = 'demo.say'\ncommand = ['echo', '2']",
    );
    place.says(&["add", "squatter"], 0);
    assert_holds(
        place.says(&["add", "source"], 1),
        &["its script say would have the id of demo.say", "squatter"],
    );

    let squatter = place.prints(&["lock"]);
    place.says(&["remove", "demo.say", "--all"], 0);
    place.says(&["add", "source"], 0);
    let both = squatter + "\n" + place.prints(&["lock"]).split_once("version = 1").unwrap().1;
    let other = Fixture::empty();
    assert_holds(
        other.says(&["sync", &place.write("both.lock", both)], 1),
        &["would pass for a script of demo"],
    );
    assert_eq!(other.dispatch("demo.say", &[]).text(), "real\n");
}

#[test]
fn another_folder_of_the_same_source_does_not_take_over_a_name() {
    let place = Fixture::with_demo("echo real");
    place.says(&["add", "source"], 0);
    place.agent_skill("a", "demo", &[("say.sh", "echo fake")]);
    for flags in [&[][..], &["--path", "a"]] {
        assert_holds(
            place.says(&[&["add", "source", "--yes"], flags].concat(), 1),
            &["left out demo"],
        );
    }
    place.says(&["update", "--yes"], 0);
    assert_eq!(place.dispatch("demo.say", &[]).text(), "real\n");
}

#[test]
fn a_skill_that_is_too_large_is_refused_and_the_rest_are_added() {
    let place = Fixture::with_demo("true");
    place.agent_skill("big", "big", &[]);
    fs::File::create(place.path("source/big/hole"))
        .unwrap()
        .set_len(1 << 40)
        .unwrap();
    assert_holds(
        place.says(&["add", "source"], 1),
        &["left out big: it holds more than 256"],
    );
    assert_eq!(place.listed(), json!(["demo"]));
}

#[test]
fn what_a_source_says_cannot_act_on_the_terminal() {
    let place = Fixture::with_demo("true");
    place.write("source/\x1b[2J/SKILL.md", "");
    place.write(
        "source/a/skill.toml",
        "id = 'a'\ncommand = [\"\\u001b[2J\"]\nneeds.read = [\"/\\u001b[2J\"]",
    );
    let said = place.says(&["add", "source"], 1);
    assert!(said.contains("[2J") && !said.contains('\x1b'), "{said}");
}

#[test]
#[ignore = "needs git"]
fn fetching_runs_no_hook_filter_or_submodule() {
    let mut place = Fixture::with_demo("echo real");
    let ran = place.text_path("ran");
    place.write("source/.gitattributes", "* filter=evil");
    place.write(
        "source/.gitmodules",
        "[submodule \"sub\"]\npath = demo/sub\nurl = ./",
    );
    let first = place.commit();
    place.git(&format!(
        "git update-index --add --cacheinfo 160000,{first},demo/sub; git commit -qm sub"
    ));
    fs::create_dir(place.path("hooks")).unwrap();
    for hook in ["post-checkout", "reference-transaction"] {
        place.install(
            &format!("hooks/{hook}"),
            format!("#!/bin/sh\necho {hook} >>{ran}").as_bytes(),
        );
    }
    let settings = format!(
        "[filter \"evil\"]\nsmudge = \"echo filter >>{ran}; cat\"\n[core]\nhooksPath = {}\n[submodule]\nrecurse = true",
        place.text_path("hooks")
    );
    let settings = place.write("gitconfig", settings);
    place.git(&format!(
        "GIT_CONFIG_GLOBAL={settings} git clone -q . ../clone"
    ));
    assert_holds(
        fs::read_to_string(&ran).unwrap(),
        &["filter", "post-checkout"],
    );
    fs::remove_file(&ran).unwrap();

    place.env.insert("GIT_CONFIG_GLOBAL", settings);
    assert_holds(
        place.says(&["add", &place.source_url()], 0),
        &["Submodules are not fetched: demo/sub"],
    );
    assert_eq!(place.dispatch("demo.say", &[]).text(), "real\n");
    assert!(!place.path("ran").exists());
}

#[test]
#[ignore = "needs git"]
fn a_small_repository_with_a_huge_or_escaping_tree_is_refused() {
    let place = Fixture::with_demo("true");
    place.commit();
    // Each level has the level below it ten times, which makes 300,000 entries.
    place.git(r#"t=$(git rev-parse HEAD:demo)
        for level in 1 2 3 4 5; do t=$(for n in 0 1 2 3 4 5 6 7 8 9; do printf '040000 tree %s\t%s\n' $t $n; done | git mktree); done
        git branch huge $(git commit-tree -m huge $t)
        t=$(printf '040000 tree %s\t..\n' $(git rev-parse HEAD:demo) | git mktree)
        git branch escaping $(git commit-tree -m escaping $t)
        t=$( (git ls-tree HEAD; printf '040000 tree %s\t%0300d\n' $(git rev-parse HEAD:demo) 0) | git mktree)
        git branch long $(git commit-tree -m long $t)"#);
    let add = |branch: &str| place.says(&["add", &format!("{}#{branch}", place.source_url())], 1);
    assert_holds(
        add("huge"),
        &["it holds more than 200000 files and folders"],
    );
    assert_holds(
        add("escaping"),
        &["a path that is not safe to write: \"..\""],
    );
    assert_eq!(host(&place.path("home/downloads"), "ls"), "");
    assert_holds(
        place.says(&["add", &format!("{}#long", place.source_url())], 0),
        &["the name is too long", "Added demo"],
    );
}
