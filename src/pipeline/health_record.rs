//! Reads and changes one skill's health in the store. `health` decides what it becomes.
//!
//! A record is about one content of the skill's folder and one set of grants. Once either changes, the record is
//! ignored.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use super::unsaved_health::UnsavedHealth;
use crate::base::sync::offload;
use crate::exec::Definition;
use crate::result::{Failure, Health};
use crate::store::{HealthRecord, HealthState, Store};

pub struct StoredHealth<'a> {
    pub store: &'a Store,
    subject: Arc<Subject>,
    /// As it was last read or written. It may be about other content, or other grants.
    record: Option<HealthRecord>,
    /// The same without what is only in memory.
    stored: Option<HealthRecord>,
    unsaved: Arc<UnsavedHealth>,
}

struct Subject {
    skill: Arc<Definition>,
    state_folder: PathBuf,
    /// Reading the whole folder is slow, so this is filled only when the record makes a difference to a call.
    digests: OnceLock<Digests>,
}

#[derive(Clone, Default)]
struct Digests {
    content: String,
    grants: String,
}

impl<'a> StoredHealth<'a> {
    pub async fn read(
        store: &'a Store,
        unsaved: Arc<UnsavedHealth>,
        skill: Arc<Definition>,
    ) -> Result<Self, Failure> {
        let subject = Subject {
            skill,
            state_folder: store.folder().into(),
            digests: OnceLock::new(),
        };
        let mut stored = Self {
            store,
            subject: subject.into(),
            record: None,
            stored: None,
            unsaved,
        };
        stored.read_again().await?;
        Ok(stored)
    }

    pub async fn read_again(&mut self) -> Result<(), Failure> {
        let subject = Arc::clone(&self.subject);
        let read = self
            .store
            .look_up(move |tx| tx.health(subject.skill.health_key()));
        self.stored = read.await?;
        self.record = self
            .unsaved
            .latest(self.skill().health_key(), self.stored.clone());
        Ok(())
    }

    pub fn skill(&self) -> &Definition {
        &self.subject.skill
    }

    /// The state as it was last read or written.
    pub fn state(&self) -> Option<&HealthState> {
        self.record.as_ref().map(|record| &record.state)
    }

    /// The skill's health, once [`Self::update`] has run.
    pub fn health(&self) -> Health {
        match self.state().and_then(|state| state.outage.as_ref()) {
            Some(_) => Health::Unhealthy,
            None => Health::Healthy,
        }
    }

    /// The answer of `change`, if it changes nothing and the record makes no difference to it. It then does not matter
    /// whether the record still holds. So an input that once failed does not make every other call read the folder.
    pub fn answer_if_unaffected<T: PartialEq>(
        &self,
        change: &impl Fn(&mut HealthState) -> T,
    ) -> Option<T> {
        let record = self.record.as_ref()?;
        let skill = self.skill();
        if record.state.outage.is_some()
            || record.skill_id != skill.id()
            || record.version != skill.version().to_string()
        {
            return None;
        }
        let mut state = record.state.clone();
        let mut clean = HealthState::default();
        let answer = change(&mut state);
        let is_unaffected = change(&mut clean) == answer
            && state == record.state
            && clean == HealthState::default();
        is_unaffected.then_some(answer)
    }

    /// The record that `change` would make of the one that was last read, and its answer. Nothing is written.
    pub async fn preview<T>(
        &self,
        change: &(impl Fn(&mut HealthState) -> T + Sync),
    ) -> (HealthRecord, T) {
        let mut state = self.state().cloned().unwrap_or_default();
        let was_clean = state == HealthState::default();
        change(&mut state);
        if !was_clean || state != HealthState::default() {
            // Compute the digests now on a blocking thread, so that neither this thread nor the store's has to read the
            // folder.
            let subject = Arc::clone(&self.subject);
            offload(move || _ = subject.digests()).await;
        }
        self.subject.apply(self.record.as_ref(), change)
    }

    /// Applies `change` atomically among all processes, and returns its answer. `change` may run several times: it is
    /// tried on the record that was last read, and if it changes nothing no write lock is taken.
    pub async fn update<T: Send + 'static>(
        &mut self,
        change: impl Fn(&mut HealthState) -> T + Send + Sync + 'static,
    ) -> Result<T, Failure> {
        let (new, answer) = self.preview(&change).await;
        if self.record.as_ref() == Some(&new) {
            return Ok(answer);
        }
        let subject = Arc::clone(&self.subject);
        let unsaved = Arc::clone(&self.unsaved);
        let write = self.store.write(move |tx| {
            let key = subject.skill.health_key();
            let (new, answer) =
                subject.apply(unsaved.latest(key, tx.health(key)?).as_ref(), &change);
            tx.set_health(key, &new)?;
            Ok((new, answer))
        });
        let (new, answer) = write.await?;
        self.stored = Some(new.clone());
        self.record = Some(new);
        Ok(answer)
    }

    /// Like [`Self::update`], but a change that only goes on with known failures is not written.
    pub async fn update_sparingly(
        &mut self,
        change: impl Fn(&mut HealthState) + Send + Sync + 'static,
    ) -> Result<(), Failure> {
        // This computes the digests on a thread that may block.
        self.preview(&change).await;
        let apply = |latest: &HealthRecord| self.subject.apply(Some(latest), &change).0;
        let key = self.skill().health_key();
        match self
            .stored
            .as_ref()
            .and_then(|stored| self.unsaved.keep(key, stored, apply))
        {
            Some(kept) => self.record = Some(kept),
            None => self.update(change).await?,
        }
        Ok(())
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
