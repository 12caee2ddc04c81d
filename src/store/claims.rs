//! Which call has the right to run an input, and the results that are kept for others.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::tx::{Values, first};
use super::{Tx, body};
use crate::base::{clock, json};
use crate::result::{Code, Failure};

/// About what a row takes beside its body, with its indexes.
const OVERHEAD: i64 = 250;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Claim {
    pub execution_id: String,
    /// The hashes by which its input is known.
    pub inputs: Vec<String>,
    /// Whether the version that it ran is.
    pub idempotent: bool,
    /// What its caller had to hold.
    pub permissions: Vec<String>,
    /// A key for its caller and user, and one for the skill that had the id then.
    pub caller: String,
    pub identity: String,
    pub is_flow: bool,
    /// How far a flow has come, as JSON, for as long as another call could go on from there.
    pub progress: Option<String>,
}

impl Tx<'_> {
    /// The claim of a call that has not ended does not expire.
    pub fn claim(&self, slot: &str) -> Result<Option<Claim>, Failure> {
        let sql = "SELECT body FROM claims WHERE slot = ? AND (expires > ? OR execution_id IN (SELECT execution_id FROM running))";
        self.one(sql, &[&slot, &clock::now()], body)
    }

    pub fn set_claim(&self, slot: &str, claim: &Claim, expires: i64) -> Result<(), Failure> {
        let sql = "INSERT INTO claims VALUES (?, ?, ?, ?) ON CONFLICT (slot) \
            DO UPDATE SET execution_id = excluded.execution_id, expires = excluded.expires, body = excluded.body";
        self.run(
            sql,
            &[
                &slot,
                &claim.execution_id,
                &expires,
                &json::to_string(claim),
            ],
        )
        .map(drop)
    }

    /// Changes all of a call's claims alike. It has none if another call has taken it for lost.
    pub fn change_claims(
        &self,
        execution_id: &str,
        change: impl FnOnce(&mut Claim),
    ) -> Result<(), Failure> {
        let claim = self.one(
            "SELECT body FROM claims WHERE execution_id = ? LIMIT 1",
            &[&execution_id],
            body::<Claim>,
        )?;
        let changed = claim.map_or(Ok(0), |mut claim| {
            change(&mut claim);
            self.run(
                "UPDATE claims SET execution_id = ?, body = ? WHERE execution_id = ?",
                &[&claim.execution_id, &json::to_string(&claim), &execution_id],
            )
        })?;
        (changed > 0).then_some(()).ok_or_else(|| {
            Code::INTERNAL.because("the call was taken for lost, and another has its claim")
        })
    }

    /// When a call's last claim expires, if it has any.
    pub fn claimed_until(&self, execution_id: &str) -> Result<Option<i64>, Failure> {
        Ok(self
            .one(
                "SELECT max(expires) FROM claims WHERE execution_id = ?",
                &[&execution_id],
                first,
            )?
            .flatten())
    }

    pub fn release_claims(&self, execution_id: &str) -> Result<(), Failure> {
        self.run(
            "DELETE FROM claims WHERE execution_id = ?",
            &[&execution_id],
        )
        .map(drop)
    }

    /// Keeps `value` until `expires`, or until `most` more bytes have been kept.
    pub fn keep(
        &self,
        key: &str,
        value: &impl Serialize,
        expires: i64,
        most: u64,
    ) -> Result<(), Failure> {
        let body = json::to_string(value);
        let now = clock::now();
        let last = self
            .one("SELECT max(position) FROM kept", &[], first::<Option<i64>>)?
            .flatten();
        let position = last.unwrap_or(0) + body.len() as i64 + OVERHEAD;
        let sql = "INSERT INTO kept VALUES (?, ?, ?, ?, ?) ON CONFLICT (key) \
            DO UPDATE SET position = excluded.position, time = excluded.time, expires = excluded.expires, body = excluded.body";
        self.run(sql, &[&key, &position, &now, &expires, &body])?;
        self.sweep(
            "kept",
            "key",
            "position <= ? OR expires <= ?",
            &[
                &(position - (most as i64).max(position - last.unwrap_or(0))),
                &now,
            ],
        )
    }

    pub fn keep_longer(&self, key: &str, expires: i64) -> Result<(), Failure> {
        self.run(
            "UPDATE kept SET expires = ? WHERE key = ? AND expires < ?",
            &[&expires, &key, &expires],
        )
        .map(drop)
    }

    /// A value, and when it was kept.
    pub fn kept<T: DeserializeOwned>(&self, key: &str) -> Result<Option<(T, i64)>, Failure> {
        self.one(
            "SELECT body, time FROM kept WHERE key = ? AND expires > ?",
            &[&key, &clock::now()],
            |row| Ok((body(row)?, row.get(1)?)),
        )
    }

    /// Removes the claims that `claim` no longer finds.
    pub fn expire_claims(&self) -> Result<(), Failure> {
        self.sweep(
            "claims",
            "slot",
            "expires <= ? AND execution_id NOT IN (SELECT execution_id FROM running)",
            &[&clock::now()],
        )
    }

    /// Whether this is the first process to ask about `key`, since the last one's time ran out.
    pub fn is_first(&self, key: &str, expires: i64) -> Result<bool, Failure> {
        let sql = "INSERT INTO done VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET expires = excluded.expires WHERE done.expires <= ?";
        let is_first = self.run(sql, &[&key, &expires, &clock::now()])? > 0;
        self.sweep("done", "key", "expires <= ?", &[&clock::now()])
            .map(|()| is_first)
    }

    /// Makes the time of `is_first` run out sooner.
    #[cfg(feature = "snapshots")]
    pub fn ask_again(&self, key: &str, expires: i64) -> Result<(), Failure> {
        self.run(
            "UPDATE done SET expires = ? WHERE key = ?",
            &[&expires, &key],
        )
        .map(drop)
    }

    /// Deletes rows that nothing needs any more. It waits for none that another node has, so that this cannot deadlock.
    pub(super) fn sweep(
        &self,
        table: &str,
        key: &str,
        condition: &str,
        values: Values,
    ) -> Result<(), Failure> {
        let unlocked = format!(
            "{key} IN (SELECT {key} FROM {table} WHERE {condition} FOR UPDATE SKIP LOCKED)"
        );
        self.run(
            &format!(
                "DELETE FROM {table} WHERE {}",
                self.either(condition, &unlocked)
            ),
            values,
        )
        .map(drop)
    }
}
