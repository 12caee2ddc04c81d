//! Changes a workspace whole or not at all.
//!
//! The steps go into a journal before the first is taken, and moving the journal away commits them. Whoever locks the
//! workspace and finds a journal takes its steps back.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

use super::change_set::ChangeSet;
use super::journal::{Journal, Phase, set_phase, sync_folder_of};
use super::kept::Kept;
use super::plan::{Interference, Plan, Purpose};
use super::roll_back::roll_back;
use super::step::{Step, shown};
use super::tree::Tree;
use super::write::{WriteError, Writer};
use crate::result::{Code, Failure};

/// Nobody holds the lock while a program runs, but a first copy of a large workspace takes minutes.
pub const LOCK_TIMEOUT: Duration = Duration::from_secs(300);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(2);
const MAX_NAMED_CONFLICTS: usize = 20;

/// A workspace that no other supervisor reads or changes, and that has no transaction half done.
pub struct Locked<'a> {
    kept: &'a Kept,
    pub tree: Tree,
    /// Says so if an interrupted transaction had to be rolled back.
    pub warning: Option<String>,
    _lock: File,
}

/// Rolls back every transaction whose process has died. Returns a line about each.
pub fn recover_all(state_folder: &Path) -> Vec<String> {
    let recover =
        |kept: Kept| match Locked::within(&kept, Duration::ZERO, &CancellationToken::new()) {
            Ok(locked) => locked.warning,
            // It is under way, or its disk is not mounted now.
            Err(failure) if failure.is(Code::BUSY) || !kept.workspace.exists() => None,
            Err(failure) => Some(failure.message),
        };
    Kept::with_journals(state_folder)
        .into_iter()
        .filter_map(recover)
        .collect()
}

impl<'a> Locked<'a> {
    pub fn new(kept: &'a Kept, cancel: &CancellationToken) -> Result<Self, Failure> {
        Self::within(kept, LOCK_TIMEOUT, cancel)
    }

    /// The lock is on the folder itself, so that it holds for supervisors with other state folders too.
    pub fn within(
        kept: &'a Kept,
        timeout: Duration,
        cancel: &CancellationToken,
    ) -> Result<Self, Failure> {
        let cannot_open = |error| kept.failure("open", &error);
        let tree = Tree::open(&kept.workspace).map_err(cannot_open)?;
        let lock = tree.folder("".as_ref()).map_err(cannot_open)?;
        let began = Instant::now();
        loop {
            match lock.try_lock() {
                Ok(()) => break,
                Err(TryLockError::Error(error)) => return Err(kept.failure("lock", &error)),
                Err(_) if began.elapsed() >= timeout || cancel.is_cancelled() => {
                    return Err(Code::BUSY.because(format!(
                        "another process keeps the workspace {} locked",
                        kept.workspace.display()
                    )));
                }
                Err(_) => std::thread::sleep(LOCK_POLL_INTERVAL),
            }
        }
        let mut locked = Self {
            kept,
            tree,
            warning: None,
            _lock: lock,
        };
        locked.warning = locked.recover().map_err(|error| {
            kept.failure("roll back an interrupted change to", &error)
                .suggest(format!(
                    "Mend that. To leave the files as they are, delete {}.",
                    kept.journal.display()
                ))
        })?;
        Ok(locked)
    }

    fn recover(&self) -> io::Result<Option<String>> {
        let Some((journal, notes)) = self.roll_back()? else {
            return Ok(None);
        };
        let command = if journal.is_undo { "undo" } else { "apply" };
        Ok(Some(format!(
            "an interrupted change to {} was rolled back; `sandbox {command} {}` makes it again{notes}",
            self.kept.workspace.display(),
            journal.execution_id
        )))
    }

    /// Rolls back the transaction in the journal, if there is one. Returns it, with what to tell the user.
    fn roll_back(&self) -> io::Result<Option<(Journal, String)>> {
        let path = &self.kept.journal;
        if !path.try_exists()? {
            return Ok(None);
        }
        let Some((journal, phase)) = Journal::read(path)? else {
            return fs::remove_file(path).map(|()| None);
        };
        let set = ChangeSet::open(&self.kept.changes(), &journal.execution_id)?;
        let notes = roll_back(&self.tree, &set, path, phase, &journal.steps)?;
        Ok(Some((journal, notes)))
    }

    /// Takes `steps`, whose files are in `set`. They get the time `time`, if there is one. Returns those that had
    /// something to do.
    pub fn change(
        &self,
        set: &ChangeSet,
        steps: Vec<Step>,
        is_undo: bool,
        time: Option<i64>,
    ) -> Result<Vec<Step>, Failure> {
        let cannot_change = |error| self.kept.failure("change", &error);
        let mut plan = Plan::new(&self.tree, set, steps, Purpose::Change).map_err(cannot_change)?;
        if !is_undo {
            plan.refuse_assembled_repositories(&self.tree);
        }
        if !plan.conflicts.is_empty() {
            return Err(conflict(plan.conflicts, Interference::Changed, is_undo));
        }
        let journal = Journal {
            execution_id: set.execution_id.clone(),
            is_undo,
            steps: plan
                .steps
                .iter()
                .map(|planned| planned.step.clone())
                .collect(),
        };
        let done = self.kept.done(&set.execution_id);
        let writer = Writer {
            workspace: &self.tree,
            set,
            purpose: Purpose::Change,
            time,
        };
        let write = || {
            // The change set must be found after a power cut.
            sync_folder_of(&done)?;
            journal.write(&self.kept.journal)?;
            let staged = writer.stage(&plan.steps)?;
            set_phase(&self.kept.journal, Phase::Placing)?;
            writer.place(staged)?;
            Ok(fs::rename(&self.kept.journal, &done)?)
        };
        let mut failure = match write() {
            // The change is made, and a power cut before this flush would only roll it back whole.
            Ok(()) => {
                let _ = sync_folder_of(&done);
                return Ok(journal.steps);
            }
            Err(WriteError::Conflict(path, interference)) => {
                conflict(vec![path], interference, is_undo)
            }
            Err(WriteError::Io(error)) => cannot_change(error),
        };
        failure.message += &match self.roll_back() {
            Ok(rolled_back) => rolled_back.map(|(_, notes)| notes).unwrap_or_default(),
            Err(error) => {
                format!(". Rolling back failed too, and the next command tries again: {error}")
            }
        };
        Err(failure)
    }
}

fn conflict(mut paths: Vec<OsString>, interference: Interference, is_undo: bool) -> Failure {
    paths.sort();
    let named = Vec::from_iter(paths.iter().take(MAX_NAMED_CONFLICTS).map(shown));
    let others = match paths.len() - 1 {
        0 => String::new(),
        1 => " and 1 other path".into(),
        more => format!(" and {more} other paths"),
    };
    let cause = match interference {
        Interference::Changed => {
            format!("somebody else has changed {:?}{others} meanwhile", named[0])
        }
        Interference::OpenForWriting => {
            format!("another program has {:?} open for writing", named[0])
        }
    };
    let suggestion = match (interference, is_undo) {
        (Interference::OpenForWriting, _) => {
            "Stop that program, and try again. If the file takes this command's own output, put it outside the workspace."
        }
        (Interference::Changed, true) => "Undo the later calls first, or take back your own edits.",
        (Interference::Changed, false) => {
            "Make the call again, so that it starts from the files as they are now."
        }
    };
    let done = if is_undo { "undone" } else { "applied" };
    Code::WORKSPACE_CONFLICT
        .because(format!("{cause}, so nothing was {done}"))
        .suggest(suggestion)
        .detail("paths", named)
}
