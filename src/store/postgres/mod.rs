//! The store as a PostgreSQL database, for the nodes of a fleet.
//!
//! A transaction that writes takes an advisory lock on its node's audit chain, and then one on each thing that it reads
//! in order to change it. So nodes wait for each other only over the same key, skill or health record.

mod address;
mod from_sqlite;
mod lease;
mod reconnect;
mod release_folders;
mod session;

use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use uuid::Uuid;

use super::connections::Connections;
use super::error::folder_error;
use super::row::first;
use super::time::Clocks;
use super::tx::{Connection, Mode, Tx};
use crate::base::folders;
use crate::base::sync::lock;
use crate::result::{Code, Failure};
use address::Address;
pub use lease::{Lease, Leases};
use reconnect::Attempts;
pub use session::Session;

/// Entry `n` takes the store from format `n` to format `n + 1`. A released entry never changes.
const MIGRATIONS: &[&str] = &[
    include_str!("format-1.sql"),
    include_str!("format-2.sql"),
    include_str!("format-3.sql"),
];
/// The file in the state folder that holds this node's default name.
const NODE_FILE: &str = "node";

pub struct Postgres {
    pub address: Address,
    pub node: String,
    sessions: Connections<Arc<Session>>,
    leases: Leases,
    /// Shared by all of this process's connections, so that none repeats a failure once another has got through.
    attempts: Arc<Mutex<Attempts>>,
}

impl Postgres {
    pub fn new(url: &str, node: Option<String>, folder: &Path) -> Result<Self, Failure> {
        let address = Address::parse(url).map_err(|reason| {
            Code::INVALID_CONFIG.because(format!("cannot read the store's URL: {reason}"))
        })?;
        let default_name =
            default_node_name(folder).map_err(|error| folder_error(folder, error))?;
        let node = node.unwrap_or(default_name);
        if !(1..=64).contains(&node.len())
            || !node
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
            || node.starts_with('.')
        {
            return Err(Code::INVALID_CONFIG
                .because("a node's name is up to 64 letters, digits, dots, _ and -"));
        }
        Ok(Self::unconnected(address, node))
    }

    pub fn with_new_connections(&self) -> Self {
        Self {
            attempts: Arc::clone(&self.attempts),
            ..Self::unconnected(self.address.clone(), self.node.clone())
        }
    }

    fn unconnected(address: Address, node: String) -> Self {
        Self {
            address,
            node,
            sessions: Connections::new(),
            leases: Leases::default(),
            attempts: Arc::default(),
        }
    }

    pub(super) fn transact<T>(
        &self,
        folder: &Path,
        mode: Mode,
        clocks: Clocks,
        work: impl FnOnce(&Tx) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let connection = match mode {
            Mode::Read => self.sessions.for_reading(),
            Mode::Write | Mode::Durable => self.sessions.for_writing(),
        };
        self.with_session(connection, |session| {
            if mode == Mode::Read {
                session.send("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY");
            } else {
                session.send("BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '10s'");
                session.lock("chain", &self.node)?;
            }
            let connection = Connection::Postgres {
                session,
                node: &self.node,
                leases: &self.leases,
            };
            let result = work(&Tx::new(connection, folder, mode, clocks));
            if result.is_ok() && mode != Mode::Read {
                // By itself, COMMIT would report no error for a transaction that had already failed.
                session.run("SELECT; COMMIT")?;
            } else {
                session.send("ROLLBACK");
            }
            result
        })
    }

    pub fn lease(&self, execution_id: &str) -> Result<Lease, Failure> {
        self.with_session(self.sessions.for_writing(), |session| {
            self.leases.take(session, execution_id)
        })
    }

    pub fn try_lease(&self, name: &str) -> Result<Option<Lease>, Failure> {
        self.with_session(self.sessions.for_writing(), |session| {
            self.leases.try_take(session, name)
        })
    }

