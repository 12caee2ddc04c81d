//! Tokens, each under the hash of its secret.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Tx, body};
use crate::base::json;
use crate::result::Failure;

#[derive(Debug, Deserialize, Serialize)]
pub struct Token {
    pub hash: String,
    pub name: String,
    /// Permissions and roles.
    pub permissions: BTreeSet<String>,
    pub created: i64,
    pub expires: Option<i64>,
    pub revoked: bool,
}

impl Token {
    /// Why it can no longer be used.
    pub fn lapse(&self, now: i64) -> Option<&'static str> {
        let expired = self.expires.is_some_and(|expires| expires <= now);
        self.revoked
            .then_some("revoked")
            .or(expired.then_some("expired"))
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
