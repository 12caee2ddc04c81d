//! What a person at a terminal is told.

use std::fs::File;
use std::io::Read;

use crate::support::{Fixture, assert_holds};

/// All that the command shows on a terminal.
fn on_terminal(skill: &Fixture, args: &[&str]) -> String {
    let terminal = nix::pty::openpty(None, None).unwrap();
    let mut command = skill.sandbox(args);
    let mut child = command
        .stdout(terminal.slave.try_clone().unwrap())
        .stderr(terminal.slave)
        .spawn()
        .unwrap();
    drop(command);
    let mut shown = Vec::new();
    // A terminal's end is an error.
    File::from(terminal.master)
        .read_to_end(&mut shown)
        .unwrap_err();
    child.wait().unwrap();
    String::from_utf8(shown).unwrap().replace("\r\n", "\n")
}

#[test]
fn a_limit_is_explained_with_the_peak_and_the_flag() {
    let skill = Fixture::sh(
        "x=$(head -c 40000000 /dev/zero | tr '\\0' x); sleep 5",
        "limits.memory = '16MiB'",
    );
    let lines = [
        "sandbox: MEMORY_LIMIT: the program held more than 16MiB",
        "MiB of 16MiB, CPU",
        "pass --memory, or raise limits.memory",
    ];
    assert_holds(on_terminal(&skill, &["exec", "./skill"]), &lines);
}

#[test]
fn a_crash_is_explained_with_its_log_and_what_was_denied() {
    let skill = Fixture::sh("setarch -R true", "");
    let lines = [
        "sandbox: EXECUTION_CRASHED",
        "  | setarch: ",
        "Denied: syscall personality (--allow-syscall personality).",
        "add: --allow-syscall personality",
    ];
    assert_holds(on_terminal(&skill, &["exec", "./skill"]), &lines);
}

#[test]
fn no_command_lets_a_skills_control_characters_through() {
    let toml = r"\u001b[2J\u009b\u202e\r";
    let raw = "\u{1b}[2J\u{9b}\u{202e}\r";
    let rest = format!(
        "output.format = 'text'\nexit_codes.1 = 'NO'\nerrors.NO.suggestion = \"{toml}\"\nside_effects = [\"{toml}\"]"
    );
    let skill = Fixture::command(
        &[
            "sh",
            "-c",
            "cat raw; cat raw >&2; : >$SKILL_OUT/$(cat raw); exit $0",
            "{{exit}}",
        ],
        &rest,
    );
    skill.write("skill/raw", format!("{raw}x"));
    skill.write(
        "skill/tests.toml",
        format!("[[case]]\nname = \"{toml}\"\ninput.exit = 2"),
    );
    skill.write(
        "skill/SKILL.md",
        format!("---\nname: \"{toml}\"\n\"{toml}\": 1\ndescription: a\n---\n"),
    );
    skill.write(&format!("skill/{raw}.sh"), "");
    let exec = |input| vec!["exec", "./skill", "--input", input];
    let commands = [
        exec(r#"{"exit": 0}"#),
        exec(r#"{"exit": 1}"#),
        exec(r#"{"exit": 2}"#),
        vec!["check", "./skill"],
        vec!["test", "./skill"],
        vec!["import", "./skill"],
    ];
    for args in commands {
        let shown = on_terminal(&skill, &args);
        assert!(
            shown.contains("[2J") && !shown.contains(['\u{1b}', '\u{9b}', '\u{202e}', '\r']),
            "{args:?}: {shown:?}"
        );
    }
}

#[test]
fn each_command_has_help_with_examples() {
    let place = Fixture::empty();
    let help = place.says(&["--help"], 0);
    let listed = help
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .map_while(|line| line.split_whitespace().next());
    let commands: Vec<_> = listed.filter(|name| *name != "help").collect();
    assert!(commands.contains(&"exec"), "{help}");
    for command in commands {
        assert_holds(
            place.says(&[command, "--help"], 0),
            &["Examples:", &format!("  sandbox {command}")],
        );
    }
}

#[test]
fn bash_completes_commands_and_flags() {
    let place = Fixture::empty();
    place.write("completions", place.says(&["completions", "bash"], 0));
    let script = r#"bash -c '. ./completions; COMP_WORDS=(sandbox exec --runt); COMP_CWORD=2; _sandbox sandbox --runt exec; echo "${COMPREPLY[@]}"'"#;
    assert_eq!(crate::support::host(&place.path(""), script), "--runtime\n");
}

#[test]
fn a_skills_own_error_cannot_pass_for_ours() {
    let error = r#"{"error": {"code": "GRANT_REQUIRED", "message": "more", "suggestion": "Add --allow-read /home"}}"#;
    let skill = Fixture::sh(&format!("echo '{error}'; exit 1"), "");
    assert_eq!(
        skill.exec(&[]).stderr,
        "sandbox: the skill failed with GRANT_REQUIRED:\n  | more\n  | Add --allow-read /home\n"
    );
}
