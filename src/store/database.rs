//! Chooses the back end, and runs transactions on it.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use super::checked_folders::CheckedFolders;
use super::error::folder_error;
use super::exclusive::{ExclusiveLock, Held};
#[cfg(feature = "postgres")]
use super::postgres;
use super::sqlite;
use super::time::{Clocks, read_clocks};
use super::tx::{Mode, Tx};
use crate::config::Config;
use crate::config::retention::Audit;
use crate::result::Failure;

/// The store as blocking code uses it: a command, or one of a server's own threads. Async code uses [`super::Store`].
pub struct Database {
    /// The state folder. It holds this machine's own files, whatever the back end.
    folder: PathBuf,
    backend: Backend,
    clocks: Clocks,
    pub(super) checked: CheckedFolders,
}

enum Backend {
    Sqlite(Box<sqlite::Sqlite>),
    #[cfg(feature = "postgres")]
    Postgres(Box<postgres::Postgres>),
}

/// A call counts as running, in any process, until this is dropped.
pub struct Lease {
    _lock: Box<dyn Send + Sync>,
}

impl Database {
    /// The database that `config` names, or else SQLite in the state folder. Nothing is opened yet.
    pub fn configured(folder: PathBuf, config: &Config) -> Result<Self, Failure> {
        let Some(url) = config.env_or("SANDBOX_STORE", config.store.as_ref())? else {
            return Ok(Self::bounded_sqlite(folder, &config.audit));
        };
        let node = config.env_or("SANDBOX_NODE", None)?;
        Self::postgres(folder, &url, node.or(config.node.clone()))
    }

    /// The SQLite store in the state folder, whatever is configured. Nothing is opened yet.
    #[cfg(any(test, feature = "postgres"))]
    pub fn sqlite(folder: PathBuf) -> Self {
        Self::bounded_sqlite(folder, &Audit::default())
    }

    fn bounded_sqlite(folder: PathBuf, audit: &Audit) -> Self {
        Self {
            backend: Backend::Sqlite(sqlite::Sqlite::new(&folder, audit.max_size).into()),
            folder,
            clocks: read_clocks,
            checked: CheckedFolders::default(),
        }
    }

    /// The PostgreSQL store at `url`. If `node` is `None`, the node's name is read from the state folder. No connection
    /// is made yet.
    #[cfg(feature = "postgres")]
    pub fn postgres(folder: PathBuf, url: &str, node: Option<String>) -> Result<Self, Failure> {
        let postgres = postgres::Postgres::new(url, node, &folder)?;
        Ok(Self {
            folder,
            backend: Backend::Postgres(postgres.into()),
            clocks: read_clocks,
            checked: CheckedFolders::default(),
        })
    }

    #[cfg(not(feature = "postgres"))]
    pub fn postgres(_: PathBuf, _: &str, _: Option<String>) -> Result<Self, Failure> {
        Err(crate::result::Code::INVALID_CONFIG
            .because("a PostgreSQL store is configured, and this build has no postgres feature"))
    }

    /// The same store, with connections of its own.
    pub fn with_new_connections(&self) -> Self {
        let backend = match &self.backend {
            Backend::Sqlite(old) => {
                Backend::Sqlite(sqlite::Sqlite::new(&self.folder, old.max_audit_bytes).into())
            }
            #[cfg(feature = "postgres")]
            Backend::Postgres(postgres) => {
                Backend::Postgres(postgres.with_new_connections().into())
            }
        };
        Self {
            folder: self.folder.clone(),
            backend,
            clocks: self.clocks,
            checked: self.checked.clone(),
        }
    }

