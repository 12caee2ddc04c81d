//! What lasts between calls, for every process that shares it: one SQLite file in the state folder, or a PostgreSQL
//! database. Nothing outside this module writes SQL, and what is written here runs on both. Its callers decide,
//! within a transaction that it gives them.

mod audit;
mod claims;
mod connections;
mod contents;
mod filter;
mod health;
#[cfg(feature = "redis")]
mod jobs;
mod key;
pub mod package;
#[cfg(feature = "postgres")]
mod postgres;
mod record;
mod registry;
mod rules;
mod sqlite;
mod threads;
mod tokens;
mod tx;
mod vectors;

use std::fmt::Display;
use std::path::{Path, PathBuf};

use crate::config::Config;
use crate::result::{Code, Failure};
pub use audit::{Cursor, Entry};
pub use claims::Claim;
pub use contents::Shelf;
pub use filter::Filter;
pub use health::{HealthRecord, HealthState, Outage, Suspect};
#[cfg(feature = "redis")]
pub use jobs::Job;
pub use key::key_of;
pub use record::{Alert, Attempt, Kind, Record};
pub use registry::{Aliases, Canary, Release, Sample, Withdrawn};
pub use rules::Streak;
pub use threads::Store;
pub use tokens::Token;
pub use tx::Tx;
use tx::{Link, body};

/// The store as blocking code uses it: a command, or one of a server's own threads. Async code has [`Store`].
pub struct Database {
    /// This machine's own files are here, whatever the back end.
    folder: PathBuf,
    backend: Backend,
}

enum Backend {
    Sqlite(sqlite::Sqlite),
    #[cfg(feature = "postgres")]
    Postgres(Box<postgres::Postgres>),
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Read,
    Write,
    Durable,
}

/// A call counts as running, in any process, until this is dropped.
pub struct Lease {
    _held: Box<dyn Send + Sync>,
}

impl Database {
    /// The database that `config` names, or else SQLite in the state folder. Nothing is opened yet.
    pub fn configured(folder: PathBuf, config: &Config) -> Result<Self, Failure> {
        let Some(url) = config.setting("SANDBOX_STORE", config.store.as_ref())? else {
            return Ok(Self::sqlite(folder));
        };
        let node = config.setting("SANDBOX_NODE", None)?;
        Self::postgres(folder, &url, node.or(config.node.clone()))
    }

    /// Nothing is opened yet.
    pub fn sqlite(folder: PathBuf) -> Self {
        Self {
            folder,
            backend: Backend::Sqlite(sqlite::Sqlite::new()),
        }
    }

    /// The same for the database at `url`, as the node `node` or else as the one that `folder` names.
    #[cfg(feature = "postgres")]
    pub fn postgres(folder: PathBuf, url: &str, node: Option<String>) -> Result<Self, Failure> {
        let postgres = postgres::Postgres::new(url, node, &folder)?;
        Ok(Self {
            folder,
            backend: Backend::Postgres(postgres.into()),
        })
    }

    #[cfg(not(feature = "postgres"))]
    pub fn postgres(_: PathBuf, _: &str, _: Option<String>) -> Result<Self, Failure> {
        Err(Code::INVALID_CONFIG
            .because("a PostgreSQL store is configured, and this build has no postgres feature"))
    }

