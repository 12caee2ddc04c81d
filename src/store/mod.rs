//! What lasts between calls: one SQLite file in the state folder, shared by every process that uses
//! that folder. Nothing outside this module writes SQL.

mod health;

use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use nix::unistd::{AccessFlags, access};
use rusqlite::{Connection, OpenFlags, TransactionBehavior};

use crate::failure::{Code, Failure};
pub use health::{HealthRecord, Outage, Standing};

const FILE: &str = "state.db";
/// "sbox", in SQLite's header, so that another program's database is never taken for ours.
const APPLICATION_ID: i32 = 0x7362_6f78;
/// Each entry takes the store from the format version that is its index to the next. Once released,
/// an entry never changes.
const MIGRATIONS: &[&str] = &[health::TABLE];
/// How long to wait for other processes' writes.
const BUSY_WAIT: Duration = Duration::from_secs(10);

pub struct Store {
    folder: PathBuf,
    /// Opened on first use.
    connection: Mutex<Option<Connection>>,
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Sql(#[from] rusqlite::Error),
    #[error("{FILE} has format {0}, and this version reads up to {known}; upgrade sandbox", known = MIGRATIONS.len())]
    Newer(u32),
    #[error("{FILE} is another program's database")]
    Foreign,
}

impl Store {
    pub fn new(folder: PathBuf) -> Self {
        Self {
            folder,
            connection: Mutex::default(),
        }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Whether anything has been stored. Commands that only look should create nothing.
    pub fn exists(&self) -> bool {
        self.folder.join(FILE).try_exists().unwrap_or(true)
    }

    /// Opens the store, and creates it if need be.
    pub fn check(&self) -> Result<(), Failure> {
        self.with(|_| Ok(()))
    }

    fn with<T>(
        &self,
        work: impl FnOnce(&mut Connection) -> rusqlite::Result<T>,
    ) -> Result<T, Failure> {
        let mut connection = self
            .connection
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let attempt = || -> Result<T, Error> {
            let mut open = connection.take().map_or_else(|| open(&self.folder), Ok)?;
            // After an error the connection is dropped, and the next use starts afresh.
            let done = work(&mut open)?;
            *connection = Some(open);
            Ok(done)
        };
        attempt().map_err(|error| {
            unavailable(format!(
                "cannot use the state folder {}: {error}",
                self.folder.display()
            ))
        })
    }
}

/// For when there is no place for a store.
pub fn homeless() -> Failure {
    unavailable("there is no state folder, as this user has no home")
}

fn unavailable(message: impl Into<String>) -> Failure {
    Code::STORE_UNAVAILABLE.because(message).suggest(
        "Set SANDBOX_HOME to a folder that you can write, or pass --no-state to run without keeping health.",
    )
}

fn open(folder: &Path) -> Result<Connection, Error> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)?;
    // Most calls only read. One that could not record its crash must be refused before it runs.
    let path = folder.join(FILE);
    access(folder, AccessFlags::W_OK).map_err(std::io::Error::from)?;
    // SQLite would create it readable by all. An existing file is never opened here: closing it
    // would drop the locks of this process's other connections.
    match File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&path)
    {
        Err(error) if error.kind() != std::io::ErrorKind::AlreadyExists => return Err(error.into()),
        _ => access(&path, AccessFlags::W_OK).map_err(std::io::Error::from)?,
    }
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let mut connection = Connection::open_with_flags(path, flags)?;
    connection.busy_timeout(BUSY_WAIT)?;
    if !pending(&connection.transaction()?)?.is_empty() {
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        // Another process may have got here first.
        for migration in pending(&transaction)? {
            transaction.execute_batch(migration)?;
        }
        transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
        transaction.pragma_update(None, "user_version", MIGRATIONS.len() as u32)?;
        transaction.commit()?;
    }
    Ok(connection)
}

/// The migrations that the store lacks.
fn pending(store: &rusqlite::Transaction) -> Result<&'static [&'static str], Error> {
    let pragma = |name| store.pragma_query_value(None, name, |row| row.get::<_, i32>(0));
    let version = pragma("user_version")? as u32;
    // A file in which no table was ever made is a new one.
    if pragma("application_id")? != APPLICATION_ID && pragma("schema_version")? != 0 {
        return Err(Error::Foreign);
    }
    MIGRATIONS
        .get(version as usize..)
        .ok_or(Error::Newer(version))
}
