//! Stops the command before each of its changes to a file, to kill it there or to act as the user.

use std::process::{Command, Output};

use super::{FILES, project};
use crate::support::{BINARY, Fixture, has, host};

const KILLED: i32 = 99;

/// `None` in a virtual machine, which has no compiler.
pub fn traced_project() -> Option<Fixture> {
    if has("vm") {
        return None;
    }
    let skill = project(FILES);
    skill.write("kill_at.c", include_str!("kill_at.c"));
    host(&skill.path(""), "cc -o kill_at kill_at.c");
    Some(skill)
}

/// Runs the shell command `meanwhile` before each change, and kills the command before the one whose number is `last`.
pub fn trace(
    skill: &Fixture,
    meanwhile: Option<&str>,
    last: Option<u64>,
    words: &[&str],
) -> Output {
    let mut command = Command::new(skill.path("kill_at"));
    command
        .arg(last.unwrap_or(0).to_string())
        .arg(BINARY)
        .args(words);
    command
        .env("SANDBOX_HOME", skill.path("home"))
        .envs(meanwhile.map(|script| ("MEANWHILE", script)))
        .current_dir(skill.path(""))
        .output()
        .unwrap()
}

/// Whether the command got as far as its `point`th change to a file, and was killed there.
pub fn kill_at(skill: &Fixture, point: u64, words: &[&str]) -> bool {
    let output = trace(skill, None, Some(point), words);
    assert!(
        matches!(output.status.code(), Some(0 | KILLED)),
        "{output:?}"
    );
    !output.status.success()
}

/// Kills `sandbox apply` before its first change at which the shell command `condition` succeeds.
pub fn kill_apply_once(skill: &Fixture, condition: &str) {
    let kill = format!("{condition} && kill -KILL $TRACED");
    let output = trace(skill, Some(&kill), None, &["apply"]);
    assert!(
        !output.status.success() && output.stderr.is_empty(),
        "{output:?}"
    );
}
