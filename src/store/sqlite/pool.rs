//! This process's connections to the database in one state folder. Each transaction first checks that the files are
//! still those that were opened, because the folder may have been restored, replaced or deleted.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};
use std::{mem, thread};

use rusqlite::Connection;

use super::files::{Files, WAL};
use super::lease::Leases;
use super::machine_lock;
use super::open::{self, Error};
use super::wal;
use crate::base::folders;
use crate::base::sync::lock;
use crate::manifest::folder::Folder;

/// A folder that has been replaced is opened once nothing in it has changed for this long. Until then a copy may still
/// be under way.
const QUIET_TIME: Duration = Duration::from_secs(1);
/// How long a transaction waits for that, and for the transactions on the old files to end.
const MAX_WAIT: Duration = Duration::from_secs(10);
const MAX_IDLE: usize = 4;

/// SQLite shares a database's `-shm` among all of a process's connections, so they can only be reopened together.
static POOLS: Mutex<Vec<Weak<Pool>>> = Mutex::new(Vec::new());

pub struct Pool {
    folder: PathBuf,
    pub leases: Leases,
    state: Mutex<State>,
    returned: Condvar,
}

#[derive(Default)]
struct State {
    /// `None` until the database is first opened.
    files: Option<Files>,
    idle: Vec<Connection>,
    taken: usize,
    /// After `idle`, so that it is held for as long as a connection is open.
    machine_lock: Option<File>,
    /// A connection that was taken in an earlier generation is closed when it comes back.
    generation: u64,
    /// A commit of this process is under way, and may checkpoint.
    commits: usize,
    wal_bound: u64,
}

/// A connection in use. It is closed when this is dropped, which rolls back, unless it is [kept](Self::keep).
pub struct Taken<'a> {
    pub connection: Connection,
    /// After `connection`, so that it is dropped after it.
    loan: Loan<'a>,
}

struct Loan<'a> {
    pool: &'a Pool,
    generation: u64,
}

impl Pool {
    pub fn of(folder: &Path) -> Arc<Self> {
        let mut pools = lock(&POOLS);
        pools.retain(|pool| pool.strong_count() > 0);
        let mut open = pools.iter().filter_map(Weak::upgrade);
        open.find(|pool| pool.folder == folder).unwrap_or_else(|| {
            let pool = Arc::new(Self {
                folder: folder.into(),
                leases: Leases::default(),
                state: Mutex::default(),
                returned: Condvar::new(),
            });
            pools.push(Arc::downgrade(&pool));
            pool
        })
    }

    /// `max_audit_bytes` counts only when the database is opened.
    pub fn take(&self, max_audit_bytes: u64) -> Result<Taken<'_>, Error> {
        let mut state = self.follow_files(lock(&self.state))?;
        if state.files.is_none() {
            folders::create_private(&self.folder)?;
            state.machine_lock =
                Some(machine_lock::take(&self.folder)?.ok_or(Error::OtherMachine)?);
            state.wal_bound = wal::bound(&self.folder, max_audit_bytes)?;
        }
        let connection = match state.idle.pop() {
            Some(connection) => connection,
            None => open::open(&self.folder, state.wal_bound)?,
        };
        if state.files.is_none() {
            let longest = state.wal_bound.min(wal::MAX_AT_OPEN);
            wal::truncate_if_over(longest, &self.folder, &connection, Duration::ZERO)?;
            state.files = Some(Files::look(&self.folder));
        }
        self.leases.renew(&self.folder)?;
        Ok(self.lend(connection, &mut state))
    }

    /// An idle connection, if there is one that needs no wait and no more than a check.
    pub fn try_take(&self) -> Option<Taken<'_>> {
        let found = Files::look(&self.folder);
        let mut state = self.state.try_lock().ok()?;
        let known = state.files?;
        if !found.are_same(&known) || found.written != known.written {
            return None;
        }
        let connection = state.idle.pop()?;
        Some(self.lend(connection, &mut state))
    }

    pub fn release_memory(&self) {
        for connection in &lock(&self.state).idle {
            let _ = connection.release_memory();
        }
    }

    fn lend(&self, connection: Connection, state: &mut State) -> Taken<'_> {
        state.taken += 1;
        let loan = Loan {
            pool: self,
            generation: state.generation,
        };
        Taken { connection, loan }
    }

    /// Closes the connections that no longer show what is in the folder.
    fn follow_files<'a>(
        &self,
        mut state: MutexGuard<'a, State>,
    ) -> Result<MutexGuard<'a, State>, Error> {
        let deadline = Instant::now() + MAX_WAIT;
        while let Some(known) = state.files {
            let found = Files::look(&self.folder);
            if found.are_same(&known) {
                if found.written != known.written && state.commits == 0 {
                    // Most likely another process has checkpointed. But after a copy over the file, SQLite would go
                    // on with the pages in its cache.
                    check_usable(&found, &known)?;
                    state.close_all();
                    state.files = Some(found);
                }
                break;
            }
            state.close_all();
            if state.taken == 0 {
                self.wait_until_usable(&known, deadline)?;
                state.files = None;
            } else if let Some(rest) = deadline.checked_duration_since(Instant::now()) {
                let waited = self.returned.wait_timeout(state, rest);
                state = waited.unwrap_or_else(PoisonError::into_inner).0;
            } else {
                return Err(Error::Replaced);
            }
        }
        Ok(state)
    }

    fn wait_until_usable(&self, known: &Files, deadline: Instant) -> Result<(), Error> {
        // Another process that has reopened the store may be writing the log all the time.
        let stamp = || Folder::stamp(&self.folder, &self.folder.join(WAL));
        let mut files = Files::look(&self.folder);
        check_usable(&files, known)?;
        let mut last_stamp = stamp();
        loop {
            thread::sleep(QUIET_TIME);
            let earlier = mem::replace(&mut files, Files::look(&self.folder));
            check_usable(&files, known)?;
            if mem::replace(&mut last_stamp, stamp()) == last_stamp {
                return Ok(());
            }
            if Instant::now() > deadline {
                // Skills may be changing their state all the time too.
                let is_quiet = files.are_same(&earlier) && files.written == earlier.written;
                return if is_quiet {
                    Ok(())
                } else {
                    Err(Error::Replaced)
                };
            }
        }
    }
}

