//! Which call has the right to run an input, and the results that are kept for others.

use rusqlite::params;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Tx, body};
use crate::failure::Failure;
use crate::{clock, json};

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
    pub fn expire_claims(&self, now: i64) -> Result<(), Failure> {
        self.run("DELETE FROM claims WHERE expires <= ? AND execution_id NOT IN (SELECT execution_id FROM running)", [now])?;
        self.run("DELETE FROM kept WHERE expires <= ?", [now])
            .map(drop)
    }

    pub fn claim(&self, slot: &str) -> Result<Option<Claim>, Failure> {
        self.one("SELECT body FROM claims WHERE slot = ?", [slot], body)
    }

    pub fn set_claim(&self, slot: &str, claim: &Claim, expires: i64) -> Result<(), Failure> {
        let values = params![slot, claim.execution_id, expires, json::to_string(claim)];
        self.run("INSERT OR REPLACE INTO claims VALUES (?, ?, ?, ?)", values)
            .map(drop)
    }

    /// From here on, a call's claims stand even if it is lost.
    pub fn harden_claims(&self, execution_id: &str) -> Result<(), Failure> {
        self.run("UPDATE claims SET body = json_set(body, '$.idempotent', json('false')) WHERE execution_id = ?", [execution_id]).map(drop)
    }

    pub fn set_progress(&self, execution_id: &str, progress: Option<&str>) -> Result<(), Failure> {
        self.run(
            "UPDATE claims SET body = json_set(body, '$.progress', ?) WHERE execution_id = ?",
            params![progress, execution_id],
        )
        .map(drop)
    }

    /// Gives all of a call's claims to the one that goes on from it.
    pub fn pass_claims(&self, execution_id: &str, to: &Claim) -> Result<(), Failure> {
        self.run(
            "UPDATE claims SET execution_id = ?, body = ? WHERE execution_id = ?",
            [&to.execution_id, &json::to_string(to), execution_id],
        )
        .map(drop)
    }

    /// When a call's last claim expires, if it has any.
    pub fn claimed_until(&self, execution_id: &str) -> Result<Option<i64>, Failure> {
        Ok(self
            .one(
                "SELECT max(expires) FROM claims WHERE execution_id = ?",
                [execution_id],
                |row| row.get(0),
            )?
            .flatten())
    }

    pub fn release_claims(&self, execution_id: &str) -> Result<(), Failure> {
        self.run("DELETE FROM claims WHERE execution_id = ?", [execution_id])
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
        let (body, now) = (json::to_string(value), clock::now());
        let last = self.one(
            "SELECT position FROM kept ORDER BY position DESC LIMIT 1",
            [],
            |row| row.get(0),
        )?;
        let position = last.unwrap_or(0) + body.len() as i64 + OVERHEAD;
        self.run(
            "DELETE FROM kept WHERE position <= ? OR expires <= ?",
            [position - most as i64, now],
        )?;
        self.run(
            "INSERT OR REPLACE INTO kept VALUES (?, ?, ?, ?, ?)",
            params![position, key, now, expires, body],
        )
        .map(drop)
    }

    pub fn keep_longer(&self, key: &str, expires: i64) -> Result<(), Failure> {
        self.run(
            "UPDATE kept SET expires = max(expires, ?) WHERE key = ?",
            params![expires, key],
        )
        .map(drop)
    }

    /// A value, and when it was kept.
    pub fn kept<T: DeserializeOwned>(&self, key: &str) -> Result<Option<(T, i64)>, Failure> {
        self.one("SELECT body, time FROM kept WHERE key = ?", [key], |row| {
            Ok((body(row)?, row.get(1)?))
        })
    }
}
