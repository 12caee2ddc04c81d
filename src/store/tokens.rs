//! Tokens, each under the hash of its secret.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::Tx;
use super::row::body;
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
    #[serde(rename = "revoked")]
    pub revoked: bool,
}

impl Token {
    /// Why the token can no longer be used, or `None` if it can.
    pub fn inactive_reason(&self, now: i64) -> Option<&'static str> {
        if self.revoked {
            Some("revoked")
        } else if self.expires.is_some_and(|expires| expires <= now) {
            Some("expired")
        } else {
            None
        }
    }
}

impl Tx<'_> {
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
