//! `sandbox init`, `check` and `test`.

use std::fs;

use serde_json::json;

use crate::support::{Fixture, assert_holds};

#[track_caller]
fn starts_a_working_skill(language: &str) {
    let place = Fixture::empty();
    place.says(&["init", "Word Count", "--language", language], 0);
    let checked = place.says(&["check", "./Word Count"], 0);
    assert!(
        checked.starts_with("word-count 0.1.0\n") && !checked.contains("warning"),
        "{checked}"
    );
    assert_holds(
        place.says(&["test", "./Word Count", "--generate", "10"], 0),
        &["13 passed, 0 failed"],
    );
}

#[test]
fn init_starts_a_skill_in_sh() {
    starts_a_working_skill("sh");
}

#[test]
#[ignore = "needs python3 and node"]
fn init_starts_a_skill_in_python_or_node() {
    starts_a_working_skill("python");
    starts_a_working_skill("node");
}

#[test]
fn init_overwrites_nothing() {
    let place = Fixture::empty();
    let own = place.write("skill/main.py", "mine");
    assert_holds(
        place.says(&["init", "skill"], 2),
        &["already has a main.py"],
    );
    assert_eq!(fs::read_to_string(own).unwrap(), "mine");
    assert!(!place.path("skill/skill.toml").exists());
}

#[test]
fn check_says_in_plain_words_what_a_skill_asks() {
    let skill = Fixture::sh(
        "echo 1",
        "limits.memory = '2GiB'\nneeds = { write = ['/srv/data'], env = ['TOKEN'] }",
    );
    let sentences = [
        "It asks to change the host's /srv/data.",
        "It asks to see your variables TOKEN.",
        "2GiB of memory",
        "add: --memory 2GiB --allow-write /srv/data --allow-env TOKEN",
    ];
    assert_holds(skill.says(&["check", "./skill"], 0), &sentences);
    assert_holds(
        Fixture::sh("echo 1", "").says(&["check", "./skill"], 0),
        &["asks for none of the host's files"],
    );
}

#[test]
fn check_finds_mistakes_in_manifests_schemas_and_templates() {
    let schema = "input.schema.properties.city.type = 'string'";
    let cases = [
        ("command = ['echo', '{{city}']".into(), 2, "skill.toml:2"),
        (
            format!("command = ['echo', '{{{{cty}}}}']\n{schema}"),
            2,
            "did you mean \"city\"?",
        ),
        (
            format!("command = ['echo', {{ each = 'city' }}]\n{schema}"),
            2,
            "each needs an array",
        ),
        (
            "command = ['echo']\noutput.schema.type = 'text'".into(),
            2,
            "skill.toml:3",
        ),
        (
            "command = ['sh', 'gone.sh']".into(),
            2,
            "cannot read the script \"gone.sh\"",
        ),
        (
            format!("command = ['echo', '{{{{city}}}}']\n{schema}"),
            0,
            "leaves optional",
        ),
        (
            "command = ['sh', '-ec', 'echo {{x}}']".into(),
            0,
            "will run the caller's \"x\" as code",
        ),
        (
            "command = ['sh', '-u', 'gone.sh']".into(),
            2,
            "cannot read the script",
        ),
        (
            "command = ['echo', '{{out}}']\ninput.schema.properties.out = {}".into(),
            0,
            "is the output folder",
        ),
        ("command = ['python9']".into(), 0, "--runtime DIR"),
    ];
    for (manifest, exit, words) in cases {
        assert_holds(
            Fixture::manifest(&manifest).says(&["check", "./skill"], exit),
            &[words],
        );
    }
}

#[test]
fn check_names_a_binary_for_another_architecture() {
    let skill = Fixture::probe("echo", "");
    let mut binary = fs::read(skill.path("skill/probe")).unwrap();
    assert!(
        !skill
            .says(&["check", "./skill"], 0)
            .contains("architecture")
    );
    // The ELF header's machine.
    binary[18] = 243;
    skill.install("skill/helper", &binary);
    assert_holds(
        skill.says(&["check", "./skill"], 0),
        &["\"helper\" is built for another architecture (RISC-V)"],
    );
    skill.set(&["./helper"], "");
    assert_holds(
        skill.says(&["check", "./skill"], 2),
        &["another architecture", "RISC-V"],
    );
}

#[test]
fn a_case_passes_only_if_all_that_it_expects_holds() {
    let skill = Fixture::sh("cat; : >$SKILL_OUT/made", "input.schema.type = 'object'");
    let input = "input = { a = 'some text', b = [1, 2.0] }";
    let cases = [
        (
            "payload = { b = [1.0, 2], a = 'some text' }",
            0,
            "1 passed, 0 failed",
        ),
        (
            "contains = { a = 'text' }\noutputs = ['made']",
            0,
            "1 passed",
        ),
        (
            "payload = { a = 'some text' }",
            1,
            "payload/b was not expected",
        ),
        (
            "contains = { b = [1, 3] }",
            1,
            "payload/b/1: expected 3, got 2",
        ),
        ("contains = { c = 1 }", 1, "payload/c is missing"),
        (
            "status = 'perm_failure'",
            1,
            "expected perm_failure, got success",
        ),
        ("code = 'NO'", 1, "expected NO, got success"),
        ("outputs = []", 1, "got [\"made\"]"),
        ("paylod = 1", 2, "tests.toml:3"),
        ("status = 'fine'", 2, "has the status \"fine\""),
    ];
    for (expected, exit, words) in cases {
        skill.write("skill/tests.toml", format!("[[case]]\n{input}\n{expected}"));
        assert_holds(skill.says(&["test", "./skill"], exit), &[words]);
    }
    skill.write("skill/tests.toml", "");
    assert_holds(skill.says(&["test", "./skill"], 2), &["has no test case"]);
}

