//! `[clients.NAME]`: a service that the supervisor reaches for a skill.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::time::Duration;

use hyper::header::HeaderName;
use serde::Deserialize;
use url::Url;

use super::secrets::WithSecrets;
use crate::base::names::{HostPath, Variable};
use crate::base::units::{Rate, time};
use crate::manifest::hosts::Target;

#[derive(Clone)]
pub enum Client {
    Tcp(Target),
    Http(Box<Http>),
}

#[derive(Clone)]
pub struct Http {
    pub url: Url,
    pub headers: Vec<(HeaderName, WithSecrets)>,
    pub query: BTreeMap<String, WithSecrets>,
    pub oauth: Option<OAuth>,
    /// The certificates to trust in place of the system's, in PEM.
    pub ca: Option<HostPath>,
    /// The methods that a skill may use. `None` allows all.
    pub methods: Option<Vec<String>>,
    /// The paths that a skill may request. `None` allows all.
    pub paths: Option<Vec<String>>,
    pub timeout: Option<Duration>,
    pub rate: Option<Rate>,
    pub breaker: BreakerConfig,
}

/// The client credentials grant of RFC 6749.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OAuth {
    pub token_url: WebUrl,
    pub client_id: WithSecrets,
    pub client_secret: WithSecrets,
    pub scope: Option<String>,
    pub audience: Option<String>,
    /// For a server that does not take the id and the secret by Basic authentication.
    #[serde(default)]
    pub in_body: bool,
}

/// An `http` or `https` URL with no credentials in it.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct WebUrl(pub Url);

/// The settings of a client's circuit breaker.
#[derive(Clone, Copy)]
pub struct BreakerConfig {
    /// This many failures in a row open the breaker.
    pub failures: u32,
    /// How long the breaker then stays open.
    pub wait: Duration,
}

/// A client's table as `config.toml` has it, before it is validated.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Written {
    tcp: Option<Target>,
    url: Option<WebUrl>,
    headers: BTreeMap<String, WithSecrets>,
    query: BTreeMap<String, WithSecrets>,
    oauth: Option<OAuth>,
    ca: Option<HostPath>,
    methods: Option<Vec<String>>,
    paths: Option<Vec<String>>,
    #[serde(deserialize_with = "time")]
    timeout: Option<Duration>,
    rate: Option<Rate>,
    breaker: Option<WrittenBreaker>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct WrittenBreaker {
    failures: Option<NonZeroU32>,
    #[serde(deserialize_with = "time")]
    wait: Option<Duration>,
}

impl TryFrom<Written> for Client {
    /// An error completes a sentence that begins with the client's name.
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        let Written {
            tcp,
            url,
            headers,
            query,
            oauth,
            ca,
            methods,
            paths,
            timeout,
            rate,
            breaker,
        } = written;
        let has_http_key = [
            !headers.is_empty(),
            !query.is_empty(),
            oauth.is_some(),
            ca.is_some(),
            methods.is_some(),
            paths.is_some(),
            timeout.is_some(),
            rate.is_some(),
            breaker.is_some(),
        ];
        let url = match (tcp, url) {
            (Some(target), None) if !has_http_key.contains(&true) => return Ok(Self::Tcp(target)),
            (Some(_), _) => return Err("has tcp, and so can have no other key".into()),
            (None, url) => url.ok_or("needs a url, or tcp")?.0,
        };
        if url.query().is_some() {
            return Err("has a query in its url; put that under query".into());
        } else if let Some(path) = paths
            .iter()
            .flatten()
            .find(|path| !path.starts_with('/') || path.trim_end_matches('*').contains('*'))
        {
            return Err(format!(
                "has the path {path:?}; each begins with /, and only its end can be *"
            ));
        }
        let breaker = breaker.unwrap_or_default();
        Ok(Self::Http(Box::new(Http {
            url,
            headers: parse_headers(headers)?,
            query,
            oauth,
            ca,
            methods,
            paths,
            timeout,
            rate,
            breaker: BreakerConfig {
                failures: breaker.failures.map_or(5, u32::from),
                wait: breaker.wait.unwrap_or(Duration::from_secs(30)),
            },
        })))
    }
}

/// An error completes a sentence that begins with the name of what has the headers.
pub(super) fn parse_headers(
    written: BTreeMap<String, WithSecrets>,
) -> Result<Vec<(HeaderName, WithSecrets)>, String> {
    let headers = written.into_iter().map(|(name, value)| match name.parse() {
        Ok(name) => Ok((name, value)),
        Err(_) => Err("has a header whose name is not valid".into()),
    });
    headers.collect()
}

impl Client {
    /// The names of the secrets that this client uses.
    pub fn secrets(&self) -> Vec<&Variable> {
        let Self::Http(http) = self else {
            return Vec::new();
        };
        let oauth = http
            .oauth
            .iter()
            .flat_map(|oauth| [&oauth.client_id, &oauth.client_secret]);
        let all = http
            .headers
            .iter()
            .map(|(_, value)| value)
            .chain(http.query.values())
            .chain(oauth);
        all.flat_map(WithSecrets::names).collect()
    }
}

impl TryFrom<String> for WebUrl {
    type Error = &'static str;

    fn try_from(written: String) -> Result<Self, Self::Error> {
        match Url::parse(&written) {
            Ok(url) if !url.username().is_empty() || url.password().is_some() => {
                Err("a url cannot hold a password; use an Authorization header")
            }
            Ok(url) if ["http", "https"].contains(&url.scheme()) => Ok(Self(url)),
            _ => Err("this is not a url, such as \"https://api.example.com/v1\""),
        }
    }
}
