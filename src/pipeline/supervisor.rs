//! What all of one process's calls share.

use std::sync::{Arc, OnceLock};

use sandbox_runner::Runner;

use super::capacity::Capacity;
use super::counts::SuccessCounts;
use super::limiter::ConcurrencyLimiter;
use super::report::Report;
use super::unsaved_health::UnsavedHealth;
use crate::base::caller_limiter::{CallerLimiter, Permits};
use crate::config::home::Home;
use crate::exec::{Definition, Host};
use crate::registry::Registry;
use crate::result::{CallResult, Code, Failure};
use crate::store::{self, Database, Store};

/// Outside a server, at most this many published skills stay loaded with no call running. A server unloads them by
/// time.
const MAX_LOADED: usize = 32;

pub struct Supervisor {
    pub host: Arc<Host>,
    pub registry: Registry,
    pub limiter: ConcurrencyLimiter,
    pub(super) server: Option<ServerContext>,
    /// In a server, bounds the checks of inputs, which use the cores before their calls are admitted.
    checks: Option<CallerLimiter>,
    storage: Storage,
    store: OnceLock<Result<Store, Failure>>,
    counts: SuccessCounts,
    pub(super) unsaved_health: Arc<UnsavedHealth>,
}

/// What a server adds to the pipeline.
pub struct ServerContext {
    pub observer: Observer,
    pub capacity: Capacity,
}

/// Called for each call that has ended, with the call's skill if it had one.
pub type Observer = Box<dyn Fn(&Report, Option<&Definition>) + Send + Sync>;

/// What a supervisor keeps between calls.
#[derive(Clone, Copy, PartialEq)]
pub enum Storage {
    Everything,
    /// Records, but no health, claim or state of a skill that is not published. It is for a skill's own test cases.
    PublishedOnly,
    Nothing,
}

impl Supervisor {
    /// Nothing is read or opened yet.
    pub fn new(home: Option<Home>, runner: Runner, storage: Storage) -> Self {
        Self::assemble(Host::new(runner, home), storage, None)
    }

    pub fn for_server(host: Host, server: ServerContext) -> Result<Self, Failure> {
        let cores = server.capacity.cores;
        let mut supervisor = Self::assemble(host, Storage::Everything, Some(server));
        supervisor.limiter = ConcurrencyLimiter::for_server(cores)
            .map_err(|error| Code::INTERNAL.because(format!("cannot start a thread: {error}")))?;
        supervisor.checks = Some(CallerLimiter::new(8 * cores, cores));
        Ok(supervisor)
    }

    fn assemble(host: Host, storage: Storage, server: Option<ServerContext>) -> Self {
        let host = Arc::new(host);
        let max_loaded = if server.is_some() {
            usize::MAX
        } else {
            MAX_LOADED
        };
        Self {
            registry: Registry::new(Arc::clone(&host), max_loaded),
            host,
            limiter: ConcurrencyLimiter::default(),
            server,
            checks: None,
            storage,
            store: OnceLock::new(),
            counts: SuccessCounts::default(),
            unsaved_health: Arc::default(),
        }
    }

    /// Waits for `caller`'s turn to have an input checked.
    pub(super) async fn turn_to_check(&self, caller: &str) -> Option<Permits> {
        Some(self.checks.as_ref()?.acquire(caller).await)
    }

    /// `None` if the operator chose to keep nothing. An error if there should be a store, and there is no place for it.
    pub fn store(&self) -> Result<Option<&Store>, Failure> {
        if self.storage == Storage::Nothing {
            return Ok(None);
        }
        let store = self.store.get_or_init(|| {
            let home = self.host.home.as_ref().ok_or_else(store::no_state_folder)?;
            // If the configuration cannot be read no call will run, and their refusals are recorded in SQLite.
            let config = self.host.config().unwrap_or_default();
            Store::start(Database::configured(home.state.clone(), &config)?)
        });
        store.as_ref().map(Some).map_err(Failure::clone)
    }

    /// The store, for work that makes no sense without one.
    pub fn required_store(&self) -> Result<&Store, Failure> {
        self.store()?.ok_or_else(store::no_state_folder)
    }

    /// Where this skill's health, claims and state are kept.
    pub(super) fn store_of(&self, skill: &Definition) -> Result<Option<&Store>, Failure> {
        let store = self.store()?;
        let is_kept = self.storage != Storage::PublishedOnly || skill.published.is_some();
        Ok(if is_kept { store } else { None })
    }

    /// Counts a success that gets no record of its own, and saves the counts when that is due.
    pub(super) async fn count_success(&self, result: &CallResult) {
        let counted_for = self.counts.add(result);
        if self
            .host
            .config()
            .is_ok_and(|config| counted_for >= config.audit.count_every)
        {
            self.save_counts().await;
        }
    }

    /// Adds this process's counts to the store's. If that fails they are lost.
    pub async fn save_counts(&self) {
        if let Some((store, save)) = self.take_counts() {
            store.on_writer(save).await;
        }
    }

    /// The transaction that saves the counts, if there are any.
    fn take_counts(&self) -> Option<(&Store, impl FnOnce(&Database) + Send + 'static)> {
        let counts = self.counts.take()?;
        let store = self.store().ok()??;
        let config = self.host.config().ok()?;
        Some((store, move |database: &Database| {
            _ = database.write(|tx| counts.save(tx, &config.audit))
        }))
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        if let Some((store, save)) = self.take_counts() {
            store.on_writer_blocking(save);
        }
    }
}
