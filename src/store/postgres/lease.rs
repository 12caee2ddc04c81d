//! Leases, which show whether a call is still running on any node. Each running call holds an advisory lock, which the
//! server releases when the node's connection ends.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use tokio_postgres::Statement;

use super::session::Session;
use crate::base::sync::lock;
use crate::result::Failure;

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
        // Prepared now, because a lease may be dropped on a thread that cannot block.
        let unlock = session.prepare("SELECT pg_advisory_unlock(hashtextextended(?, 0))")?;
        session.rows(
            "SELECT pg_advisory_lock(hashtextextended(?, 0))",
            &[&execution_id],
            &mut |_| Ok(()),
        )?;
        lock(&self.0).insert(execution_id.into());
        Ok(Lease {
            session: Arc::clone(session),
            unlock,
            execution_id: execution_id.into(),
            leases: self.clone(),
        })
    }

    pub fn holds(&self, execution_id: &str) -> bool {
        lock(&self.0).contains(execution_id)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        lock(&self.leases.0).remove(&self.execution_id);
        self.session.send_with(&self.unlock, &self.execution_id);
    }
}
