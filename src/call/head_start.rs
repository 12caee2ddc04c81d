//! A command's head start on a published skill. The store says which version an id means, and is slow to open. So a
//! command leaves a note of the answer, and the next has that version's sandbox built while it opens the store.
//!
//! A note decides nothing. The call resolves its name as any other, and gets the skill that was loaded ahead only if
//! that is the same release on the same terms. One that is stale, damaged or absent costs time, so no error is reported.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;

use serde::{Deserialize, Serialize};

use super::Sandbox;
use super::resolve::unload_idle;
use crate::json;
use crate::skill::id::{SkillName, Which};
use crate::skill::{Grants, Start};
use crate::store::{Aliases, Release, Store};
use crate::sync::lock;

/// In the state folder, with a note for each id.
const FOLDER: &str = "expected";

#[derive(PartialEq, Deserialize, Serialize)]
struct Note {
    lineage: String,
    release: Release,
}

/// What a name was taken to mean, until the store has said.
pub struct Guess {
    name: SkillName,
    note: Option<Note>,
}

impl Sandbox {
    /// For a call that follows at once. If `name` is for a stable version, this loads the one that it meant the last time.
    pub(crate) fn head_start(&self, name: &str, flags: &Grants) {
        let name = SkillName::try_from(name.to_owned()).ok();
        let name = name.filter(|name| name.which == Which::Stable);
        let (Some(name), Ok(Some(store))) = (name, self.store()) else {
            return;
        };
        let note = fs::read_to_string(store.folder().join(FOLDER).join(name.id.as_str())).ok();
        let note: Option<Note> = note.and_then(|note| serde_json::from_str(&note).ok());
        if let Some(Note { lineage, release }) = &note {
            let _ = self.load_release(store, lineage, release, flags, Start::Warm);
        }
        *lock(&self.guess) = Some(Guess { name, note });
    }

    /// Takes what the store has for `name`. If the guess was wrong, this unloads its skill and mends its note.
    pub(super) fn check_guess(
        &self,
        store: &Store,
        name: &SkillName,
        found: Option<(&Aliases, &Release)>,
    ) {
        let Some(guess) = lock(&self.guess).take_if(|guess| guess.name == *name) else {
            return;
        };
        // A canary takes some of the calls, and a wrong guess costs more than none.
        let certain = found.filter(|(aliases, _)| aliases.canary.is_none());
        let note = certain.map(|(aliases, release)| Note {
            lineage: aliases.lineage.clone(),
            release: release.clone(),
        });
        if note == guess.note {
            return;
        }
        unload_idle(&mut lock(&self.loaded));
        let folder = store.folder().join(FOLDER);
        let path = folder.join(name.id.as_str());
        let _ = match note {
            Some(note) => DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(folder)
                .and_then(|()| fs::write(path, json::to_string(&note))),
            None => fs::remove_file(path),
        };
    }
}
