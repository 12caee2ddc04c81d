//! Finds a call's change set again, to show, apply or undo it.

use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::time::SystemTime;

use tokio_util::sync::CancellationToken;

use super::change_set::ChangeSet;
use super::diff;
use super::handle::Workspace;
use super::journal::Journal;
use super::kept::{Kept, MAX_AGE, MAX_SETS};
use super::step::{State, Step, inverse, report};
use super::transaction::Locked;
use super::tree;
use crate::result::{Changes, Code, Failure};

/// Which call's changes are meant.
#[derive(Clone, Copy)]
pub enum Wanted<'a> {
    Call(&'a str),
    Last,
    /// The last that were applied, and not undone.
    LastApplied,
}

/// One call's changes.
pub struct Recorded {
    kept: Kept,
    set: ChangeSet,
}

impl Recorded {
    /// Looks in `workspace`. Without one, a call's id is looked for in all workspaces. The last call is then that of
    /// the nearest workspace around `current_folder`, or if there is none, that of the workspace with the last change.
    pub fn find(
        state_folder: &Path,
        workspace: Option<&Workspace>,
        current_folder: Option<&Path>,
        wanted: Wanted,
    ) -> Result<Self, Failure> {
        let mut places = match workspace {
            Some(workspace) => vec![Kept::new(state_folder, workspace.path())],
            None => Kept::all(state_folder),
        };
        if !matches!(wanted, Wanted::Call(_)) {
            places.sort_by_cached_key(|kept| {
                let is_around =
                    current_folder.is_some_and(|folder| folder.starts_with(&kept.workspace));
                let last = kept
                    .sets()
                    .first()
                    .and_then(|(_, status)| status.modified().ok());
                (is_around.then(|| kept.workspace.as_os_str().len()), last)
            });
            places = Vec::from_iter(places.pop());
        }
        for kept in &places {
            let mut ids = kept.sets().into_iter().map(|(id, _)| id);
            let id = match wanted {
                Wanted::Call(wanted) => ids.find(|id| id.eq_ignore_ascii_case(wanted)),
                Wanted::Last => ids.next(),
                Wanted::LastApplied => last_applied(kept, ids),
            };
            if let Some(id) = id {
                let set = ChangeSet::open(&kept.changes(), &id)
                    .map_err(|error| kept.failure("read the changes to", &error))?;
                return Ok(Self {
                    kept: kept.clone(),
                    set,
                });
            }
        }
        let place = places.first().map_or("a workspace".into(), |kept| {
            kept.workspace.display().to_string()
        });
        let message = match wanted {
            Wanted::Call(id) => format!("no changes are kept for the call {id:?}"),
            Wanted::Last => format!("no changes to {place} are kept"),
            Wanted::LastApplied => format!("no change to {place} is left to undo"),
        };
        Err(Code::RECORD_NOT_FOUND.because(message).suggest(format!(
            "Those of a workspace's last {MAX_SETS} calls that changed something are kept, for {} days. A flow's are under its steps' ids.",
            MAX_AGE.as_secs() / 86_400
        )))
    }

    pub fn execution_id(&self) -> &str {
        &self.set.execution_id
    }

    pub fn workspace(&self) -> &Path {
        &self.kept.workspace
    }

    /// The steps that are in effect now. `None` if the changes are not applied.
    fn applied_steps(&self) -> Result<Option<Vec<Step>>, Failure> {
        let done = Journal::read(&self.kept.done(self.execution_id()));
        let done = done.map_err(|error| self.kept.failure("read the changes to", &error))?;
        Ok(done
            .filter(|(done, _)| !done.is_undo)
            .map(|(done, _)| done.steps))
    }

    pub fn changes(&self) -> Result<Changes, Failure> {
        Ok(report(&self.set.steps, self.applied_steps()?.is_some()))
    }

    /// Writes a unified diff, which is safe to show on a terminal.
    pub fn diff(&self, out: &mut impl io::Write) -> io::Result<()> {
        diff::write(&self.set, out)
    }

    /// The files get the present time, as after `git checkout`: `make` would not notice an older one.
    pub fn apply(&self) -> Result<Changes, Failure> {
        let locked = Locked::new(&self.kept, &CancellationToken::new())?;
        if self.applied_steps()?.is_some() {
            return Err(self.refusal("are applied already"));
        }
        locked.change(&self.set, self.set.steps.clone(), false, Some(tree::now()))?;
        Ok(report(&self.set.steps, true))
    }

    /// Returns what taking the changes back has changed.
    pub fn undo(&self) -> Result<Changes, Failure> {
        let locked = Locked::new(&self.kept, &CancellationToken::new())?;
        let steps = self
            .applied_steps()?
            .ok_or_else(|| self.refusal("are not applied"))?;
        let taken = locked.change(&self.set, inverse(&steps), true, Some(tree::now()))?;
        Ok(report(&taken, true))
    }

    fn refusal(&self, reason: &str) -> Failure {
        Code::CHANGE_REFUSED.because(format!(
            "the changes of the call {} {reason}",
            self.execution_id()
        ))
    }
}

fn last_applied(kept: &Kept, ids: impl Iterator<Item = String>) -> Option<String> {
    let when = |id: String| Some((kept.done(&id).metadata().ok()?.modified().ok()?, id));
    let mut done: Vec<(SystemTime, String)> = ids.filter_map(when).collect();
    done.sort();
    let mut ids = done.into_iter().rev().map(|(_, id)| id);
    ids.find(|id| matches!(Journal::read(&kept.done(id)), Ok(Some((done, _))) if !done.is_undo))
}

impl Workspace {
    /// A file as a call left it, if the call added or modified it and it has at most `max_bytes`. This blocks.
    pub(crate) fn read_changed(
        &self,
        state_folder: &Path,
        execution_id: &str,
        path: &str,
        max_bytes: u64,
    ) -> Option<Vec<u8>> {
        let Recorded { set, .. } =
            Recorded::find(state_folder, Some(self), None, Wanted::Call(execution_id)).ok()?;
        match &set
            .steps
            .iter()
            .find(|step| step.path == OsStr::new(path))?
            .after
        {
            State::File(content) if content.length <= max_bytes => set.read(content).ok(),
            _ => None,
        }
    }
}
