//! Opens the database, and brings it to this version's format.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use nix::unistd::{AccessFlags, access};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags, Transaction, TransactionBehavior};

use super::files::{DATABASE, WAL};
use super::wal;

/// "sbox", in SQLite's header, so that another program's database is never taken for ours.
const APPLICATION_ID: i32 = 0x7362_6f78;
/// Entry `n` takes the store from format `n` to format `n + 1`. A released entry never changes.
const MIGRATIONS: &[&str] = &[
    include_str!("format-1.sql"),
    include_str!("format-2.sql"),
    include_str!("format-3.sql"),
];
/// How long to wait for other processes' writes.
const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Sql(#[from] rusqlite::Error),
    #[error("{DATABASE} has format {0}, and this version reads up to {known}; upgrade sandbox", known = MIGRATIONS.len())]
    Newer(u32),
    #[error("{DATABASE} is another program's database")]
    Foreign,
    #[error(
        "{DATABASE} was deleted while this process was using it; restore the folder, or restart to begin a new one"
    )]
    Deleted,
    #[error("its files are being replaced")]
    Replaced,
    #[error(
        "{DATABASE} was replaced, and {WAL} is still the old one's; delete that, or restore the whole folder"
    )]
    StaleWal,
    #[error("another machine is using it, and two would corrupt it")]
    OtherMachine,
}

pub fn open(folder: &Path, wal_bound: u64) -> Result<Connection, Error> {
    let path = folder.join(DATABASE);
    access(folder, AccessFlags::W_OK).map_err(io::Error::from)?;
    // SQLite would create it readable by all. An existing file is never opened here: closing it
    // would drop the locks of this process's other connections.
    match File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&path)
    {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error.into()),
        _ => access(&path, AccessFlags::W_OK).map_err(io::Error::from)?,
    }
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let mut connection = Connection::open_with_flags(path, flags)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    // A checkpoint on close would add two waits for the disk to every command.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    // Otherwise a statement such as `LIMIT ?` is compiled again each time that it is given its values.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true)?;
    connection.set_prepared_statement_cache_capacity(48);
    if !pending(&connection.transaction()?)?.is_empty() {
        // SQLite's busy timeout does not apply to a change of journal mode, so processes queue on this lock.
        let folder_lock = File::open(folder)?;
        folder_lock.lock()?;
        connection.pragma_update(None, "journal_mode", "WAL")?;
        migrate(&mut connection)?;
    }
    connection.pragma_update(None, "synchronous", "NORMAL")?;
    wal::configure(&connection, wal_bound)?;
    Ok(connection)
}

/// Begins a transaction that has its snapshot, and so waits for no lock later. It fails where that would have to wait.
pub fn begin_read_at_once(connection: &Connection) -> rusqlite::Result<()> {
    connection.busy_timeout(Duration::ZERO)?;
    connection.prepare_cached("BEGIN")?.execute([])?;
    connection
        .prepare_cached("SELECT 1 FROM edition")?
        .exists([])?;
    connection.busy_timeout(BUSY_TIMEOUT)
}

/// A store with nothing in it, in memory.
pub fn empty() -> Result<Connection, Error> {
    let mut connection = Connection::open_in_memory()?;
    migrate(&mut connection)?;
    Ok(connection)
}

fn migrate(connection: &mut Connection) -> Result<(), Error> {
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    // Another process may have got here first.
    for migration in pending(&transaction)? {
        transaction.execute_batch(migration)?;
    }
    transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
    transaction.pragma_update(None, "user_version", MIGRATIONS.len() as u32)?;
    Ok(transaction.commit()?)
}

/// The migrations that the store lacks.
fn pending(store: &Transaction) -> Result<&'static [&'static str], Error> {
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

#[cfg(test)]
mod tests {
    use rusqlite::StatementStatus;

    #[test]
    fn a_statement_is_compiled_once_whatever_its_values() {
        let folder = tempfile::tempdir().unwrap();
        let connection = super::open(folder.path(), 1 << 20).unwrap();
        let mut statement = connection.prepare("SELECT seq FROM audit LIMIT ?").unwrap();
        for limit in 1..4 {
            assert!(!statement.exists([limit]).unwrap());
        }
        assert_eq!(statement.get_status(StatementStatus::RePrepare), 0);
    }
}
