//! The user writes to a file at the very moment at which an apply replaces or removes it.

use std::fs::File;
use std::io::Write;

use super::tracer::{trace, traced_project};
use super::{FILES, call, in_project, project, tree};
use crate::support::{Fixture, assert_holds, needs};

const CHANGES: &str = "echo skill >edit; rm gone";

/// True from just before `edit` is replaced, until the old file is deleted.
const IS_REPLACING: &str = "ls -A p | grep -q aside && [ ! -e p/gone ] && ! ls -A p | grep -q tmp";

fn keep_changes_aside(skill: &Fixture) {
    in_project(skill, "echo edit >edit; echo gone >gone");
    call(skill, CHANGES, &["--dry-run"]).payload();
}

#[test]
fn a_write_at_any_point_of_an_apply_is_kept_even_if_the_apply_is_killed_next() {
    needs!("namespaces_or_landlock");
    let Some(skill) = traced_project() else {
        return;
    };
    let mut conflicts = 0;
    'points: for point in 1.. {
        // The kill comes after the user's write and one more change.
        for last in [None, Some(point + 1)] {
            keep_changes_aside(&skill);
            let append = format!(
                "[ $POINT != {point} ] || echo user | tee -a p/edit p/gone >>wrote-{point}"
            );
            let output = trace(&skill, Some(&append), last, &["apply"]);
            if !skill.path(&format!("wrote-{point}")).exists() {
                break 'points;
            }
            if last.is_some() {
                skill.says(&["diff"], 0);
            } else if !output.status.success() {
                conflicts += 1;
                assert_holds(
                    String::from_utf8_lossy(&output.stderr),
                    &["WORKSPACE_CONFLICT"],
                );
            }
            let holders = in_project(
                &skill,
                "grep -rl user . | sort; ls -A | grep sandbox || true",
            );
            assert_eq!(
                holders, "./edit\n./gone\n",
                "at {point}, killed at {last:?}"
            );
        }
    }
    assert!(conflicts > 5, "{conflicts}");
}

#[test]
fn a_file_that_is_written_both_before_and_after_it_is_replaced_is_kept_twice() {
    needs!("namespaces_or_landlock");
    let Some(skill) = traced_project() else {
        return;
    };
    keep_changes_aside(&skill);
    let append = format!("{IS_REPLACING} && echo user >>p/edit");
    let output = trace(&skill, Some(&append), None, &["apply"]);
    let kept = in_project(&skill, "ls sandbox-conflict-*");
    assert_holds(
        String::from_utf8_lossy(&output.stderr),
        &["WORKSPACE_CONFLICT", kept.trim()],
    );
    let first_lines = in_project(
        &skill,
        "for file in edit sandbox-conflict-*; do head -2 $file | xargs; done | sort",
    );
    assert_eq!(first_lines, "edit user\nskill user\n");
}

#[test]
fn a_file_that_is_opened_just_before_it_is_replaced_still_gets_the_write() {
    needs!("namespaces_or_landlock");
    let Some(skill) = traced_project() else {
        return;
    };
    keep_changes_aside(&skill);
    // It writes once the journal is gone, so the file is unchanged for as long as the apply looks at it.
    let open = format!(
        "{IS_REPLACING} && mkdir opened 2>/dev/null || exit; exec 3>>p/edit
        (for try in $(seq 500); do ls home/workspaces/journals | grep -q . && sleep 0.02 || break; done; echo user >&3) &"
    );
    let output = trace(&skill, Some(&open), None, &["apply"]);
    assert_holds(
        String::from_utf8_lossy(&output.stderr),
        &["open for writing"],
    );
    assert_eq!(in_project(&skill, "cat edit gone"), "edit\nuser\ngone\n");
}

#[test]
fn a_file_that_another_program_has_open_for_writing_is_not_replaced() {
    needs!("namespaces_or_landlock");
    let skill = project(FILES);
    let before = [tree(&skill), in_project(&skill, "ls -i")];
    // So that a file which is written anew cannot get its old inode.
    in_project(&skill, "ln gone ../link");
    let _reader = File::open(skill.path("p/gone")).unwrap();
    let mut writer = File::options()
        .append(true)
        .open(skill.path("p/edit"))
        .unwrap();
    call(&skill, CHANGES, &[]).fails(
        "WORKSPACE_CONFLICT",
        "another program has \"edit\" open for writing",
    );
    assert_eq!([tree(&skill), in_project(&skill, "ls -i")], before);

    writeln!(writer, "user").unwrap();
    drop(writer);
    assert_eq!(
        call(&skill, &format!("cat edit; {CHANGES}"), &[]).text(),
        "edit\nuser\n"
    );
    assert_eq!(in_project(&skill, "cat edit"), "skill\n");
}
