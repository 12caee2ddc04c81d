//! A call's changes, between the end of its program and the verdict on its output.

use rustix::fs::futimens;
use tokio_util::sync::CancellationToken;

use super::capture::Touch;
use super::change_set::ChangeSet;
use super::kept::Kept;
use super::step::report;
use super::transaction::Locked;
use super::tree::{Stamp, Tree, modified_at};
use crate::result::{Changes, Failure};

/// They are kept aside already, so dropping this loses nothing.
pub struct Pending {
    pub(super) kept: Kept,
    /// `None` if nothing changed.
    pub(super) set: Option<ChangeSet>,
    pub(super) touches: Vec<Touch>,
    pub(super) is_dry_run: bool,
    /// What was left out or masked.
    pub warnings: Vec<String>,
}

pub struct Concluded {
    pub changes: Option<Changes>,
    /// Why the changes of a call that succeeded could not be applied.
    pub failure: Option<Failure>,
    pub warnings: Vec<String>,
}

impl Pending {
    /// Applies the changes if the call has succeeded and is no dry run. This blocks.
    pub fn conclude(mut self, has_succeeded: bool) -> Concluded {
        let must_apply = has_succeeded && !self.is_dry_run;
        let failure = if must_apply { self.apply().err() } else { None };
        Concluded {
            changes: self
                .set
                .map(|set| report(&set.steps, must_apply && failure.is_none())),
            failure,
            warnings: self.warnings,
        }
    }

    fn apply(&mut self) -> Result<(), Failure> {
        if let Some(set) = &self.set {
            let mut locked = Locked::new(&self.kept, &CancellationToken::new())?;
            self.warnings.extend(locked.warning.take());
            // `sandbox apply` may have been quicker.
            if !self.kept.done(&set.execution_id).exists() {
                locked.change(set, set.steps.clone(), false, None)?;
            }
        }
        // A time is no part of the transaction: one that is not set only makes `make` do some work again.
        if let Ok(workspace) = Tree::open(&self.kept.workspace) {
            for touch in &self.touches {
                if let Ok(file) = workspace.file(&touch.path)
                    && Stamp::of(&file).is_ok_and(|stamp| stamp == touch.original)
                {
                    let _ = futimens(file, &modified_at(touch.modified));
                }
            }
        }
        Ok(())
    }
}
