//! Compares steps with the workspace as it is now, and finds those that somebody else's changes are in the way of.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;

use super::change_set::{ChangeSet, have_same_bytes};
use super::step::{State, Step};
use super::tree::{Stamp, Tree, at, parent_of};
use super::{git, git_index};
use crate::policy::git_settings::is_dot_git;

/// A step that can be taken.
pub struct Planned {
    pub step: Step,
    /// What is at its path now.
    pub found: Option<Stamp>,
}

/// What somebody else has done to a step's file since the plan was made.
#[derive(Clone, Copy, PartialEq)]
pub enum Interference {
    Changed,
    /// Whatever they write from now on would go to a file that has lost its name.
    OpenForWriting,
}

impl Planned {
    /// Compares what is at `path` with what the plan found.
    pub fn interference(&self, workspace: &Tree, path: &OsStr) -> io::Result<Option<Interference>> {
        // Asked first, so that a write which ends between the two questions shows in the stamp.
        if workspace.is_open_for_writing(path) {
            return Ok(Some(Interference::OpenForWriting));
        }
        // `changed` is left out, as a rename changes it. So does replacing another of the file's hard links.
        let essence = |stamp: Stamp| {
            let rest = (stamp.mode, stamp.size, stamp.modified);
            (stamp.inode, (!stamp.is_folder()).then_some(rest))
        };
        let is_changed = workspace.stamp(path)?.map(essence) != self.found.map(essence);
        Ok(is_changed.then_some(Interference::Changed))
    }
}

/// A step that has nothing left to do is in neither list.
#[derive(Default)]
pub struct Plan {
    pub steps: Vec<Planned>,
    pub conflicts: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Change,
    /// The steps take back a transaction that stopped anywhere, even between removing a file and making its folder.
    RollBack,
}

impl Plan {
    pub fn new(
        workspace: &Tree,
        set: &ChangeSet,
        steps: Vec<Step>,
        purpose: Purpose,
    ) -> io::Result<Self> {
        let mut plan = Self::default();
        let mut present = Vec::new();
        // Whether each path of a step so far will be a folder.
        let mut will_be_folder = HashMap::new();
        for mut step in steps {
            let path = step.path.clone();
            let found = workspace.stamp(&path).map_err(at(&path))?;
            // An earlier try may have made the folder, and been killed before it set the mode and the owner.
            if purpose == Purpose::RollBack
                && step.after.is_folder()
                && found.is_some_and(|found| found.is_folder())
            {
                step.before = step.after.clone();
            }
            let is = |state| is_in_state(workspace, set, &path, found.as_ref(), state);
            let is_ready = is(&step.before);
            // Two calls may both add a folder, or delete a file. If both made the same edit, one may be a lost update.
            let is_done =
                !is_ready && (step.before.is_absent() || step.after.is_absent()) && is(&step.after);
            let is_halfway =
                purpose == Purpose::RollBack && found.is_none() && step.removes() && !is_done;
            if is_halfway {
                step.before = State::Absent;
            }
            let has_folder = step.after.is_absent()
                || match will_be_folder.get(parent_of(&path)) {
                    Some(known) => *known,
                    None => workspace
                        .stamp(parent_of(&path))?
                        .is_some_and(|stamp| stamp.is_folder()),
                };
            let is_blocked = purpose == Purpose::Change
                && (is_locked_by_git(workspace, &path) || has_other_mode(&step, found.as_ref()));
            if is_done {
                present.extend(found.map(|found| (path, found.inode)));
            } else if (is_ready || is_halfway) && has_folder && !is_blocked {
                will_be_folder.insert(path, step.after.is_folder());
                plan.steps.push(Planned { step, found });
            } else {
                plan.conflicts.push(path);
            }
        }
        // Where case is ignored, what seems to be there already may be a file that another step removes.
        let changing: HashSet<_> = plan
            .steps
            .iter()
            .filter_map(|planned| Some(planned.found?.inode))
            .collect();
        let aliases = present
            .into_iter()
            .filter(|(_, inode)| changing.contains(inode));
        plan.conflicts.extend(aliases.map(|(path, _)| path));
        plan.keep_folders_in_use(workspace)?;
        Ok(plan)
    }

