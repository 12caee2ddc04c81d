//! Takes back a transaction that stopped anywhere. That may stop anywhere too, and is then begun again.
//!
//! The user may have gone on working since. What they have changed is left as it is. A file that they only have open
//! for writing keeps the rollback from ending, until it is closed or changed.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs;
use std::io;
use std::path::Path;

use super::change_set::ChangeSet;
use super::displace::{Aside, put_back};
use super::journal::{Phase, set_phase, sync_folder_of};
use super::plan::{Plan, Purpose, is_in_state};
use super::step::{Step, inverse, shown};
use super::tree::{Tree, at};
use super::write::{WriteError, Writer};
use crate::policy::git_settings::is_dot_git;

const MAX_NAMED: usize = 5;

/// Removes `journal`, which has these `steps`. Returns the sentences that the user must hear, each with a full stop
/// before it.
pub fn roll_back(
    workspace: &Tree,
    set: &ChangeSet,
    journal: &Path,
    phase: Phase,
    steps: &[Step],
) -> io::Result<String> {
    let writer = |purpose| Writer {
        workspace,
        set,
        purpose,
        time: None,
    };
    let interrupted = writer(Purpose::Change);
    let mut notes = String::new();
    if phase == Phase::Placing {
        let back = writer(Purpose::RollBack);
        back.remove_staged(steps);
        let mut taken = Vec::new();
        workspace.wait_for_writers(steps.iter().map(|step| &*step.path));
        for step in steps {
            match put_back(workspace, set, step).map_err(at(&step.path))? {
                // A step that removes something has two halves, and only the second uses its staged file.
                Aside::Nothing if !step.removes() && interrupted.is_staged(step) => {}
                Aside::Nothing => taken.push(step.clone()),
                Aside::Returned => {}
                Aside::Renamed(kept) => {
                    let [path, kept] = [&step.path, &kept].map(shown);
                    notes += &format!(
                        ". Somebody wrote to {path:?} both before and after it was replaced, and the other version is in {kept:?}"
                    );
                }
            }
        }
        let left = take_back(&back, inverse(&taken))
            .map_err(|error| io::Error::new(error.kind(), format!("{error}{notes}")))?;
        if !left.is_empty() {
            let named = Vec::from_iter(left.iter().take(MAX_NAMED).map(shown));
            let more = if left.len() > MAX_NAMED {
                " and more"
            } else {
                ""
            };
            notes += &format!(
                ". Somebody else has changed these since, so they may still have the call's changes: {named:?}{more}"
            );
        }
        // Until now, the staged files had to tell which steps were never taken.
        set_phase(journal, Phase::Staging)?;
    }
    interrupted.remove_staged(steps);
    fs::remove_file(journal)?;
    sync_folder_of(journal)?;
    Ok(notes)
}

/// Takes those of `steps` that nobody is in the way of. Returns the files that may still have the transaction's
/// changes.
fn take_back(writer: &Writer, steps: Vec<Step>) -> io::Result<Vec<OsString>> {
    let Writer { workspace, set, .. } = *writer;
    let paths = steps.iter().map(|step| step.path.clone());
    let open: HashSet<_> = paths
        .filter(|path| workspace.is_open_for_writing(path))
        .collect();
    let free = steps.iter().filter(|step| !open.contains(&step.path));
    let mut plan = Plan::new(workspace, set, free.cloned().collect(), Purpose::RollBack)?;
    // A new repository that the user has worked in stays whole.
    let mut repositories = plan.conflicts.clone();
    repositories.retain(|path| is_dot_git(Path::new(path)));
    plan.steps.retain(|planned| {
        let path = Path::new(&planned.step.path);
        !repositories
            .iter()
            .any(|repository| path.starts_with(repository))
    });
    let written = writer
        .stage(&plan.steps)
        .and_then(|staged| writer.place(staged));
    written.map_err(|error| match error {
        WriteError::Conflict(path, _) => io::Error::other(format!("{path:?} keeps changing")),
        WriteError::Io(error) => error,
    })?;

    let mut left = Vec::new();
    for step in steps {
        let found = workspace.stamp(&step.path)?;
        let is = |state| is_in_state(workspace, set, &step.path, found.as_ref(), state);
        if step.before.is_folder() || found.is_none() || is(&step.after) {
            continue;
        } else if open.contains(&step.path) && is(&step.before) {
            return Err(io::Error::other(format!(
                "another program has {:?} open for writing",
                step.path
            )));
        }
        left.push(step.path);
    }
    Ok(left)
}
