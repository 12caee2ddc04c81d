//! Who a request is from, and the token that a first start makes.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use hyper::HeaderMap;
use hyper::header::AUTHORIZATION;

use super::Gateway;
use super::jwt::Keys;
use crate::pipeline::{Authenticated, authenticate};
use crate::policy::access::{ADMIN, Caller, Credential};
use crate::result::{Code, Failure};

/// The first token's name, and its file's.
const FIRST: &str = "serve";
const FILE: &str = "token";

pub enum Auth {
    /// Everybody is the operator.
    Open,
    Required(Box<Keys>),
}

impl Auth {
    /// Who sent `headers`.
    pub async fn identify(&self, gateway: &Gateway, headers: &HeaderMap) -> Authenticated {
        let Self::Required(keys) = self else {
            return Authenticated::accepted(Caller::admin("anonymous"));
        };
        let header = headers
            .get(AUTHORIZATION)
            .and_then(|header| header.to_str().ok()?.split_once(' '));
        let Some((_, token)) = header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("Bearer"))
        else {
            let failure = Code::UNAUTHENTICATED.because("the request has no token");
            return Authenticated::refused(failure.suggest("Send the header Authorization: Bearer TOKEN. The server's log says where its first token is."));
        };
        let config = match gateway.supervisor.host.config() {
            Ok(config) => config,
            Err(failure) => return Authenticated::refused(failure),
        };
        let (Some(settings), true) = (&config.serve.jwt, token.contains('.')) else {
            return authenticate(&gateway.supervisor, &Credential::Token(token.into())).await;
        };
        match keys.verify(token.trim(), settings).await {
            Ok((subject, permissions)) => Authenticated::accepted(Caller::known(
                format!("jwt:{subject}"),
                Some(subject),
                config.roles.expand(&permissions),
            )),
            Err(failure) => Authenticated::refused(failure),
        }
    }
}

/// Makes an admin's token, once for each store. Returns its file, if that is there.
pub fn first_token(gateway: &Gateway) -> Result<Option<PathBuf>, Failure> {
    let Some(home) = &gateway.supervisor.host.home else {
        return Ok(None);
    };
    let session = gateway.session(Caller::ourselves());
    let path = home.state.join(FILE);
    if session.tokens()?.iter().all(|token| token.name != FIRST) {
        let failed = |error| {
            Code::STORE_UNAVAILABLE.because(format!("cannot write {}: {error}", path.display()))
        };
        let _ = fs::remove_file(&path);
        let mut file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&path)
            .map_err(failed)?;
        let token = match session.create_token(FIRST, [ADMIN.into()].into(), None) {
            // Another node has made it meanwhile.
            Err(failure) if failure.is(Code::CHANGE_REFUSED) => {
                return fs::remove_file(&path).map(|()| None).map_err(failed);
            }
            token => token?,
        };
        writeln!(file, "{token}")
            .and_then(|()| file.sync_all())
            .map_err(failed)?;
    }
    Ok(path.exists().then_some(path))
}
