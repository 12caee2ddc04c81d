//! Making and revoking tokens.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::json;

use super::session::AdminSession;
use crate::base::clock;
use crate::policy::access;
use crate::result::{Code, Failure};
use crate::store::{Kind, Lapse, Token};

impl AdminSession<'_> {
    /// Returns the token's secret. Only its hash is stored.
    pub fn create_token(
        &self,
        name: &str,
        permissions: BTreeSet<String>,
        lifetime: Option<Duration>,
    ) -> Result<String, Failure> {
        let mut bytes = [0; 32];
        getrandom::fill(&mut bytes).map_err(|error| Code::INTERNAL.because(error.to_string()))?;
        let secret = format!("sbx_{}", hex::encode(bytes));
        self.change("create a token", None, |tx| {
            access::check_name("a token's name", name)
                .map_err(|message| Code::INVALID_CONFIG.because(message))?;
            let now = tx.now()?;
            for other in tx.tokens()?.into_iter().filter(|other| other.name == name) {
                if matches!(tx.lapse(&other)?, None | Some(Lapse::ClockBehind)) {
                    let failure =
                        Code::CHANGE_REFUSED.because(format!("there is a token called {name:?}"));
                    return Err(failure.suggest("Revoke it first, or choose another name."));
                }
                // If it expired only because the wall clock is ahead, it must not come back beside the new one.
                tx.set_token(&Token {
                    deadline: Some(i64::MIN),
                    ..other
                })?;
            }
            let lifetime = lifetime.map(clock::millis);
            let token = Token {
                hash: access::hash(&secret),
                name: name.into(),
                permissions,
                created: now.wall,
                expires: lifetime.map(|lifetime| now.wall + lifetime),
                deadline: lifetime.map(|lifetime| now.latest + lifetime),
                revoked: false,
            };
            tx.set_token(&token)?;
            let details = json!({
                "token": name,
                "permissions": token.permissions,
                "expires": token.expires.map(clock::timestamp),
            });
            tx.append(self.record(Kind::TokenCreate).with(details))
        })?;
        Ok(secret)
    }

    pub fn revoke_token(&self, name: &str) -> Result<(), Failure> {
        self.change("revoke a token", None, |tx| {
            let named: Vec<_> = tx
                .tokens()?
                .into_iter()
                .filter(|token| token.name == name)
                .collect();
            if named.is_empty() {
                return Err(Code::CHANGE_REFUSED
                    .because(format!("there is no token called {name:?}"))
                    .suggest("`sandbox token list` has their names."));
            }
            named.into_iter().try_for_each(|token| {
                tx.set_token(&Token {
                    revoked: true,
                    ..token
                })
            })?;
            tx.append(self.record(Kind::TokenRevoke).with(json!({"token": name})))
        })
    }

    pub fn tokens(&self) -> Result<Vec<Token>, Failure> {
        self.require_admin("list tokens")?;
        self.store.read_or_empty(|tx| tx.tokens())
    }

    /// Each token, and why it cannot be used if it cannot.
    pub fn token_states(&self) -> Result<Vec<(Token, Option<Lapse>)>, Failure> {
        self.require_admin("list tokens")?;
        self.store.read_or_empty(|tx| {
            let with_lapse = |token| tx.lapse(&token).map(|lapse| (token, lapse));
            tx.tokens()?.into_iter().map(with_lapse).collect()
        })
    }
}