#[test]
fn a_failing_case_leaves_health_alone() {
    let skill = Fixture::command(&["sh", "-c", "echo 1; exit $0", "{{exit}}"], "");
    skill.write("skill/tests.toml", "[[case]]\ninput.exit = 9");
    assert_holds(
        skill.says(&["test", "./skill"], 1),
        &["FAIL", "EXECUTION_CRASHED"],
    );
    assert_eq!(
        skill.exec(&["--input", r#"{"exit": 0}"#]).json["health"],
        "healthy"
    );
}

#[test]
fn a_case_reads_no_file_outside_the_folder() {
    let skill = Fixture::command(&["cat", "{{f}}"], "input.files = ['f']");
    skill.write("skill/own", "1");
    let secret = skill.write("secret", "1");
    for (path, exit, words) in [
        ("own", 0, "1 passed"),
        ("../secret", 2, "leads outside"),
        (&secret, 2, "leads outside"),
    ] {
        skill.write(
            "skill/tests.toml",
            format!("[[case]]\nfiles.f = {path:?}\npayload = 1"),
        );
        assert_holds(skill.says(&["test", "./skill"], exit), &[words]);
    }
}

#[test]
fn generated_inputs_are_seeded_and_find_a_crash() {
    let schema = "input.schema = { required = ['n'], properties.n = { type = 'integer', minimum = 0, maximum = 500 } }";
    let skill = Fixture::command(&["sh", "-c", "echo $((1000 / $0))", "{{n}}"], schema);
    let generate = |seed| {
        let said = skill.says(&["test", "./skill", "--generate", "30", "--seed", seed], 1);
        assert_holds(&said, &["EXECUTION_CRASHED", r#"the input was {"n":0}"#]);
        said.lines()
            .filter_map(|line| Some(line.split_once('{')?.1.to_owned()))
            .collect::<Vec<_>>()
    };
    assert_eq!(generate("1"), generate("1"));
    assert_ne!(generate("1"), generate("2"));
}

#[test]
fn inputs_are_generated_for_a_schema_with_patterns_references_and_formats() {
    let skill = Fixture::command(&["cat"], "input.schema = 'input.json'");
    let schema = r##"{"required": ["code", "day", "tree"], "properties": {
        "code": {"pattern": "^[A-Z]{3}-\\d{4}$"}, "day": {"format": "date"}, "tree": {"$ref": "#/$defs/tree"}},
        "$defs": {"tree": {"type": "array", "items": {"anyOf": [{"$ref": "#/$defs/tree"}, {"type": "number", "multipleOf": 0.1}]}}}}"##;
    skill.write("skill/input.json", schema);
    assert_holds(
        skill.says(&["test", "./skill", "--generate", "20"], 0),
        &["20 passed"],
    );
    skill.write("skill/input.json", r#"{"not": {}}"#);
    assert_holds(
        skill.says(&["test", "./skill", "--generate", "1"], 1),
        &["no valid input"],
    );
}

#[test]
fn a_hostile_schema_cannot_crash_the_generator() {
    let deep = format!(
        "{}{{\"$ref\": \"#/x\"}}{}",
        r#"{"allOf": ["#.repeat(25),
        "]}".repeat(25)
    );
    let stars = format!("{}a{}", "(?:".repeat(24), ")*".repeat(24));
    let patterns =
        ["(?:a{65536}){65536}", &stars].map(|pattern| json!({"pattern": pattern}).to_string());
    // Under the $id, "#/x" is the harmless one.
    for hidden in patterns.iter().chain([&deep]) {
        let schema = format!(
            r##"{{"x": {hidden}, "required": ["a"], "properties": {{"a": {{"$id": "urn:a", "$ref": "#/x", "x": {{}}}}}}}}"##
        );
        let skill = Fixture::command(&["cat"], "input.schema = 'input.json'");
        skill.write("skill/input.json", schema);
        assert_holds(
            skill.says(&["test", "./skill", "--generate", "3"], 0),
            &["3 passed"],
        );
    }
}

#[test]
fn a_list_is_generated_for_each_without_a_schema() {
    let skill = Fixture::manifest("command = ['echo', { each = 'args' }]\noutput.format = 'text'");
    assert_holds(
        skill.says(&["test", "./skill", "--generate", "3"], 0),
        &["3 passed"],
    );
}
