//! What `check` and loading say of a flow's file.

use serde_json::json;

use crate::support::{Fixture, assert_holds};

#[test]
fn check_finds_each_mistake_with_its_line() {
    let place = Fixture::flow(
        r#"steps:
  - id: first
    skill: ./typed
    on_failure: { NO: secnod, perm_faliure: second }
  - id: second
    skill: nobody
    input:
      a: "{{steps.first.payload.acount}}"
      b: "{{steps.third.payload}}"
      c: "{{user}}"
  - id: third
    skill: ./typed
    needs: [first]
    retry_policy: { max_attempts: 2 }
    input:
      count: "{{steps.first.payload.account}}"
      error: "{{error.code}}"
  - id: never
    skill: ./missing
    needs: [second, third]
  - { id: x, skill: ./act, on_success: y }
  - { id: y, skill: ./act, on_success: x }"#,
    );
    place.part("typed", "cat", "input.schema.properties.count.type = 'integer'\noutput.schema.properties.account.type = 'string'");
    let wanted = [
        r#"flow.yaml:5: on_failure names the unknown step "secnod"; did you mean "second"?"#,
        r#"flow.yaml:5: "perm_faliure" is no status"#,
        "flow.yaml:7: unknown skill nobody",
        r#"flow.yaml:9: {{steps.first.payload.acount}} reads "acount", which is not in the output schema of ./typed; did you mean "account"?"#,
        r#"flow.yaml:10: {{steps.third.payload}} reads the step "third", which does not come before"#,
        "flow.yaml:11: {{user}} must begin with",
        "flow.yaml:15: retry_policy has no effect, as ./typed is not idempotent",
        r#"flow.yaml:17: {{steps.first.payload.account}} has the type string, and "count" in the input of ./typed has the type integer"#,
        "flow.yaml:18: {{error.code}} has no value here",
        r#"flow.yaml:19: the step "never" is unreachable"#,
        r#"flow.yaml:20: the skill "./missing" cannot be used"#,
        "flow.yaml:22: these steps make a cycle, and are unreachable: x -> y -> x",
    ];
    assert_holds(place.says(&["check", "skill/flow.yaml"], 2), &wanted);
    place
        .run_flow(json!({}), &["--allow-skill", "nobody"])
        .fails("INVALID_MANIFEST", "flow.yaml:5");
}

