//! The published skills that are loaded. The lock guards only the map: each skill is loaded, shrunk and dropped outside
//! it, so a slow one holds up no call of another.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tokio::sync::OnceCell;

use super::skill::Skill;
use crate::base::sync::lock;
use crate::exec::Published;
use crate::policy::Grants;
use crate::result::Failure;
use crate::store::FolderId;

pub struct Cache {
    /// By `ID@VERSION`.
    entries: Mutex<HashMap<String, Arc<Entry>>>,
    /// When the cache has this many entries, adding another first unloads every skill with no running call.
    capacity: usize,
}

/// What a skill was loaded from, and with which grants. If any of it changes, the skill is loaded again.
#[derive(PartialEq)]
pub struct LoadedAs {
    pub flags: Grants,
    pub published: Published,
    pub folder: FolderId,
}

struct Entry {
    loaded_as: LoadedAs,
    skill: OnceCell<Skill>,
}

impl Cache {
    pub fn new(capacity: usize) -> Self {
        Self {
            entries: Mutex::default(),
            capacity,
        }
    }

    /// The skill that was loaded in this way. If there is none, one caller runs `load` and the others
    /// wait for it. A failure is not cached.
    pub async fn get_or_load<F: Future<Output = Result<Skill, Failure>>>(
        &self,
        name: String,
        loaded_as: LoadedAs,
        load: impl FnOnce() -> F,
    ) -> Result<Skill, Failure> {
        let entry = self.entry(name, loaded_as);
        if let Some(skill) = entry.skill.get() {
            return Ok(skill.clone());
        }
        // Boxed, as this future is large, and would be part of every call's.
        Box::pin(entry.skill.get_or_try_init(load)).await.cloned()
    }

    fn entry(&self, name: String, loaded_as: LoadedAs) -> Arc<Entry> {
        let mut entries = lock(&self.entries);
        if let Some(entry) = entries.get(&name)
            && entry.loaded_as == loaded_as
        {
            return Arc::clone(entry);
        }
        let mut unloaded = Vec::new();
        if entries.len() >= self.capacity {
            unloaded.extend(
                entries
                    .extract_if(|_, entry| is_idle(entry))
                    .map(|(_, entry)| entry),
            );
        }
        let entry = Arc::new(Entry {
            loaded_as,
            skill: OnceCell::new(),
        });
        unloaded.extend(entries.insert(name, Arc::clone(&entry)));
        drop(entries);
        drop(unloaded);
        entry
    }

    pub fn contains(&self, skill: &Skill) -> bool {
        lock(&self.entries)
            .values()
            .filter_map(|entry| entry.skill.get())
            .any(|loaded| loaded.is(skill))
    }

    /// Closes the sandboxes that no call has needed since the last time, and unloads the idle skills that then have
    /// none. Returns whether any skill is still loaded.
    pub fn shrink(&self) -> bool {
        let entries = lock(&self.entries).clone();
        for (name, entry) in entries {
            if entry.skill.get().is_some_and(Skill::shrink) {
                continue;
            }
            drop(entry);
            let mut entries = lock(&self.entries);
            if entries.get(&name).is_some_and(is_idle) {
                let unloaded = entries.remove(&name);
                drop(entries);
                drop(unloaded);
            }
        }
        !lock(&self.entries).is_empty()
    }

    /// A load that is under way finishes for the calls that wait for it, and is not cached.
    pub fn clear(&self) {
        let unloaded = std::mem::take(&mut *lock(&self.entries));
        drop(unloaded);
    }
}

/// Whether no call is loading the skill or running it.
fn is_idle(entry: &Arc<Entry>) -> bool {
    Arc::strong_count(entry) == 1 && !entry.skill.get().is_some_and(Skill::is_shared)
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::sync::atomic::{AtomicU32, Ordering};

    use futures_util::FutureExt;
    use sandbox_runner::Runner;
    use tokio::sync::oneshot;

    use super::*;
    use crate::exec::{Host, Warmup};
    use crate::manifest::Source;
    use crate::policy::Terms;
    use crate::registry::skill::Origin;
    use crate::result::Code;

    fn skill() -> Result<Skill, Failure> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(
            folder.path().join("skill.toml"),
            "id = 'a'\ncommand = ['cat']",
        )
        .unwrap();
        let host = Host::new(Runner::new(), None);
        Skill::load_from(
            Origin::Path,
            Source::read(folder.path())?,
            &Grants::new(),
            &host,
            Warmup::OnFirstCall,
        )
    }

    async fn get(
        cache: &Cache,
        name: &str,
        load: impl Future<Output = Result<Skill, Failure>>,
    ) -> Result<Skill, Failure> {
        let published = Published {
            lineage: String::new(),
            digest: String::new(),
            manifest: String::new(),
            terms: Terms::default(),
        };
        let loaded_as = LoadedAs {
            flags: Grants::new(),
            published,
            folder: FolderId::default(),
        };
        cache.get_or_load(name.into(), loaded_as, || load).await
    }

    #[tokio::test]
    async fn a_slow_load_holds_up_only_its_own_skills_calls_and_happens_once() {
        let cache = Cache::new(8);
        let loads = AtomicU32::new(0);
        let load = || async {
            loads.fetch_add(1, Ordering::Relaxed);
            skill()
        };
        let (finish, finished) = oneshot::channel::<()>();
        let mut first = pin!(get(&cache, "slow", finished.then(|_| load())));
        let mut second = pin!(get(&cache, "slow", load()));
        assert!(first.as_mut().now_or_never().is_none());
        assert!(second.as_mut().now_or_never().is_none());

        let other = get(&cache, "other", async { skill() }).now_or_never();
        assert!(other.is_some_and(|other| other.is_ok()));
        cache.shrink();

        drop(finish);
        let first = first.await.unwrap();
        assert!(first.is(&second.await.unwrap()));
        assert_eq!(loads.load(Ordering::Relaxed), 1);
        assert!(cache.contains(&first));
    }

    #[tokio::test]
    async fn a_load_that_a_reload_of_the_configuration_overtakes_is_not_cached() {
        let cache = Cache::new(8);
        let load = async {
            cache.clear();
            skill()
        };
        let stale = get(&cache, "a", load).await.unwrap();
        assert!(!cache.contains(&stale));
    }

    #[tokio::test]
    async fn a_failed_load_is_tried_again() {
        let cache = Cache::new(8);
        assert!(
            get(&cache, "a", async { Err(Code::INTERNAL.because("no")) })
                .await
                .is_err()
        );
        assert!(get(&cache, "a", async { skill() }).await.is_ok());
    }

    #[tokio::test]
    async fn a_full_cache_unloads_only_the_skills_with_no_call() {
        let cache = Cache::new(2);
        let running = get(&cache, "running", async { skill() }).await.unwrap();
        let idle = Arc::downgrade(&get(&cache, "idle", async { skill() }).await.unwrap().work);
        get(&cache, "new", async { skill() }).await.unwrap();
        assert!(cache.contains(&running));
        assert!(idle.upgrade().is_none());
    }
}