    /// Runs `work` on the session in `connection`, and connects first if need be. After an error of the store's own,
    /// the session is dropped, and the next use makes a new one.
    fn with_session<T>(
        &self,
        mut connection: MutexGuard<Option<Arc<Session>>>,
        work: impl FnOnce(&Arc<Session>) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let open = connection.take().filter(|session| !session.is_closed());
        let session = open.map_or_else(|| self.connect(), Ok)?;
        let result = work(&session);
        if !result
            .as_ref()
            .is_err_and(|failure| failure.is(Code::STORE_UNAVAILABLE))
        {
            *connection = Some(session);
        }
        result
    }

    fn connect(&self) -> Result<Arc<Session>, Failure> {
        let began = Instant::now();
        if let Some(failure) = lock(&self.attempts).recent_failure(began) {
            return Err(failure);
        }
        let opened = Session::open(&self.address)
            .and_then(|session| self.migrate(&session).map(|()| Arc::new(session)));
        match &opened {
            Ok(_) => lock(&self.attempts).succeeded(Instant::now()),
            Err(failure) => lock(&self.attempts).failed(began, Instant::now(), failure),
        }
        opened
    }

    fn migrate(&self, session: &Session) -> Result<(), Failure> {
        let query_number = |sql| {
            let mut found = 0;
            session.rows(sql, &[], &mut |row| {
                found = first::<u32>(&row).unwrap_or_default() as usize;
                Ok(())
            })?;
            Ok::<_, Failure>(found)
        };
        let pending = || {
            let is_ours = query_number(
                "SELECT count(*) FROM pg_tables WHERE schemaname = current_schema() AND tablename = 'sandbox_format'",
            )? > 0;
            let version = if is_ours {
                query_number("SELECT version FROM sandbox_format")?
            } else {
                0
            };
            let newer = format!(
                "it has format {version}, and this version reads up to {}; upgrade sandbox",
                MIGRATIONS.len()
            );
            MIGRATIONS
                .get(version..)
                .ok_or_else(|| session::unavailable(&self.address.to_string(), &newer))
        };
        if pending()?.is_empty() {
            return Ok(());
        }
        // In any other encoding, a caller could choose text that keeps its audit record from being written.
        if query_number("SELECT count(*) WHERE current_setting('server_encoding') = 'UTF8'")? == 0 {
            return Err(session::unavailable(
                &self.address.to_string(),
                "the database's encoding is not UTF8",
            ));
        }
        session.send("BEGIN ISOLATION LEVEL READ COMMITTED");
        session.lock("format", "")?;
        // Another node may have got here first.
        pending()?
            .iter()
            .try_for_each(|migration| session.run(migration))?;
        session.run(&format!("DROP TABLE IF EXISTS sandbox_format; CREATE TABLE sandbox_format AS SELECT {} AS version; COMMIT", MIGRATIONS.len()))
    }
}

/// The host's name and some random digits, chosen once for each state folder.
fn default_node_name(folder: &Path) -> io::Result<String> {
    if !folder.join(NODE_FILE).exists() {
        folders::create_private(folder)?;
        let host = nix::sys::utsname::uname()?
            .nodename()
            .to_string_lossy()
            .replace(|character: char| !character.is_ascii_alphanumeric(), "-");
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        writeln!(
            draft,
            "{host:.40}-{:.6}",
            Uuid::new_v4().simple().to_string()
        )?;
        draft.as_file().sync_all()?;
        // Another process may have got here first.
        let _ = draft.persist_noclobber(folder.join(NODE_FILE));
    }
    Ok(fs::read_to_string(folder.join(NODE_FILE))?.trim().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_connections_repeat_no_failure_once_the_first_ones_have_got_through() {
        let folder = tempfile::tempdir().unwrap();
        let first = Postgres::new("postgres://127.0.0.1/test", None, folder.path()).unwrap();
        let second = first.with_new_connections();
        let now = Instant::now();
        let failure = Code::STORE_UNAVAILABLE.because("it is starting up");
        lock(&second.attempts).failed(now, now, &failure);
        assert!(lock(&second.attempts).recent_failure(now).is_some());
        lock(&first.attempts).succeeded(now);
        assert!(lock(&second.attempts).recent_failure(now).is_none());
    }
}
