//! A command's head start on a published skill. The store says which version an id means, and is slow to open. So a
//! command leaves a note of the answer, and the next has that version's sandbox built while it opens the store.
//!
//! A note decides nothing. The call resolves its name as any other, and gets the skill that was loaded ahead only if
//! that is the same release on the same terms. One that is stale, damaged or absent costs time, so no error is reported.

use std::fs;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Sandbox;
use super::resolve::unload_idle;
use crate::failure::Failure;
use crate::json;
use crate::skill::id::{SkillId, SkillName, Which};
use crate::skill::{Grants, Start};
use crate::store::{Release, Store, Tx};
use crate::sync::lock;

/// In the state folder, with a note for each id.
const FOLDER: &str = "expected";

#[derive(PartialEq, Deserialize, Serialize)]
struct Note {
    lineage: String,
    release: Release,
}

pub struct HeadStart<'a> {
    sandbox: &'a Sandbox,
    store: &'a Store,
    id: SkillId,
    note: Option<Note>,
}

impl Sandbox {
    /// Loads the version that `name` meant the last time. `None` unless that is a name for the stable one.
    pub(crate) fn head_start(&self, name: &str, flags: &Grants) -> Option<HeadStart<'_>> {
        let SkillName { id, which, .. } = name.to_owned().try_into().ok()?;
        let store = self.store().ok()?.filter(|_| which == Which::Stable)?;
        let note = fs::read_to_string(path(store, &id)).ok();
        let note: Option<Note> = note.and_then(|note| serde_json::from_str(&note).ok());
        if let Some(Note { lineage, release }) = &note {
            let _ = self.load_release(store, lineage, release, flags, Start::Warm);
        }
        Some(HeadStart {
            sandbox: self,
            store,
            id,
            note,
        })
    }
}

impl HeadStart<'_> {
    /// Brings the note up to date, and unloads the skill of one that was not.
    pub fn correct(self) {
        let Ok(current) = self.store.read(|tx| current(tx, &self.id)) else {
            return;
        };
        if current == self.note {
            return;
        }
        unload_idle(&mut lock(&self.sandbox.loaded));
        let path = path(self.store, &self.id);
        let _ = match current {
            Some(note) => fs::create_dir_all(self.store.folder().join(FOLDER))
                .and_then(|()| fs::write(path, json::to_string(&note))),
            None => fs::remove_file(path),
        };
    }
}

/// `None` while a canary takes some of the calls: a wrong guess costs more than none.
fn current(tx: &Tx, id: &SkillId) -> Result<Option<Note>, Failure> {
    let aliases = tx.aliases(id.as_str())?;
    let Some(aliases) = aliases.filter(|aliases| aliases.canary.is_none()) else {
        return Ok(None);
    };
    let (release, lineage) = (tx.release(id.as_str(), &aliases.stable)?, aliases.lineage);
    Ok(release.map(|release| Note { lineage, release }))
}

fn path(store: &Store, id: &SkillId) -> PathBuf {
    store.folder().join(FOLDER).join(id.as_str())
}
