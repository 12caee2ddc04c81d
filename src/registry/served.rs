//! What a server adds to the published skills: the skills of its folders, and standbys. Both are empty outside a
//! server.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;

use super::skill::Skill;
use crate::base::id::SkillName;
use crate::base::sync::lock;
use crate::result::Failure;

/// The skills of the folders that are served, by id. An error says why one has never loaded.
#[derive(Default)]
pub struct Served(Mutex<BTreeMap<String, Result<Skill, Failure>>>);

impl Served {
    pub fn replace(&self, skills: BTreeMap<String, Result<Skill, Failure>>) {
        let unloaded = std::mem::replace(&mut *lock(&self.0), skills);
        drop(unloaded);
    }

    pub fn get(&self, id: &str) -> Option<Result<Skill, Failure>> {
        lock(&self.0).get(id).cloned()
    }

    /// The skills that have loaded.
    pub fn all(&self) -> Vec<Skill> {
        lock(&self.0).values().flatten().cloned().collect()
    }
}

/// For each id with a version in breach of its SLA: that version, and the skill that takes its calls meanwhile.
#[derive(Default)]
pub struct Standbys(Mutex<HashMap<String, (String, SkillName)>>);

impl Standbys {
    /// Sends the calls of this version to `standby`, or with `None` back to the version itself.
    pub fn set(&self, id: &str, version: &str, standby: Option<SkillName>) {
        let mut all = lock(&self.0);
        match standby {
            Some(standby) => _ = all.insert(id.into(), (version.into(), standby)),
            None => all.retain(|other, (in_breach, _)| other != id || in_breach != version),
        }
    }

    pub fn get(&self, id: &str, version: &str) -> Option<SkillName> {
        let (in_breach, standby) = lock(&self.0).get(id).cloned()?;
        (in_breach == version).then_some(standby)
    }
}
