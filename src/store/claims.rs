//! Claims, each of which gives one call the right to run an input.

use serde::{Deserialize, Serialize};

use super::Tx;
use super::row::{body, first};
use crate::base::json;
use crate::result::{Code, Failure};

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Claim {
    #[serde(rename = "execution_id")]
    pub execution_id: String,
    /// The hashes that identify the call's input.
    #[serde(rename = "inputs")]
    pub inputs: Vec<String>,
    /// Whether the skill version that took this claim is idempotent.
    #[serde(rename = "idempotent")]
    pub idempotent: bool,
    /// The permissions that the call required.
    #[serde(rename = "permissions")]
    pub permissions: Vec<String>,
    /// A hash of the call's caller and user.
    #[serde(rename = "caller")]
    pub caller: String,
    /// A hash that identifies the skill that had the id when the claim was taken.
    #[serde(rename = "identity")]
    pub identity: String,
    #[serde(rename = "is_flow")]
    pub is_flow: bool,
    /// A flow's progress as JSON, for as long as another call could resume the flow.
    #[serde(rename = "progress")]
    pub progress: Option<String>,
    /// When the claim was taken, by the wall clock. Format 1 has none.
    #[serde(rename = "wall", default)]
    pub wall: Option<i64>,
}

impl Tx<'_> {
    /// The claim in `slot`, unless it has expired by `time`. The claim of a running call does not expire.
    pub fn claim(&self, slot: &str, time: i64) -> Result<Option<Claim>, Failure> {
        let sql = "SELECT body FROM claims WHERE slot = ? AND (expires > ? OR execution_id IN (SELECT execution_id FROM running))";
        self.one(sql, &[&slot, &time], body)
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

    /// Applies `change` to all of a call's claims. Fails if it has none, which means that another call took it for
    /// lost.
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
        if changed == 0 {
            return Err(
                Code::INTERNAL.because("the call was taken for lost, and another has its claim")
            );
        }
        Ok(())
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

    /// Removes the expired claims of calls that are not running.
    pub fn expire_claims(&self) -> Result<(), Failure> {
        self.sweep(
            "claims",
            "slot",
            "expires <= ? AND execution_id NOT IN (SELECT execution_id FROM running)",
            &[&self.now()?.earliest],
        )
    }
}
