//! The command is killed between two of its system calls.

use std::fs::File;

use super::tracer::{kill_apply_once, kill_at, traced_project};
use super::{EDITS, call, id, in_project, tree};
use crate::support::{assert_holds, needs};

/// The next of a seeded series of numbers from 1 to `most`.
fn next(seed: &mut u64, most: u64) -> u64 {
    *seed = seed
        .wrapping_mul(6364136223846793005)
        .wrapping_add(1442695040888963407);
    (*seed >> 33) % most + 1
}

#[test]
fn a_kill_at_any_point_of_an_apply_or_an_undo_never_leaves_it_half_done() {
    needs!("namespaces_or_landlock");
    let Some(skill) = traced_project() else {
        return;
    };
    let before = tree(&skill);
    let reply = call(&skill, EDITS, &[]);
    let after = tree(&skill);
    let mut seed = 16;
    for (command, opposite, from, to) in [
        ("undo", "apply", &after, &before),
        ("apply", "undo", &before, &after),
    ] {
        let mut half_done = 0;
        let mut point = 1;
        while kill_at(&skill, point, &[command, id(&reply)]) {
            half_done += usize::from(![from, to].contains(&&tree(&skill)));
            // The command that rolls it back is killed too.
            kill_at(&skill, next(&mut seed, 60), &["diff"]);
            let is_applied = skill
                .says(&["diff", "--json"], 0)
                .contains(r#""applied":true"#);
            assert_eq!(
                tree(&skill),
                if is_applied { &*after } else { &*before },
                "{command} at {point}"
            );
            if is_applied == (command == "apply") {
                skill.says(&[opposite, id(&reply)], 0);
            }
            point += 1;
        }
        assert_eq!(tree(&skill), *to);
        assert!(half_done > 20, "{half_done} of {point}");
    }
}

#[test]
fn a_call_that_is_killed_at_a_seeded_point_is_applied_whole_or_not_at_all() {
    needs!("namespaces_or_landlock");
    let Some(skill) = traced_project() else {
        return;
    };
    let script = format!("{EDITS}; for n in $(seq 40); do echo >made/$n; done");
    let run = ["run", "--workspace", "p", "--", "sh", "-c", &script];
    let before = tree(&skill);
    skill.says(&run, 0);
    let after = tree(&skill);
    let mut seed = 16;
    let mut half_done = 0;
    for _ in 0..16 {
        if tree(&skill) == after {
            skill.says(&["undo"], 0);
        }
        kill_at(&skill, next(&mut seed, 260), &run);
        half_done += usize::from(![&before, &after].contains(&&tree(&skill)));
        let seen = call(&skill, "ls | wc -l", &[]);
        assert!([&before, &after].contains(&&tree(&skill)));
        assert_eq!(seen.text(), in_project(&skill, "ls | wc -l"));
    }
    assert!(half_done > 3, "{half_done}");
}

#[test]
fn rolling_back_keeps_what_the_user_wrote_after_the_kill() {
    needs!("namespaces_or_landlock");
    let Some(skill) = traced_project() else {
        return;
    };
    call(
        &skill,
        "echo skill | tee edit gone mode; rm was-file",
        &["--dry-run"],
    )
    .payload();
    kill_apply_once(&skill, "grep -q skill p/gone");
    in_project(&skill, "echo user | tee edit was-file");
    assert_holds(
        skill.says(&["list"], 0),
        &["was rolled back", r#"["edit", "was-file"]"#],
    );
    assert_eq!(
        in_project(&skill, "cat edit gone mode"),
        "user\ngone\nmode\n"
    );
}

#[test]
fn rolling_back_leaves_an_edit_that_equals_a_step_which_was_never_taken() {
    needs!("namespaces_or_landlock");
    let Some(skill) = traced_project() else {
        return;
    };
    call(&skill, "echo same | tee edit mode new", &["--dry-run"]).payload();
    for moment in ["ls -A p | grep -q tmp", "grep -q same p/edit"] {
        kill_apply_once(&skill, moment);
        in_project(&skill, "echo same | tee mode new");
        assert_holds(skill.says(&["list"], 0), &["was rolled back"]);
        assert_eq!(
            in_project(&skill, "cat edit mode new"),
            "edit\nsame\nsame\n"
        );
        in_project(&skill, "echo mode >mode; rm new");
    }
}

#[test]
fn no_call_sees_a_rollback_that_an_open_file_keeps_from_ending() {
    needs!("namespaces_or_landlock");
    let Some(skill) = traced_project() else {
        return;
    };
    call(&skill, "echo skill | tee edit gone mode", &["--dry-run"]).payload();
    kill_apply_once(&skill, "grep -q skill p/gone");
    let writer = File::options()
        .append(true)
        .open(skill.path("p/edit"))
        .unwrap();
    call(&skill, "true", &[]).fails("WORKSPACE_UNAVAILABLE", r#"has "edit" open for writing"#);
    assert_eq!(
        in_project(&skill, "cat edit gone mode"),
        "skill\ngone\nmode\n"
    );
    drop(writer);
    let seen = call(
        &skill,
        "cat edit gone mode; ls -A | grep sandbox || true",
        &[],
    );
    assert_eq!(seen.text(), "edit\ngone\nmode\n");
}
