//! What a server adds to the pipeline.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use super::progress::Call;
use super::{Sandbox, attempt};
use crate::failure::Failure;
use crate::skill::id::SkillName;
use crate::skill::{Skill, Work};
use crate::sync::lock;

/// It is told of each call that has ended, and of its skill if it had one.
pub type Observer = Box<dyn Fn(&Call, Option<&Skill>) + Send + Sync>;

pub struct Service {
    /// The skills of the folders that are served, by id, or why one has never loaded.
    pub folders: Mutex<BTreeMap<String, Result<Arc<Skill>, Failure>>>,
    /// For each id whose calls go to another skill for now, the version in breach and that skill.
    pub standbys: Mutex<HashMap<String, (String, SkillName)>>,
    pub observer: Observer,
    pub machine_memory: u64,
}

impl Sandbox {
    /// Starts the skill's program for its next call, unless this one went badly.
    pub(super) fn prestart(&self, skill: &Arc<Skill>, call: &Call) {
        let is_well =
            call.result.attempts > 0 && call.result.health != Some(super::Health::Unhealthy);
        if is_well && skill.source.manifest.prestart && self.service.get().is_some() {
            let (skill, env) = (Arc::clone(skill), call.env.clone());
            tokio::spawn(async move {
                if let Work::Program(program) = &skill.work {
                    program
                        .pool
                        .prestart(|root| attempt::ahead(&skill, program, &env, root))
                        .await
                }
            });
        }
    }

    pub(crate) fn served(&self) -> Vec<Arc<Skill>> {
        self.service.get().map_or_else(Vec::new, |service| {
            lock(&service.folders).values().flatten().cloned().collect()
        })
    }

    /// The skill of a served folder, or why it has never loaded.
    pub(crate) fn served_as(&self, id: &str) -> Option<Result<Arc<Skill>, Failure>> {
        lock(&self.service.get()?.folders).get(id).cloned()
    }

    /// Closes the sandboxes that no call has needed since the last time, and unloads the published
    /// skills that then have none.
    pub(crate) fn shrink(&self) {
        lock(&self.loaded).retain(|_, (_, skill)| skill.shrink() || Arc::strong_count(skill) > 1);
        for skill in self.served() {
            skill.shrink();
        }
    }

    /// Takes in an edit of `config.toml`, so that no later call runs under the old grants.
    pub(crate) fn forget_loaded(&self) {
        lock(&self.loaded).clear();
        self.broker.forget();
    }
}