    /// Git takes a folder of any name for a repository if it has the right entries, and then runs what its `config`
    /// says. What one call leaves has been checked for that. This finds a repository that would come of a call's files
    /// and the workspace's together, such as another call's.
    pub fn refuse_assembled_repositories(&mut self, workspace: &Tree) {
        let steps = self.steps.iter().map(|planned| &planned.step);
        let is_entry = |step: &&Step| {
            let name = Path::new(&step.path).file_name().unwrap_or_default();
            git::SIGNS
                .iter()
                .chain(&git::RUNNABLE)
                .any(|known| name == *known)
        };
        let entries: HashMap<_, _> = steps
            .filter(is_entry)
            .map(|step| (Path::new(&step.path), step))
            .collect();
        for (path, _) in entries.iter().filter(|(_, step)| step.before.is_absent()) {
            let folder = Path::new(parent_of(path.as_os_str()));
            let step_of = |name: &str| entries.get(&*folder.join(name));
            let is_there =
                |name: &str| matches!(workspace.stamp(folder.join(name).as_os_str()), Ok(Some(_)));
            let is_added = |name: &str| step_of(name).is_some_and(|step| step.before.is_absent());
            let will_be_there = |name: &str| {
                step_of(name).map_or_else(|| is_there(name), |step| !step.after.is_absent())
            };
            if git_index::git_folder(folder.as_os_str()).is_some()
                || !git::is_git_folder(will_be_there)
            {
                continue;
            }
            let adopts = !git::is_git_folder(is_there) && git::RUNNABLE.into_iter().any(is_there);
            let completes =
                !git::is_git_folder(is_added) && git::RUNNABLE.into_iter().any(is_added);
            if adopts || completes {
                self.conflicts.push(path.into());
            }
        }
    }

    /// A folder in which somebody else has put something stays. That is a conflict only if a file is to replace it, or
    /// it is a repository, of which a part is of no use.
    fn keep_folders_in_use(&mut self, workspace: &Tree) -> io::Result<()> {
        let mut removed = HashSet::new();
        let mut steps = Vec::new();
        while let Some(planned) = self.steps.pop() {
            let step = &planned.step;
            if step.removes() && step.before.is_folder() {
                let names = workspace.list(&step.path).map_err(at(&step.path))?;
                if !names
                    .iter()
                    .all(|name| removed.contains(Path::new(&step.path).join(name).as_os_str()))
                {
                    if !step.after.is_absent() || is_dot_git(Path::new(&step.path)) {
                        self.conflicts.push(planned.step.path);
                    }
                    continue;
                }
            }
            if step.after.is_absent() {
                removed.insert(step.path.clone());
            }
            steps.push(planned);
        }
        steps.reverse();
        self.steps = steps;
        Ok(())
    }
}

/// Whether the step changes only a folder's mode, and somebody else has changed that too.
fn has_other_mode(step: &Step, found: Option<&Stamp>) -> bool {
    match (&step.before, &step.after, found) {
        (State::Folder { mode: before }, State::Folder { mode: after }, Some(found)) => {
            ![*before, *after].contains(&found.permissions())
        }
        _ => false,
    }
}

/// Whether the user's git is about to replace `path`.
fn is_locked_by_git(workspace: &Tree, path: &OsStr) -> bool {
    let is_in_git_folder = git_index::git_folder(parent_of(path)).is_some();
    is_in_git_folder
        && matches!(
            workspace.stamp(Path::new(path).with_added_extension("lock").as_os_str()),
            Ok(Some(_))
        )
}

/// What cannot be read is in no state.
pub fn is_in_state(
    workspace: &Tree,
    set: &ChangeSet,
    path: &OsStr,
    found: Option<&Stamp>,
    state: &State,
) -> bool {
    let Some(found) = found else {
        return state.is_absent();
    };
    match state {
        State::Absent | State::Lost => false,
        State::Folder { .. } => found.is_folder(),
        State::Link(target) => workspace.read_link(path).is_ok_and(|now| now == *target),
        State::File(content) if content.source == Some(*found) => true,
        State::File(content) => {
            let compare = || -> io::Result<bool> {
                if git_index::is_index(path)
                    && let Some(staged) = git_index::staged(set.reader(content)?)
                {
                    return Ok(git_index::staged(workspace.file(path)?) == Some(staged));
                }
                Ok(found.size == content.length
                    && found.permissions() == content.mode & 0o777
                    && have_same_bytes(workspace.file(path)?, set.reader(content)?)?)
            };
            found.is_file() && compare().unwrap_or(false)
        }
    }
}