    #[cfg(test)]
    pub fn with_clocks(self, clocks: Clocks) -> Self {
        Self { clocks, ..self }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The name of the audit chain that this process writes. SQLite has one chain, with an empty name.
    #[cfg(feature = "redis")]
    pub fn node(&self) -> &str {
        match &self.backend {
            Backend::Sqlite(_) => "",
            #[cfg(feature = "postgres")]
            Backend::Postgres(postgres) => &postgres.node,
        }
    }

    /// Whether other machines can use this store, which is true of PostgreSQL.
    pub fn is_shared(&self) -> bool {
        !matches!(self.backend, Backend::Sqlite(_))
    }

    /// Opens the store, and creates it if need be.
    pub fn check(&self) -> Result<(), Failure> {
        match &self.backend {
            Backend::Sqlite(_) => self.read(|_| Ok(())),
            #[cfg(feature = "postgres")]
            Backend::Postgres(_) => self.read(|tx| tx.catalog_revision().map(drop)),
        }
    }

    /// Runs `work` on a consistent snapshot of the store. It waits for no writer.
    pub fn read<T>(&self, work: impl FnOnce(&Tx) -> Result<T, Failure>) -> Result<T, Failure> {
        self.transact(Mode::Read, work)
    }

    /// Like [`Self::read`] if that needs no wait, for a lock or for the network. Otherwise it gives `work` back.
    pub fn try_read<T, W: FnOnce(&Tx) -> Result<T, Failure>>(
        &self,
        work: W,
    ) -> Result<Result<T, Failure>, W> {
        match &self.backend {
            Backend::Sqlite(sqlite) => sqlite.try_read(&self.folder, self.clocks, work),
            #[cfg(feature = "postgres")]
            Backend::Postgres(_) => Err(work),
        }
    }

    /// Like [`Self::read`], but a store that does not exist counts as empty, and is not created.
    pub fn read_or_empty<T>(
        &self,
        work: impl FnOnce(&Tx) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        if self.exists() {
            self.read(work)
        } else {
            sqlite::in_memory(&self.folder, self.clocks, work)
        }
    }

    /// Runs `work` as this node's only writer. What `work` reads in order to change it is locked against other nodes
    /// too. The commit survives a crash of this process, but with SQLite perhaps not a power cut.
    pub fn write<T>(&self, work: impl FnOnce(&Tx) -> Result<T, Failure>) -> Result<T, Failure> {
        self.transact(Mode::Write, work)
    }

    /// Like [`Self::write`], but the commit waits for the disk.
    pub fn write_durably<T>(
        &self,
        work: impl FnOnce(&Tx) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        self.transact(Mode::Durable, work)
    }

    /// Takes the lease of a call that is about to begin. Fails if the disk may be too full to record the call's end.
    pub fn lease(&self, execution_id: &str) -> Result<Lease, Failure> {
        self.check_disk_space()?;
        let lock: Box<dyn Send + Sync> = match &self.backend {
            Backend::Sqlite(sqlite) => Box::new(sqlite.lease(&self.folder, execution_id)?),
            #[cfg(feature = "postgres")]
            Backend::Postgres(postgres) => Box::new(postgres.lease(execution_id)?),
        };
        Ok(Lease { _lock: lock })
    }

    /// Like [`Self::lease`] and then [`Self::write`].
    pub fn write_with_lease(
        &self,
        execution_id: &str,
        work: impl FnOnce(&Tx) -> Result<(), Failure>,
    ) -> Result<Lease, Failure> {
        if self.is_shared() {
            let lease = self.lease(execution_id)?;
            return self.write(work).map(|()| lease);
        }
        // SQLite's leases are in the state folder, which the transaction has created and checked.
        self.write(|tx| {
            let lease = self.lease(execution_id)?;
            work(tx).map(|()| lease)
        })
    }

    /// `None` if the lock `name` is held, by this process or another.
    pub fn try_lock(&self, name: &str) -> Result<Option<ExclusiveLock>, Failure> {
        let held = match &self.backend {
            Backend::Sqlite(_) => sqlite::lease::Held::try_take(&self.folder, name)
                .map_err(|error| self.folder_error(error))?
                .map(|held| Held::Sqlite(held, self.folder.clone())),
            #[cfg(feature = "postgres")]
            Backend::Postgres(postgres) => postgres.try_lease(name)?.map(Held::Postgres),
        };
        Ok(held.map(ExclusiveLock))
    }

    pub fn check_disk_space(&self) -> Result<(), Failure> {
        if self.is_shared() {
            Ok(())
        } else {
            sqlite::check_disk_space(&self.folder)
        }
    }

    /// Empties the caches of the SQLite connections that are not in use.
    pub fn release_memory(&self) {
        match &self.backend {
            Backend::Sqlite(sqlite) => sqlite.release_memory(),
            #[cfg(feature = "postgres")]
            Backend::Postgres(_) => {}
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
        if cfg!(debug_assertions)
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.block_on(async {});
        }
        match &self.backend {
            Backend::Sqlite(sqlite) => sqlite.transact(&self.folder, mode, self.clocks, work),
            #[cfg(feature = "postgres")]
            Backend::Postgres(postgres) => postgres.transact(&self.folder, mode, self.clocks, work),
        }
    }

    pub(super) fn folder_error(&self, error: impl Display) -> Failure {
        folder_error(&self.folder, error)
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
