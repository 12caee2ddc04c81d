//! Leases, which show whether a call is still running on any node. Each running call holds an advisory lock, which the
//! server releases when the node's connection ends.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use tokio_postgres::Statement;

use super::session::Session;
use crate::base::sync::lock;
use crate::result::Failure;

const UNLOCK: &str = "SELECT pg_advisory_unlock(hashtextextended(?, 0))";

/// The execution ids whose leases were taken here. The server cannot be asked about these, because an advisory lock
/// does not conflict with the session that holds it.
#[derive(Clone, Default)]
pub struct Leases(Arc<Mutex<HashSet<String>>>);

pub struct Lease {
    session: Arc<Session>,
    unlock: Statement,
    execution_id: String,
    leases: Leases,
}

impl Leases {
    pub fn take(&self, session: &Arc<Session>, execution_id: &str) -> Result<Lease, Failure> {
        let unlock = session.prepare(UNLOCK)?;
        session.rows(
            "SELECT pg_advisory_lock(hashtextextended(?, 0))",
            &[&execution_id],
            &mut |_| Ok(()),
        )?;
        Ok(self.add(session, unlock, execution_id))
    }

    /// `None` if this node or another has the lock.
    pub fn try_take(&self, session: &Arc<Session>, name: &str) -> Result<Option<Lease>, Failure> {
        let unlock = session.prepare(UNLOCK)?;
        let mut is_taken = false;
        if !self.holds(name) {
            let sql = "SELECT pg_try_advisory_lock(hashtextextended(?, 0))";
            session.rows(sql, &[&name], &mut |row| {
                is_taken = row.get(0).unwrap_or(false);
                Ok(())
            })?;
        }
        Ok(is_taken.then(|| self.add(session, unlock, name)))
    }

    /// `unlock` is prepared already, because a lease may be dropped on a thread that cannot block.
    fn add(&self, session: &Arc<Session>, unlock: Statement, name: &str) -> Lease {
        lock(&self.0).insert(name.into());
        Lease {
            session: Arc::clone(session),
            unlock,
            execution_id: name.into(),
            leases: self.clone(),
        }
    }

    pub fn holds(&self, execution_id: &str) -> bool {
        lock(&self.0).contains(execution_id)
    }
}

impl Lease {
    pub fn is_lost(&self) -> bool {
        self.session.is_closed()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        lock(&self.leases.0).remove(&self.execution_id);
        self.session.send_with(&self.unlock, &self.execution_id);
    }
}
