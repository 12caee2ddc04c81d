//! An agent's jobs, through the official MCP client.

use std::env;
use std::path::Path;
use std::process::Command;

use crate::support::{BINARY, Fixture, assert_holds, feed, needs};

/// Runs a Python program with the official client, and with `sandbox` on its PATH. It must succeed.
#[track_caller]
fn python(place: &Fixture, program: &str, arguments: &[&str]) -> String {
    let venv = env::var("TEST_VENV").unwrap();
    let ours = Path::new(BINARY).parent().unwrap().display();
    let mut python = Command::new(format!("{venv}/bin/python3"));
    python
        .arg(place.write("program.py", program))
        .args(arguments)
        .env(
            "PATH",
            format!("{ours}:{}:{venv}/bin", env::var("PATH").unwrap()),
        )
        .env("SANDBOX_HOME", place.path("home"))
        .current_dir(place.path(""));
    let output = feed(&mut python, b"");
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{said}");
    said
}

#[test]
#[ignore = "needs git, and the packages mcp and uv in the venv $TEST_VENV"]
fn an_agent_does_a_days_jobs_with_added_skills_and_no_file_edited() {
    needs!("namespaces_or_landlock");
    let place = Fixture::empty();
    place.write("world.py", include_str!("agent/world.py"));
    assert_holds(
        python(&place, include_str!("agent/jobs.py"), &[]),
        &["legacy: 6 jobs done", "auto: 6 jobs done"],
    );
}

#[test]
#[ignore = "needs the package mcp in the venv $TEST_VENV"]
fn the_example_agent_runs_as_the_docs_show_it() {
    needs!("namespaces_or_landlock");
    const EXAMPLE: &str = include_str!("../../examples/agent.py");
    let docs = include_str!("../../docs/mcp.md");
    assert!(docs.contains(EXAMPLE));

    let place = Fixture::empty();
    place.write(
        "skills/word-count/SKILL.md",
        "---\nname: word-count\ndescription: Counts the words in a file.\n---\nRun scripts/count.sh FILE.\n",
    );
    place.write(
        "skills/word-count/scripts/count.sh",
        "#!/bin/sh\nwc -w <\"$1\"\n",
    );
    place.write("project/notes.txt", "one two three\n");
    place.says(&["add", "skills"], 0);
    let command = r#"sh "$SKILL_DIR/scripts/count.sh" notes.txt | tee count.txt"#;
    let said = python(&place, EXAMPLE, &["project", "word-count", command]);
    let last = "exit 0: 3\nadded count.txt\n";
    assert_holds(
        &said,
        &[
            "word-count: Counts the words",
            "Run scripts/count.sh FILE.",
            last,
        ],
    );
    assert_holds(docs, &[command, last]);
}