#[test]
fn a_slip_in_the_yaml_is_named() {
    let slips = [
        (
            "- id: a\n  skill: ./act\n  input: { x: {{.x}} }",
            r#"5: YAML reads {{.x}} as a mapping; put the value in quotes, as in "{{.x}}""#,
        ),
        (
            "- id: a\n  skill: ./act\n  input:\n    x: {{ .x }} and more",
            "6: YAML reads {{ .x }} as",
        ),
        (
            "- id: a\n  skill: ./act\n  input: {{.}}",
            "5: YAML reads {{.}} as",
        ),
        (
            "- id: a\n  when: {{.x}}\n  skill: ./act",
            "4: YAML reads {{.x}} as",
        ),
        (
            "- id: a\n  skill: ./act\n  when: '{{.x}} == 1'",
            "5: when is one placeholder",
        ),
        (
            "- id: a\n  skill: ./act\n  on_sucess: a",
            r#"5: unknown key "on_sucess"; did you mean "on_success"?"#,
        ),
        (
            "- id: a\n  skill: ./act\n  timeout: soon",
            r#"5: "soon" is not a time"#,
        ),
        ("- id: a\n  skill: ./act\n  skill: ./safe", "5: duplicate"),
        ("- id: a", r#"3: the key "skill" is missing"#),
        (
            "- { id: a, skill: ./act }\n- { id: a, skill: ./act }",
            r#"4: two steps have the id "a""#,
        ),
        (
            "- { id: a, skill: ./act, on_failure: a }",
            "3: these steps make a cycle: a -> a",
        ),
        ("- { id: a, skill: flow.yaml }", "it makes a cycle"),
        ("  []", "a flow must have 1 to 100 steps"),
    ];
    let place = Fixture::flow("");
    for (steps, words) in slips {
        place.set_flow(&format!("steps:\n{steps}"));
        place.exec(&[]).fails("INVALID_MANIFEST", words);
    }
}

#[test]
fn a_flow_saved_on_windows_is_the_same_flow() {
    let place = Fixture::flow("");
    let text = "\u{feff}name: a\r\nsteps:\r\n- id: a\r\n  skill: ./act\r\n  timeout: 8 s\r\n  input:\r\n    text: |\r\n      é\r\n      b\r\n";
    for saved in [
        text.as_bytes().to_vec(),
        text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ] {
        place.write("skill/flow.yaml", saved);
        assert_eq!(
            place.run_flow(json!({}), &[]).payload(),
            &json!({"text": "é\nb\n"})
        );
    }
}

#[test]
fn a_file_that_is_huge_deep_or_full_of_aliases_is_refused() {
    let with = |input: String| format!("steps:\n- id: a\n  skill: ./act\n  input: {input}");
    let laughs = (1..12).fold("[&a0 [x]".into(), |text: String, level| {
        format!(
            "{text}, &a{level} [{}]",
            format!("*a{}, ", level - 1).repeat(9)
        )
    });
    let files = [
        (with("x".repeat(300 << 10)), "larger than 256KiB"),
        (with("x".repeat(2 << 20)), "larger than 1MiB"),
        (with("[".repeat(100_000)), "32 levels"),
        (with(format!("\n    {}x", "- ".repeat(50_000))), "32 levels"),
        (with(laughs + "]"), "20000 values"),
        (
            with(format!(
                "[&a {}, {}]",
                "x".repeat(200 << 10),
                "*a, ".repeat(150)
            )),
            "256KiB",
        ),
        (
            with(format!("[&a x, {}]", "*a, ".repeat(1000))),
            "200 aliases",
        ),
    ];
    let place = Fixture::flow("");
    for (file, words) in files {
        place.set_flow(&file);
        place.exec(&[]).fails("INVALID_MANIFEST", words);
    }
}

#[test]
fn a_step_cannot_name_a_skill_outside_the_flows_folder() {
    let place = Fixture::flow("");
    place.write(
        "outside/skill.toml",
        "id = 'outside'\ncommand = ['echo', '1']",
    );
    std::os::unix::fs::symlink("../outside", place.path("skill/link")).unwrap();
    assert_eq!(place.dispatch("./outside", &[]).payload(), 1);
    for path in [
        "../outside",
        "./link",
        "link/skill.toml",
        &place.text_path("outside"),
    ] {
        place.set_flow(&format!("steps: [{{ id: a, skill: {path} }}]"));
        place
            .exec(&[])
            .fails("INVALID_MANIFEST", "it leads outside");
    }
}

#[test]
fn a_flow_asks_for_all_that_its_own_skills_do() {
    let place =
        Fixture::flow("steps: [{ id: a, skill: ./one }, { id: b, skill: inner/flow.yaml }]");
    place.part("one", "echo 1", "needs.env = ['A']");
    place.write(
        "skill/inner/flow.yaml",
        "name: inner\nsteps: [{ id: a, skill: ./two }]",
    );
    place.write(
        "skill/inner/two/skill.toml",
        "id = 'two'\ncommand = ['echo', '2']\nneeds.state = true",
    );
    assert_eq!(
        place.exec(&[]).fails("GRANT_REQUIRED", "")["details"]["flags"],
        json!(["--allow-env A", "--allow-state"])
    );
    assert_eq!(
        place.exec(&["--allow-env", "A", "--allow-state"]).payload(),
        2
    );
}

#[test]
fn check_draws_a_flow_with_its_text_kept_as_text() {
    let place = Fixture::flow(
        "steps:\n- { id: a, skill: ./act, on_failure: { 'X\"]': end } }\n- { id: b, skill: ./act }\n- { id: c, skill: ./act, needs: [b] }\n- { id: end, skill: ./act }",
    );
    let wanted = [
        "flowchart TD\n",
        r#"s3["end<br>./act"]"#,
        "s0 --> s1",
        "s1 ==> s2",
        r#"s0 -.->|"X#34;#93;"| s3"#,
    ];
    assert_holds(place.prints(&["check", "./skill", "--mermaid"]), &wanted);
}

#[test]
fn only_so_many_mistakes_are_looked_for() {
    let step = |number| {
        format!(
            "- {{ id: s{number}, skill: ./act, needs: [{}] }}\n",
            "nobody, ".repeat(100)
        )
    };
    let place = Fixture::flow(&format!(
        "steps:\n{}",
        String::from_iter((0..100).map(step))
    ));
    assert_eq!(
        place
            .says(&["check", "./skill"], 2)
            .matches("unknown step")
            .count(),
        20
    );
}
