//! Making and revoking tokens.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::json;

use super::session::AdminSession;
use crate::base::clock;
use crate::policy::access;
use crate::result::{Code, Failure};
use crate::store::{Kind, Token};

impl AdminSession<'_> {
    /// Returns the token's secret. Only its hash is stored.
    pub fn create_token(
        &self,
        name: &str,
        permissions: BTreeSet<String>,
        lifetime: Option<Duration>,
    ) -> Result<String, Failure> {
        let mut bytes = [0; 32];
        let now = clock::now();
        getrandom::fill(&mut bytes).map_err(|error| Code::INTERNAL.because(error.to_string()))?;
        let secret = format!("sbx_{}", hex::encode(bytes));
        let expires = lifetime.map(|lifetime| now + clock::millis(lifetime));
        let token = Token {
            hash: access::hash(&secret),
            name: name.into(),
            permissions,
            created: now,
            expires,
            revoked: false,
        };
        self.change("create a token", None, |tx| {
            access::check_name("a token's name", name)
                .map_err(|message| Code::INVALID_CONFIG.because(message))?;
            if tx
                .tokens()?
                .iter()
                .any(|other| other.name == name && other.inactive_reason(now).is_none())
            {
                let failure =
                    Code::CHANGE_REFUSED.because(format!("there is a token called {name:?}"));
                return Err(failure.suggest("Revoke it first, or choose another name."));
            }
            tx.set_token(&token)?;
            let details = json!({
                "token": name,
                "permissions": token.permissions,
                "expires": expires.map(clock::timestamp),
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
}
