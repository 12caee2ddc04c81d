//! The calls that have begun and not ended. One whose supervisor dies still gets an audit record.

use super::error::folder_error;
use super::row::body;
use super::tx::Connection;
use super::{Record, Tx, sqlite};
use crate::base::json;
use crate::result::Failure;

impl Tx<'_> {
    /// Notes that a call has begun, with the record to write if it never ends.
    pub fn mark_running(&self, execution_id: &str, if_lost: &Record) -> Result<(), Failure> {
        self.run(
            "INSERT INTO running VALUES (?, ?)",
            &[&execution_id, &json::to_string(if_lost)],
        )
        .map(drop)
    }

    pub fn mark_ended(&self, execution_id: &str) -> Result<(), Failure> {
        self.run(
            "DELETE FROM running WHERE execution_id = ?",
            &[&execution_id],
        )
        .map(drop)
    }

    /// Whether any process holds the call's lease.
    pub fn is_running(&self, execution_id: &str) -> Result<bool, Failure> {
        match self.connection {
            Connection::Sqlite(_) => sqlite::lease::is_held(self.folder, execution_id)
                .map_err(|error| folder_error(self.folder, error)),
            #[cfg(feature = "postgres")]
            Connection::Postgres { leases, .. } => {
                let is_free = || {
                    self.one(
                        "SELECT pg_try_advisory_xact_lock_shared(hashtextextended(?, 0))",
                        &[&execution_id],
                        super::row::first,
                    )
                };
                Ok(leases.holds(execution_id) || is_free()? == Some(false))
            }
        }
    }

    /// Whether a call of a release with one of these digests is running.
    pub fn is_any_running(&self, digests: &[String]) -> Result<bool, Failure> {
        for record in self.all("SELECT body FROM running", &[], body::<Record>)? {
            if record
                .digest
                .is_some_and(|digest| digests.contains(&digest))
                && self.is_running(&record.execution_id.unwrap_or_default())?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Writes the audit record of each call whose supervisor has died.
    pub fn record_lost_calls(&self) -> Result<(), Failure> {
        let unleased = "SELECT body FROM running WHERE pg_try_advisory_xact_lock_shared(hashtextextended(execution_id, 0)) FOR UPDATE SKIP LOCKED";
        for record in self.all(
            self.by_backend("SELECT body FROM running", unleased),
            &[],
            body::<Record>,
        )? {
            let id = record.execution_id.clone().unwrap_or_default();
            if !self.is_running(&id)? {
                self.mark_ended(&id)?;
                self.append(record)?;
            }
        }
        Ok(())
    }
}