    /// The same store, with connections of its own.
    pub fn again(&self) -> Self {
        let backend = match &self.backend {
            Backend::Sqlite(_) => Backend::Sqlite(sqlite::Sqlite::new()),
            #[cfg(feature = "postgres")]
            Backend::Postgres(postgres) => Backend::Postgres(postgres.again().into()),
        };
        Self {
            folder: self.folder.clone(),
            backend,
        }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The name of the audit chain that this process writes. SQLite has one chain, with an empty name.
    pub fn node(&self) -> &str {
        match &self.backend {
            Backend::Sqlite(_) => "",
            #[cfg(feature = "postgres")]
            Backend::Postgres(postgres) => &postgres.node,
        }
    }

    /// Whether other machines can use it.
    pub fn is_shared(&self) -> bool {
        !matches!(self.backend, Backend::Sqlite(_))
    }

    /// Opens the store, and creates it if need be.
    pub fn check(&self) -> Result<(), Failure> {
        match &self.backend {
            Backend::Sqlite(_) => self.read(|_| Ok(())),
            #[cfg(feature = "postgres")]
            Backend::Postgres(_) => self.read(|tx| tx.edition().map(drop)),
        }
    }

    /// Sees one state of the store, and waits for no writer.
    pub fn read<T>(&self, work: impl FnOnce(&Tx) -> Result<T, Failure>) -> Result<T, Failure> {
        self.transact(Mode::Read, work)
    }

    /// As `read`, for commands that only look: a store that is not there is empty, and is not created.
    pub fn look<T>(&self, work: impl FnOnce(&Tx) -> Result<T, Failure>) -> Result<T, Failure> {
        if self.exists() {
            self.read(work)
        } else {
            sqlite::in_memory(self, work)
        }
    }

    /// Alone among this node's processes. Among all nodes, it has to itself what it reads in order to change it. What
    /// it writes outlasts this process, and with SQLite perhaps not a power cut.
    pub fn write<T>(&self, work: impl FnOnce(&Tx) -> Result<T, Failure>) -> Result<T, Failure> {
        self.transact(Mode::Write, work)
    }

    /// As `write`, and waits for the disk.
    pub fn write_durably<T>(
        &self,
        work: impl FnOnce(&Tx) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        self.transact(Mode::Durable, work)
    }

    /// For a call that is about to begin. It is refused if there might be no room to finish it.
    pub fn lease(&self, execution_id: &str) -> Result<Lease, Failure> {
        self.check_room()?;
        let held: Box<dyn Send + Sync> = match &self.backend {
            Backend::Sqlite(_) => Box::new(
                sqlite::lease::take(&self.folder, execution_id)
                    .map_err(|error| self.failed(error))?,
            ),
            #[cfg(feature = "postgres")]
            Backend::Postgres(postgres) => Box::new(postgres.lease(execution_id)?),
        };
        Ok(Lease { _held: held })
    }

    pub fn check_room(&self) -> Result<(), Failure> {
        if self.is_shared() {
            Ok(())
        } else {
            sqlite::check_room(self)
        }
    }

    pub fn exists(&self) -> bool {
        self.is_shared() || sqlite::exists(&self.folder)
    }

    fn transact<T>(
        &self,
        mode: Mode,
        work: impl FnOnce(&Tx) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        // This panics on an async thread, so that tests find a caller that should use `Store`.
        if let (true, Ok(runtime)) = (
            cfg!(debug_assertions),
            tokio::runtime::Handle::try_current(),
        ) {
            runtime.block_on(async {});
        }
        match &self.backend {
            Backend::Sqlite(sqlite) => sqlite.transact(self, mode, work),
            #[cfg(feature = "postgres")]
            Backend::Postgres(postgres) => postgres.transact(self, mode, work),
        }
    }

    /// For what goes wrong in the state folder.
    fn failed(&self, error: impl Display) -> Failure {
        unavailable(format!(
            "cannot use the state folder {}: {error}",
            self.folder.display()
        ))
    }
}

impl Display for Database {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match &self.backend {
            Backend::Sqlite(_) => self.folder.display().fmt(formatter),
            #[cfg(feature = "postgres")]
            Backend::Postgres(postgres) => write!(
                formatter,
                "{}, as the node {}",
                postgres.address, postgres.node
            ),
        }
    }
}

/// For when there is no place for a store.
pub fn homeless() -> Failure {
    unavailable("there is no state folder, as this user has no home")
}

fn unavailable(message: impl Into<String>) -> Failure {
    Code::STORE_UNAVAILABLE.because(message).suggest(
        "Mend that, or set SANDBOX_HOME to a folder that you can write. `exec --no-state` runs a skill by its path with no health and no record.",
    )
}
