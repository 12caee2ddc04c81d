//! Who a request is from, and the token that a first start makes.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use hyper::HeaderMap;
use hyper::header::AUTHORIZATION;

use super::Gateway;
use super::jwt::Keys;
use crate::access::{Caller, Credential};
use crate::config::roles::ADMIN;
use crate::failure::{Code, Failure};

/// The first token's name, and its file's.
const FIRST: &str = "serve";
const FILE: &str = "token";

pub enum Auth {
    /// Everybody is the operator.
    Open,
    Required(Box<Keys>),
}

impl Auth {
    /// Makes `caller` whoever sent `headers`, as far as that is known.
    pub async fn identify(
        &self,
        gateway: &Gateway,
        headers: &HeaderMap,
        caller: &mut Caller,
    ) -> Result<(), Failure> {
        let Self::Required(keys) = self else {
            *caller = Caller::admin("anonymous");
            return Ok(());
        };
        let header = headers
            .get(AUTHORIZATION)
            .and_then(|header| header.to_str().ok()?.split_once(' '));
        let Some((_, token)) = header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("Bearer"))
        else {
            let failure = Code::UNAUTHENTICATED.because("the request has no token");
            return Err(failure.suggest("Send the header Authorization: Bearer TOKEN. The server's log says where its first token is."));
        };
        let config = gateway.sandbox.host.config()?;
        match config.serve.jwt.as_ref().filter(|_| token.contains('.')) {
            None => caller.authenticate(
                &Credential::Token(token.into()),
                gateway.sandbox.store()?,
                &config.roles,
            ),
            Some(settings) => {
                keys.verify(token.trim(), settings)
                    .await
                    .map(|(subject, permissions)| {
                        *caller = Caller::known(
                            format!("jwt:{subject}"),
                            Some(subject),
                            config.roles.expand(&permissions),
                        );
                    })
            }
        }
    }
}

/// Makes an admin's token, once for each store. Returns its file, if that is there.
pub fn first_token(gateway: &Gateway) -> Result<Option<PathBuf>, Failure> {
    let Some(home) = &gateway.sandbox.host.home else {
        return Ok(None);
    };
    let (desk, path) = (gateway.desk(Caller::ourselves()), home.state.join(FILE));
    if desk.tokens()?.iter().all(|token| token.name != FIRST) {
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
        let token = match desk.create_token(FIRST, [ADMIN.into()].into(), None) {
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
