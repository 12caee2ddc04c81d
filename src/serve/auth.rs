//! Authenticating an HTTP request, and the admin's token that a server creates on its first start.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use hyper::HeaderMap;
use hyper::header::AUTHORIZATION;

use super::jwt::KeyCache;
use super::server::Server;
use crate::pipeline::{Authenticated, authenticate};
use crate::policy::access::{ADMIN, Caller, Credential};
use crate::result::{Code, Failure};

const FIRST_TOKEN_NAME: &str = "serve";
const FIRST_TOKEN_FILE: &str = "token";

pub enum Auth {
    /// With `--no-auth`, every caller is an admin.
    Disabled,
    Required(Box<KeyCache>),
}

impl Auth {
    /// Checks the bearer token in `headers`. One with a dot is a JWT, if those are configured.
    pub async fn authenticate(&self, server: &Server, headers: &HeaderMap) -> Authenticated {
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
        let config = match server.config() {
            Ok(config) => config,
            Err(failure) => return Authenticated::refused(failure),
        };
        let (Some(settings), true) = (&config.serve.jwt, token.contains('.')) else {
            return authenticate(&server.supervisor, &Credential::Token(token.into())).await;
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

/// Creates an admin's token, once for each store. Returns the path of its file, if that exists. This blocks.
pub fn ensure_first_token(server: &Server) -> Result<Option<PathBuf>, Failure> {
    let Some(home) = &server.supervisor.host.home else {
        return Ok(None);
    };
    let session = server.session(Caller::ourselves());
    let path = home.state.join(FIRST_TOKEN_FILE);
    if session
        .tokens()?
        .iter()
        .all(|token| token.name != FIRST_TOKEN_NAME)
    {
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
        let token = match session.create_token(FIRST_TOKEN_NAME, [ADMIN.into()].into(), None) {
            // Another node has created the token meanwhile.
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
