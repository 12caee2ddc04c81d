//! Changes a workspace whole or not at all.
//!
//! The steps go into a journal before the first is taken, and moving the journal away commits them. Whoever locks the
//! workspace and finds a journal takes its steps back.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::change_set::ChangeSet;
use super::displace::put_back;
use super::kept::Kept;
use super::plan::{Plan, Purpose, Touch};
use super::step::{Step, shown};
use super::tree::{Tree, at};
use super::write::{WriteError, Writer};
use crate::result::{Code, Failure};

/// Nobody holds the lock while a program runs, but a first copy of a large workspace takes minutes.
pub const LOCK_TIMEOUT: Duration = Duration::from_secs(300);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(2);
const MAX_NAMED_CONFLICTS: usize = 20;

// Stored, so its fields and their order must not change.
#[derive(Deserialize, Serialize)]
pub struct Journal {
    execution_id: String,
    pub is_undo: bool,
    /// Only those that had something to do.
    pub steps: Vec<Step>,
}

impl Journal {
    /// `None` if there is none, or it was not written to its end.
    pub fn read(path: &Path) -> io::Result<Option<Self>> {
        match fs::read(path) {
            Ok(bytes) => Ok(postcard::from_bytes(&bytes).ok()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }
}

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
        if !self.kept.journal.try_exists()? {
            return Ok(None);
        }
        let Some(journal) = Journal::read(&self.kept.journal)? else {
            return fs::remove_file(&self.kept.journal).map(|()| None);
        };
        let id = &journal.execution_id;
        let notes = self.roll_back(&ChangeSet::open(&self.kept.changes(), id)?, journal.steps)?;
        let command = if journal.is_undo { "undo" } else { "apply" };
        Ok(Some(format!(
            "an interrupted change to {} was rolled back; `sandbox {command} {id}` makes it again{notes}",
            self.kept.workspace.display()
        )))
    }

    /// A path that somebody else has changed since is left as it is. Returns a sentence to add for each file of theirs that
    /// had to be given a new name.
    fn roll_back(&self, set: &ChangeSet, steps: Vec<Step>) -> io::Result<String> {
        let writer = Writer {
            workspace: &self.tree,
            set,
            time: None,
        };
        writer.remove_staged(&steps);
        let mut notes = String::new();
        for step in &steps {
            if let Some(kept) = put_back(&self.tree, set, step).map_err(at(&step.path))? {
                notes += &format!(
                    ". Somebody wrote to {:?} both before and after it was replaced, and the other version is in {:?}",
                    shown(&step.path),
                    shown(kept)
                );
            }
        }
        let reversed = steps.into_iter().map(Step::reversed).collect();
        let plan = Plan::new(&self.tree, set, reversed, Purpose::RollBack)?;
        writer.write(&plan.steps).map_err(|error| match error {
            WriteError::Conflict(path, _) => {
                io::Error::other(format!("another program is writing to {path:?}{notes}"))
            }
            WriteError::Io(error) => error,
        })?;
        fs::remove_file(&self.kept.journal)?;
        sync_folder_of(&self.kept.journal)?;
        Ok(notes)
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
            return Err(conflict(plan.conflicts, Touch::Changed, is_undo));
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
            time,
        };
        let written = self
            .begin(&journal, &done)
            .map_err(WriteError::Io)
            .and_then(|()| {
                writer.write(&plan.steps)?;
                Ok(fs::rename(&self.kept.journal, &done)?)
            });
        let mut failure = match written {
            // The change is made, and a power cut before this flush would only roll it back whole.
            Ok(()) => {
                let _ = sync_folder_of(&done);
                return Ok(journal.steps);
            }
            Err(WriteError::Conflict(path, touch)) => conflict(vec![path], touch, is_undo),
            Err(WriteError::Io(error)) => cannot_change(error),
        };
        if self.kept.journal.exists() {
            failure.message += &self.roll_back(set, journal.steps).unwrap_or_else(|error| {
                format!(". Rolling back failed too, and the next command tries again: {error}")
            });
        }
        Err(failure)
    }

    fn begin(&self, journal: &Journal, done: &Path) -> io::Result<()> {
        // The change set must be found after a power cut.
        sync_folder_of(done)?;
        let mut file = File::create(&self.kept.journal)?;
        file.write_all(&postcard::to_stdvec(journal).map_err(io::Error::other)?)?;
        // `undo` goes by this time, and the file system's own is too coarse to order two transactions.
        file.set_modified(SystemTime::now())?;
        file.sync_all()?;
        sync_folder_of(&self.kept.journal)
    }
}

fn sync_folder_of(path: &Path) -> io::Result<()> {
    File::open(path.parent().ok_or(io::ErrorKind::InvalidInput)?)?.sync_all()
}

fn conflict(mut paths: Vec<OsString>, touch: Touch, is_undo: bool) -> Failure {
    paths.sort();
    let named = Vec::from_iter(paths.iter().take(MAX_NAMED_CONFLICTS).map(shown));
    let others = match paths.len() - 1 {
        0 => String::new(),
        1 => " and 1 other path".into(),
        more => format!(" and {more} other paths"),
    };
    let cause = match touch {
        Touch::Changed => format!("somebody else has changed {:?}{others} meanwhile", named[0]),
        Touch::OpenForWriting => format!("another program has {:?} open for writing", named[0]),
    };
    let suggestion = match (touch, is_undo) {
        (Touch::OpenForWriting, _) => "Close the file there, or stop that program, and try again.",
        (Touch::Changed, true) => "Undo the later calls first, or take back your own edits.",
        (Touch::Changed, false) => {
            "Make the call again, so that it starts from the files as they are now."
        }
    };
    let done = if is_undo { "undone" } else { "applied" };
    Code::WORKSPACE_CONFLICT
        .because(format!("{cause}, so nothing was {done}"))
        .suggest(suggestion)
        .detail("paths", named)
}
