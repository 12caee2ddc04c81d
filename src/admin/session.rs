//! An authenticated caller's access to the store. The other files here add its methods.

use std::path::PathBuf;

use serde_json::json;

use crate::pipeline::{Authenticated, Supervisor, authenticate_blocking};
use crate::policy::access::{ADMIN, Caller, Credential};
use crate::result::Failure;
use crate::store::{Database, Kind, Record, Tx};

/// An authenticated caller, who need not be an admin: each method that requires one checks that.
pub struct AdminSession<'a> {
    pub supervisor: &'a Supervisor,
    pub store: &'a Database,
    pub caller: Caller,
}

impl<'a> AdminSession<'a> {
    /// Authenticates `credential`, and records a refusal. This blocks, as all of a session's methods do.
    pub fn new(supervisor: &'a Supervisor, credential: &Credential) -> Result<Self, Failure> {
        let store = supervisor.required_store()?.database();
        let roles = &supervisor.host.config()?.roles;
        let Authenticated { caller, outcome } =
            authenticate_blocking(credential, Some(store), roles);
        let session = Self {
            supervisor,
            store,
            caller,
        };
        session.record_refusal("sign in", None, outcome)?;
        Ok(session)
    }

    /// Refuses a caller who is not an admin, and records the refusal. `action` completes the message "may not …".
    pub fn require_admin(&self, action: &str) -> Result<(), Failure> {
        self.record_refusal(action, None, self.caller.require([ADMIN], action))
    }

    /// Lets an admin read the audit log. It first records the calls that were cut off and the counts that are due.
    pub fn read_audit_log<T>(
        &self,
        work: impl FnOnce(&Tx) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        self.require_admin("read the audit log")?;
        let audit = &self.supervisor.host.config()?.audit;
        if self.store.exists() {
            // The error is ignored, so that the log can be read on a full disk too.
            let _ = self.store.write(|tx| {
                tx.record_lost_calls()
                    .and_then(|()| tx.record_counts(audit))
            });
        }
        self.store.read_or_empty(work)
    }

    pub fn reset_health(&self, keys: &[PathBuf]) -> Result<(), Failure> {
        self.change("reset health", None, |tx| {
            keys.iter().try_for_each(|key| {
                let Some(health) = tx.health(key)? else {
                    return Ok(());
                };
                tx.remove_health(key)?;
                tx.append(
                    self.record(Kind::HealthReset)
                        .about(&health.skill_id, health.version),
                )
            })
        })
    }

    /// Runs `work` for an admin, in one durable transaction that holds the registry's lock. `id` names the skill, if
    /// there is one, in the record of a refusal.
    pub(super) fn change<T>(
        &self,
        action: &str,
        id: Option<&str>,
        work: impl FnOnce(&Tx) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let outcome = self.caller.require([ADMIN], action).and_then(|()| {
            self.store
                .write_durably(|tx| tx.lock("registry", "").and_then(|()| work(tx)))
        });
        self.record_refusal(action, id, outcome)
    }

    /// Returns `outcome`, after recording it if it is a failure. The failure stands even if the record cannot be
    /// written.
    pub(super) fn record_refusal<T>(
        &self,
        action: &str,
        id: Option<&str>,
        outcome: Result<T, Failure>,
    ) -> Result<T, Failure> {
        outcome.inspect_err(|failure| {
            let record = Record {
                skill_id: id.map(String::from),
                code: Some(failure.code.clone()),
                ..self.record(Kind::Refusal)
            };
            let _ = self.store.write(|tx| {
                tx.append(record.with(json!({"action": action})))?;
                tx.prune(&self.supervisor.host.config()?.audit)
            });
        })
    }

    /// A new audit record, in the caller's name.
    pub(super) fn record(&self, kind: Kind) -> Record {
        Record::new(kind, &self.caller.name)
    }
}
