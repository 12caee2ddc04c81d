//! Tokens, each under the hash of its secret.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::row::body;
use super::{Now, Tx};
use crate::base::json;
use crate::result::Failure;

#[derive(Debug, Deserialize, Serialize)]
pub struct Token {
    #[serde(rename = "hash")]
    pub hash: String,
    #[serde(rename = "name")]
    pub name: String,
    /// Permissions and roles.
    #[serde(rename = "permissions")]
    pub permissions: BTreeSet<String>,
    #[serde(rename = "created")]
    pub created: i64,
    #[serde(rename = "expires")]
    pub expires: Option<i64>,
    /// When it expires by the store's clock. A token from format 1 has only `expires`.
    #[serde(rename = "deadline", default, skip_serializing_if = "Option::is_none")]
    pub deadline: Option<i64>,
    #[serde(rename = "revoked")]
    pub revoked: bool,
}

/// Why a token cannot be used.
#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Lapse {
    Revoked,
    Expired,
    /// The wall clock is before the token was made, so nobody can say whether it has expired.
    ClockBehind,
}

impl Token {
    fn expiry_lapse(&self, expires: i64, now: Now) -> Option<Lapse> {
        let deadline = self.deadline.unwrap_or(expires);
        if now.is_within(self.created..expires, deadline) {
            None
        } else if now.wall < expires && now.latest < deadline {
            Some(Lapse::ClockBehind)
        } else {
            Some(Lapse::Expired)
        }
    }
}

impl Tx<'_> {
    /// Why `token` cannot be used now, or `None` if it can.
    pub fn lapse(&self, token: &Token) -> Result<Option<Lapse>, Failure> {
        Ok(match token.expires {
            _ if token.revoked => Some(Lapse::Revoked),
            Some(expires) => token.expiry_lapse(expires, self.now()?),
            None => None,
        })
    }

    pub fn token(&self, hash: &str) -> Result<Option<Token>, Failure> {
        self.one("SELECT body FROM tokens WHERE hash = ?", &[&hash], body)
    }

    pub fn tokens(&self) -> Result<Vec<Token>, Failure> {
        self.all(
            "SELECT body FROM tokens ORDER BY body ->> 'name', CAST(body ->> 'created' AS BIGINT)",
            &[],
            body,
        )
    }

    pub fn set_token(&self, token: &Token) -> Result<(), Failure> {
        self.run(
            "INSERT INTO tokens VALUES (?, ?) ON CONFLICT (hash) DO UPDATE SET body = excluded.body",
            &[&token.hash, &json::to_string(token)],
        )
        .map(drop)
    }
}
