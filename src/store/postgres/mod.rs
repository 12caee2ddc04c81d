//! The store as a PostgreSQL database, for the nodes of a fleet.
//!
//! A transaction that writes takes an advisory lock on its node's chain, and then one on each thing that it reads in
//! order to change it. So nodes wait for each other only over the same key, skill or health record. A running call
//! holds such a lock too, which the server lets go when its node's connection ends.

mod address;
mod contents;
mod moving;
mod session;

use std::collections::HashSet;
use std::fs::{self};
use std::io::{self, Write};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tokio_postgres::Statement;
use uuid::Uuid;

use super::connections::Connections;
use super::tx::first;
use super::{Database, Link, Mode, Tx};
use crate::base::folders;
use crate::base::sync::lock;
use crate::result::{Code, Failure};
use address::Address;
pub use session::Session;

/// Each entry takes the store from the format version that is its index to the next. Once released, an entry never changes.
const MIGRATIONS: &[&str] = &[include_str!("format-1.sql")];
/// After a connection could not be made, the calls that come within this time are refused without another try.
const REST: Duration = Duration::from_millis(250);
/// In the state folder: this node's name, unless the operator gives one.
const NODE: &str = "node";

pub struct Postgres {
    pub address: Address,
    pub node: String,
    sessions: Connections<Arc<Session>>,
    /// The calls whose leases this holds. A lock does not stand in the way of its own session.
    leases: Arc<Mutex<HashSet<String>>>,
    down: Mutex<Option<(Instant, Failure)>>,
}

pub struct Lease {
    session: Arc<Session>,
    unlock: Statement,
    execution_id: String,
    all: Arc<Mutex<HashSet<String>>>,
}

impl Postgres {
    pub fn new(url: &str, node: Option<String>, folder: &Path) -> Result<Self, Failure> {
        let address = Address::parse(url).map_err(|reason| {
            Code::INVALID_CONFIG.because(format!("cannot read the store's URL: {reason}"))
        })?;
        let own = own_name(folder).map_err(|error| {
            super::unavailable(format!(
                "cannot use the state folder {}: {error}",
                folder.display()
            ))
        })?;
        let node = node.unwrap_or(own);
        if !(1..=64).contains(&node.len())
            || !node
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
            || node.starts_with('.')
        {
            return Err(Code::INVALID_CONFIG
                .because("a node's name is up to 64 letters, digits, dots, _ and -"));
        }
        Ok(Self::at(address, node))
    }

    pub fn again(&self) -> Self {
        Self::at(self.address.clone(), self.node.clone())
    }

    fn at(address: Address, node: String) -> Self {
        Self {
            address,
            node,
            sessions: Connections::new(),
            leases: Arc::default(),
            down: Mutex::default(),
        }
    }

    pub(super) fn transact<T>(
        &self,
        store: &Database,
        mode: Mode,
        work: impl FnOnce(&Tx) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let connection = match mode {
            Mode::Read => self.sessions.for_reading(),
            Mode::Write | Mode::Durable => self.sessions.for_writing(),
        };
        self.on(connection, |session| {
            if mode == Mode::Read {
                session.send("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY");
            } else {
                session.send("BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '10s'");
                session.lock("chain", &self.node)?;
            }
            let done = work(&Tx { link: Link::Postgres(session), store, mode });
            if done.is_ok() && mode != Mode::Read {
                // By itself, COMMIT would report no error for a transaction that had already failed.
                session.run("SELECT; COMMIT")?;
            } else {
                session.send("ROLLBACK");
            }
            done
        })
    }

    pub fn lease(&self, execution_id: &str) -> Result<Lease, Failure> {
        self.on(self.sessions.for_writing(), |session| {
            // Now, as a lease may be dropped on a thread that cannot wait.
            let unlock = session.prepare("SELECT pg_advisory_unlock(hashtextextended(?, 0))")?;
            session.rows(
                "SELECT pg_advisory_lock(hashtextextended(?, 0))",
                &[&execution_id],
                &mut |_| Ok(()),
            )?;
            lock(&self.leases).insert(execution_id.into());
            Ok(Lease {
                all: Arc::clone(&self.leases),
                session: Arc::clone(session),
                unlock,
                execution_id: execution_id.into(),
            })
        })
    }

    pub fn holds(&self, execution_id: &str) -> bool {
        lock(&self.leases).contains(execution_id)
    }

    /// Connects if need be. After an error of the store's, the connection's next use starts afresh.
    fn on<T>(
        &self,
        mut connection: MutexGuard<Option<Arc<Session>>>,
        work: impl FnOnce(&Arc<Session>) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let open = connection.take().filter(|session| !session.is_closed());
        let session = open.map_or_else(|| self.connect(), Ok)?;
        let done = work(&session);
        if !done
            .as_ref()
            .is_err_and(|failure| failure.is(Code::STORE_UNAVAILABLE))
        {
            *connection = Some(session);
        }
        done
    }

    fn connect(&self) -> Result<Arc<Session>, Failure> {
        if let Some((_, failure)) = lock(&self.down)
            .as_ref()
            .filter(|(since, _)| since.elapsed() < REST)
        {
            return Err(failure.clone());
        }
        let opened = Session::open(&self.address)
            .and_then(|session| self.migrate(&session).map(|()| Arc::new(session)));
        opened.inspect_err(|failure| *lock(&self.down) = Some((Instant::now(), failure.clone())))
    }

    fn migrate(&self, session: &Session) -> Result<(), Failure> {
        let number = |sql| {
            let mut found = 0;
            session.rows(sql, &[], &mut |row| {
                found = first::<u32>(&row).unwrap_or_default() as usize;
                Ok(())
            })?;
            Ok::<_, Failure>(found)
        };
        let pending = || {
            let is_ours = number(
                "SELECT count(*) FROM pg_tables WHERE schemaname = current_schema() AND tablename = 'sandbox_format'",
            )? > 0;
            let version = if is_ours {
                number("SELECT version FROM sandbox_format")?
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
        // In any other, a record with some text that a caller has chosen could not be written.
        if number("SELECT count(*) WHERE current_setting('server_encoding') = 'UTF8'")? == 0 {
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

impl Drop for Lease {
    fn drop(&mut self) {
        lock(&self.all).remove(&self.execution_id);
        self.session.send_with(&self.unlock, &self.execution_id);
    }
}

/// The host's name and some random digits, chosen once for each state folder.
fn own_name(folder: &Path) -> io::Result<String> {
    if !folder.join(NODE).exists() {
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
        let _ = draft.persist_noclobber(folder.join(NODE));
    }
    Ok(fs::read_to_string(folder.join(NODE))?.trim().into())
}
