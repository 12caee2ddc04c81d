//! Turns a credential into a caller.

use std::collections::BTreeSet;

use super::request::Request;
use super::supervisor::Supervisor;
use crate::config::roles::Roles;
use crate::policy::access::{self, Caller, Credential};
use crate::result::{Code, Failure};
use crate::store::{Database, Lapse, Token, Tx};

pub struct Authenticated {
    /// A refused caller has no permissions. Their name, if it is known, is only for the record.
    pub caller: Caller,
    pub outcome: Result<(), Failure>,
}

/// Authenticates the request's credential, and then checks that its holder may call for the request's user.
pub async fn authenticate_request(supervisor: &Supervisor, request: &Request) -> Authenticated {
    let Authenticated {
        mut caller,
        mut outcome,
    } = authenticate(supervisor, &request.credential).await;
    if let Some(user) = &request.user {
        outcome = outcome.and_then(|()| caller.act_as(user));
    }
    Authenticated { caller, outcome }
}

pub async fn authenticate(supervisor: &Supervisor, credential: &Credential) -> Authenticated {
    let (store, config) = match (supervisor.store(), supervisor.host.config()) {
        (Ok(store), Ok(config)) => (store, config),
        (Err(failure), _) | (_, Err(failure)) => return Authenticated::refused(failure),
    };
    let Some((store, hash)) = store.zip(token_hash(credential)) else {
        return authenticate_blocking(credential, None, &config.roles);
    };
    if let Ok(found) = store.database().try_read(|tx| find_token(tx, &hash)) {
        return judge_token(found, &config.roles);
    }
    let find = move |database: &Database| database.read_or_empty(|tx| find_token(tx, &hash));
    judge_token(store.on_reader(find).await, &config.roles)
}

/// For a thread that may block. Only a token needs the `database`.
pub fn authenticate_blocking(
    credential: &Credential,
    database: Option<&Database>,
    roles: &Roles,
) -> Authenticated {
    match (credential, token_hash(credential).zip(database)) {
        (Credential::Known(caller), _) => Authenticated::accepted(caller.clone()),
        (Credential::Operator, _) => Authenticated::accepted(Caller::admin("operator")),
        (_, Some((hash, database))) => {
            judge_token(database.read_or_empty(|tx| find_token(tx, &hash)), roles)
        }
        (_, None) => Authenticated::refused(refusal("cannot be checked without a state folder")),
    }
}

fn token_hash(credential: &Credential) -> Option<String> {
    match credential {
        Credential::Token(secret) => Some(access::hash(secret)),
        Credential::Shown(hash) => Some(hash.clone()),
        Credential::Known(_) | Credential::Operator => None,
    }
}

/// A token, and why it no longer counts if it does not.
type Found = Option<(Option<Lapse>, Token)>;

fn find_token(tx: &Tx, hash: &str) -> Result<Found, Failure> {
    match tx.token(hash)? {
        Some(token) => Ok(Some((tx.lapse(&token)?, token))),
        None => Ok(None),
    }
}

fn refusal(why: &str) -> Failure {
    Code::UNAUTHENTICATED
        .because(format!("the token {why}"))
        .suggest("An admin can make one with `sandbox token create`.")
}

fn judge_token(found: Result<Found, Failure>, roles: &Roles) -> Authenticated {
    let (lapse, token) = match found {
        Ok(Some(found)) => found,
        Ok(None) => return Authenticated::refused(refusal("is not known")),
        Err(failure) => return Authenticated::refused(failure),
    };
    let name = format!("token:{}", token.name);
    if let Some(lapse) = lapse {
        let refusal = match lapse {
            Lapse::Revoked => refusal("is revoked"),
            Lapse::Expired => refusal("is expired"),
            Lapse::ClockBehind => {
                refusal("may have expired: the host's clock is before the time that it was made")
                    .suggest("Try again once that clock is right.")
            }
        };
        return Authenticated {
            caller: Caller::known(name, None, BTreeSet::new()),
            outcome: Err(refusal),
        };
    }
    let permissions = roles.expand(&token.permissions);
    Authenticated::accepted(
        Caller::known(name, Some(token.name), permissions).with_token(token.hash),
    )
}

impl Authenticated {
    pub fn accepted(caller: Caller) -> Self {
        Self {
            caller,
            outcome: Ok(()),
        }
    }

    pub fn refused(failure: Failure) -> Self {
        Self {
            caller: Caller::unknown(),
            outcome: Err(failure),
        }
    }
}
