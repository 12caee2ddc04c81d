//! Replaces or removes a file that somebody else may be writing at that moment.
//!
//! A check before a rename cannot see a write that comes between the two. So the old file is first moved aside, where
//! no program finds it, and is deleted only if it is still untouched there. Otherwise rolling back puts it in its place
//! again.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;

use rustix::fs::{self, AtFlags, RenameFlags};
use rustix::io::Errno;
use uuid::Uuid;

use super::change_set::ChangeSet;
use super::plan::{Interference, Planned, is_in_state};
use super::step::Step;
use super::tree::Tree;

/// What became of the file that a step had left aside.
pub enum Aside {
    /// There was none, or none that the change set lacks.
    Nothing,
    /// Somebody had touched it, and it is in its place again.
    Returned,
    /// The file in its place holds somebody's work too, so it got this path.
    Renamed(OsString),
}

/// Moves the step's file aside. The file `staged`, in the same folder, takes its place in the same instant. Returns
/// what somebody else did to the old file, which then stays aside.
pub fn displace(
    workspace: &Tree,
    set: &ChangeSet,
    planned: &Planned,
    staged: Option<&str>,
) -> io::Result<Option<Interference>> {
    let (folder, name) = workspace.parent(&planned.step.path)?;
    let aside = aside_name(set, &planned.step);
    if let Some(staged) = staged {
        // A staged file may be half written. One that is aside never is, so any other content there is somebody's.
        fs::renameat(&folder, staged, &folder, &aside)?;
        match fs::renameat_with(&folder, &aside, &folder, name, RenameFlags::EXCHANGE) {
            // NFS has no such flag.
            Err(Errno::INVAL) => {
                return Ok(fs::renameat(&folder, &aside, &folder, name).map(|()| None)?);
            }
            exchanged => exchanged?,
        }
    } else {
        fs::renameat(&folder, name, &folder, &aside)?;
    }
    let interference = planned.interference(workspace, &beside(&planned.step, &aside))?;
    if interference.is_none() {
        fs::unlinkat(&folder, &aside, AtFlags::empty())?;
    }
    Ok(interference)
}

pub fn put_back(workspace: &Tree, set: &ChangeSet, step: &Step) -> io::Result<Aside> {
    let aside = aside_name(set, step);
    let aside_path = beside(step, &aside);
    if workspace.stamp(&aside_path)?.is_none() {
        return Ok(Aside::Nothing);
    }
    let (folder, name) = workspace.parent(&step.path)?;
    // The change set has a copy of such a file.
    let is_spare = |path: &OsStr| -> io::Result<bool> {
        if workspace.is_open_for_writing(path) {
            return Ok(false);
        }
        let found = workspace.stamp(path)?;
        let is = |state| is_in_state(workspace, set, path, found.as_ref(), state);
        let is_folder = found.is_some_and(|found| found.is_folder());
        Ok(!is_folder && (is(&step.before) || is(&step.after)))
    };
    let delete = || fs::unlinkat(&folder, &aside, AtFlags::empty());
    if is_spare(&aside_path)? {
        delete()?;
        return Ok(Aside::Nothing);
    } else if workspace.stamp(&step.path)?.is_none() {
        workspace.rename_to_new(&aside_path, &step.path)?;
        return Ok(Aside::Returned);
    } else if is_spare(&step.path)? {
        fs::renameat_with(&folder, &aside, &folder, name, RenameFlags::EXCHANGE)?;
        if is_spare(&aside_path)? {
            delete()?;
            return Ok(Aside::Returned);
        }
    }
    let kept = beside(step, &format!("sandbox-conflict-{}", Uuid::new_v4()));
    workspace.rename_to_new(&aside_path, &kept)?;
    Ok(Aside::Renamed(kept))
}

fn aside_name(set: &ChangeSet, step: &Step) -> String {
    set.temporary_name(step, "aside")
}

fn beside(step: &Step, name: &str) -> OsString {
    Path::new(&step.path).with_file_name(name).into()
}
