//! Reads and changes one skill's health in the store. `health.rs` decides what it becomes.
//!
//! A record is about one content of the skill's folder and one set of grants. Once either changes, the record is
//! ignored.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use crate::base::sync::offload;
use crate::exec::Definition;
use crate::result::{Failure, Health};
use crate::store::{HealthRecord, HealthState, Store};

pub struct StoredHealth<'a> {
    pub store: &'a Store,
    /// The skill's health after the last update.
    pub health: Health,
    subject: Arc<Subject>,
}

struct Subject {
    skill: Arc<Definition>,
    state_folder: PathBuf,
    /// Reading the whole folder is slow, so this is filled only when something counts against the skill.
    digests: OnceLock<Digests>,
}

#[derive(Clone, Default)]
struct Digests {
    content: String,
    grants: String,
}

impl<'a> StoredHealth<'a> {
    pub fn new(store: &'a Store, skill: Arc<Definition>) -> Self {
        let subject = Subject {
            skill,
            state_folder: store.folder().into(),
            digests: OnceLock::new(),
        };
        Self {
            store,
            health: Health::Healthy,
            subject: subject.into(),
        }
    }

    pub fn skill(&self) -> &Definition {
        &self.subject.skill
    }

    /// Whether no update so far has found or left anything that counts against the skill.
    pub fn was_clean(&self) -> bool {
        self.subject.digests.get().is_none()
    }

    /// Applies `change` atomically among all processes, and returns its answer. `change` may run several times: it is
    /// tried on a copy first, and if it changes nothing no write lock is taken.
    pub async fn update<T: Send + 'static>(
        &mut self,
        change: impl Fn(&mut HealthState) -> T + Send + 'static,
    ) -> Result<T, Failure> {
        let subject = Arc::clone(&self.subject);
        let old = self
            .store
            .read(move |tx| tx.health(subject.skill.health_key()))
            .await?;

        let mut state = old
            .as_ref()
            .map(|old| old.state.clone())
            .unwrap_or_default();
        let was_clean = state == HealthState::default();
        change(&mut state);
        if !was_clean || state != HealthState::default() {
            // Compute the digests now on a blocking thread, so that neither this thread nor the store's has to read the
            // folder.
            let subject = Arc::clone(&self.subject);
            offload(move || _ = subject.digests()).await;
        }

        let (mut new, mut answer) = self.subject.apply(old.as_ref(), &change);
        if old.as_ref() != Some(&new) {
            let subject = Arc::clone(&self.subject);
            let write = self.store.write(move |tx| {
                let key = subject.skill.health_key();
                let (new, answer) = subject.apply(tx.health(key)?.as_ref(), &change);
                tx.set_health(key, &new)?;
                Ok((new, answer))
            });
            (new, answer) = write.await?;
        }
        self.health = if new.state.outage.is_some() {
            Health::Unhealthy
        } else {
            Health::Healthy
        };
        Ok(answer)
    }
}

impl Subject {
    fn digests(&self) -> &Digests {
        self.digests.get_or_init(|| {
            let known = self.skill.digest.clone();
            Digests {
                content: known
                    .unwrap_or_else(|| self.skill.source.folder.digest(&self.state_folder)),
                grants: self.skill.granted.digest(),
            }
        })
    }

    /// The record that `change` makes of `old`.
    fn apply<T>(
        &self,
        old: Option<&HealthRecord>,
        change: &impl Fn(&mut HealthState) -> T,
    ) -> (HealthRecord, T) {
        let still_holds = |old: &&HealthRecord| {
            old.state != HealthState::default()
                && old.content_digest == self.digests().content
                && old.grants_digest == self.digests().grants
        };
        let mut state = old
            .filter(still_holds)
            .map(|old| old.state.clone())
            .unwrap_or_default();
        let answer = change(&mut state);
        let digests = if state == HealthState::default() {
            Digests::default()
        } else {
            self.digests().clone()
        };
        let record = HealthRecord {
            skill_id: self.skill.id().into(),
            version: self.skill.version().to_string(),
            content_digest: digests.content,
            grants_digest: digests.grants,
            state,
        };
        (record, answer)
    }
}
