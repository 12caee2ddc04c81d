//! What the operator does to the registry, the tokens and the log. Each change is recorded in the
//! transaction that makes it.

pub mod catalogue;
mod publish;
#[cfg(feature = "snapshots")]
mod snapshots;
mod tokens;
pub mod verify;
mod versions;

use std::path::PathBuf;

use serde_json::json;

use crate::pipeline::{Authenticated, Supervisor, authenticate_blocking};
use crate::policy::access::{ADMIN, Caller, Credential};
use crate::result::Failure;
use crate::store::{Database, Kind, Record, Tx};
pub use publish::Publication;

/// A caller at the operator's session. What needs an admin checks that they are one.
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
        session.on_record("sign in", None, outcome)?;
        Ok(session)
    }

    /// `what` completes "may not …".
    pub fn require_admin(&self, what: &str) -> Result<(), Failure> {
        self.on_record(what, None, self.caller.require([ADMIN], what))
    }

    /// For an admin to read the log, once it has the calls that were cut off and the counts that are due.
    pub fn log<T>(&self, work: impl FnOnce(&Tx) -> Result<T, Failure>) -> Result<T, Failure> {
        self.require_admin("read the audit log")?;
        let bounds = &self.supervisor.host.config()?.audit;
        if self.store.exists() {
            // What is there can be read on a full disk too.
            let _ = self.store.write(|tx| {
                tx.record_lost_calls()
                    .and_then(|()| tx.record_tallies(bounds))
            });
        }
        self.store.look(work)
    }

    pub fn reset_health(&self, keys: &[PathBuf]) -> Result<(), Failure> {
        self.change("reset health", None, |tx| {
            keys.iter().try_for_each(|key| {
                let Some(health) = tx.health(key)? else {
                    return Ok(());
                };
                tx.forget_health(key)?;
                tx.append(
                    self.record(Kind::HealthReset)
                        .about(&health.skill_id, health.version),
                )
            })
        })
    }

    /// One transaction of an admin's, about the skill `id` if any.
    fn change<T>(
        &self,
        what: &str,
        id: Option<&str>,
        work: impl FnOnce(&Tx) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let done = self.caller.require([ADMIN], what).and_then(|()| {
            self.store
                .write_durably(|tx| tx.lock("registry", "").and_then(|()| work(tx)))
        });
        self.on_record(what, id, done)
    }

    /// Records `done` if it is a refusal. It is one all the same if that cannot be written.
    fn on_record<T>(
        &self,
        what: &str,
        id: Option<&str>,
        done: Result<T, Failure>,
    ) -> Result<T, Failure> {
        done.inspect_err(|failure| {
            let record = Record {
                skill_id: id.map(String::from),
                code: Some(failure.code.clone()),
                ..self.record(Kind::Refusal)
            };
            let _ = self.store.write(|tx| {
                tx.append(record.with(json!({"action": what})))?;
                tx.prune(&self.supervisor.host.config()?.audit)
            });
        })
    }

    fn record(&self, kind: Kind) -> Record {
        Record::new(kind, &self.caller.name)
    }
}
