//! Files that pass between the sandboxes of a flow's steps.

use serde_json::json;

use crate::support::Fixture;

#[test]
fn files_pass_from_step_to_step_and_out() {
    let place = Fixture::flow(
        "steps:\n- { id: a, skill: ./make }\n- { id: b, skill: ./copy, input: { f: '{{steps.a.files.0}}' } }",
    );
    place.part("make", "echo hello >$SKILL_OUT/one; echo 1", "");
    place.part(
        "copy",
        r#"read -r path; cp "$path" $SKILL_OUT/two; echo 1"#,
        "input = { files = ['f'], stdin = '{{f}}' }",
    );
    assert_eq!(
        place.run_flow(json!({}), &["--out", "out"]).files(),
        ["two"]
    );
    assert_eq!(
        std::fs::read_to_string(place.path("out/two")).unwrap(),
        "hello\n"
    );
}