/// A store that has gone is not made anew, because that would get in the way of whoever is restoring it.
fn check_usable(found: &Files, known: &Files) -> Result<(), Error> {
    if !found.has_database() {
        Err(Error::Deleted)
    } else if found.has_wal_of(known) {
        Err(Error::StaleWal)
    } else {
        Ok(())
    }
}

impl State {
    fn close_all(&mut self) {
        self.idle.clear();
        self.generation += 1;
    }
}

impl Taken<'_> {
    /// Commits a write. It fails if the files were replaced meanwhile, as the write is then in none that counts.
    pub fn commit(&self) -> Result<(), Error> {
        let pool = self.loan.pool;
        let written_before = Files::written(&pool.folder);
        let wal_bound = {
            let mut state = lock(&pool.state);
            state.commits += 1;
            state.wal_bound
        };
        let committed = self
            .connection
            .prepare_cached("COMMIT")
            .and_then(|mut commit| commit.execute([]));
        let mut after = Files::look(&pool.folder);
        if committed.is_ok() && after.wal_size > wal_bound {
            let _ = wal::truncate_if_over(
                wal_bound,
                &pool.folder,
                &self.connection,
                wal::READERS_TIMEOUT,
            );
            after = Files::look(&pool.folder);
        }
        let mut state = lock(&pool.state);
        state.commits -= 1;
        committed?;
        match &mut state.files {
            Some(known) if known.are_same(&after) => {
                // A change during the commit is its own checkpoint.
                if known.written == written_before {
                    known.written = after.written;
                }
                Ok(())
            }
            _ => Err(Error::Replaced),
        }
    }

    /// Gives the connection back for the next transaction.
    pub fn keep(self) {
        let Self { connection, loan } = self;
        let mut state = lock(&loan.pool.state);
        if state.generation == loan.generation && state.idle.len() < MAX_IDLE {
            state.idle.push(connection);
        } else {
            drop(connection);
        }
        drop(state);
        drop(loan);
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.pool.state);
        state.taken -= 1;
        // Only the last connection of an earlier generation is waited for.
        if state.generation != self.generation {
            self.pool.returned.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use crate::store::{Database, Kind, Record};

    #[test]
    fn a_write_to_files_that_were_replaced_meanwhile_fails() {
        let place = tempfile::tempdir().unwrap();
        let home = place.path().join("home");
        let database = Database::sqlite(home.clone());
        let append = |meanwhile: &dyn Fn()| {
            database.write(|tx| {
                meanwhile();
                tx.append(Record::new(Kind::Call, "test"))
            })
        };
        append(&|| {}).unwrap();
        let moved = append(&|| fs::rename(&home, place.path().join("old")).unwrap());
        assert!(moved.unwrap_err().message.contains("being replaced"));
    }
}
