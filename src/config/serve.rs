//! `[serve]`: a server's limits, and how it authenticates callers.

use std::fs;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;
use url::Url;

use super::clients::WebUrl;
use super::secrets::WithSecrets;
use crate::base::units::{Rate, size, time};

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Serve {
    /// The host names that requests may use, besides `localhost` and IP addresses.
    pub hosts: Vec<String>,
    pub concurrency: NonZeroU32,
    /// The maximum sum of the memory limits of all running calls.
    #[serde(deserialize_with = "size")]
    pub memory: Option<u64>,
    /// The most memory that the server itself uses for its clients.
    #[serde(deserialize_with = "size")]
    pub own_memory: Option<u64>,
    pub rate: Option<Rate>,
    pub caller: PerCaller,
    pub queue: usize,
    #[serde(deserialize_with = "time")]
    pub queue_wait: Duration,
    #[serde(deserialize_with = "size")]
    pub pool_memory: Option<u64>,
    #[serde(deserialize_with = "time")]
    pub pool_idle: Duration,
    /// How long a request's head may take to arrive. Its body then gets as long again, and its answer may go unread
    /// for as long.
    #[serde(deserialize_with = "time")]
    pub request_timeout: Duration,
    #[serde(deserialize_with = "time")]
    pub drain: Duration,
    /// The maximum number of entries in Redis's stream of events.
    pub event_backlog: NonZeroU32,
    /// The maximum size of all unfinished jobs, in bytes.
    #[serde(deserialize_with = "size")]
    pub job_backlog: u64,
    pub jwt: Option<Jwt>,
    pub webhook: Option<WithSecrets>,
    /// The base URL of an OTLP/HTTP collector.
    pub otlp: Option<Url>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PerCaller {
    pub concurrency: Option<NonZeroU32>,
    pub rate: Option<Rate>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Jwt {
    pub jwks: Jwks,
    pub issuer: String,
    pub audience: String,
    /// The JWT claim that lists a caller's permissions.
    #[serde(default = "scope")]
    pub claim: String,
    /// The scopes that a client is told to ask the issuer for.
    #[serde(default)]
    pub scopes: Vec<String>,
    /// Where clients reach this server, if a proxy changes the `Host` of their requests.
    pub public_url: Option<WebUrl>,
}

fn scope() -> String {
    "scope".into()
}

/// Where the JSON Web Key Set is.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub enum Jwks {
    File(PathBuf),
    Web(Url),
}

impl TryFrom<String> for Jwks {
    type Error = &'static str;

    fn try_from(written: String) -> Result<Self, Self::Error> {
        let is_safe = |url: &Url| {
            url.scheme() == "https"
                || (url.scheme() == "http"
                    && matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]")))
        };
        match written.parse().ok().filter(is_safe) {
            Some(url) => Ok(Self::Web(url)),
            None if written.starts_with('/') => Ok(Self::File(written.into())),
            None => Err("jwks must be an absolute path, or an https:// URL"),
        }
    }
}

impl Default for Serve {
    fn default() -> Self {
        Self {
            hosts: Vec::new(),
            concurrency: NonZeroU32::MIN.saturating_add(255),
            memory: None,
            own_memory: None,
            rate: None,
            caller: PerCaller::default(),
            queue: 256,
            // Longer than a call's default timeout, so that the call which is next in line gets its turn.
            queue_wait: Duration::from_secs(15),
            pool_memory: None,
            pool_idle: Duration::from_secs(30),
            request_timeout: Duration::from_secs(10),
            drain: Duration::from_secs(30),
            event_backlog: NonZeroU32::MIN.saturating_add(9999),
            job_backlog: 64 << 20,
            jwt: None,
            webhook: None,
            otlp: None,
        }
    }
}

/// The memory that this process and its children may have: the machine's, or their cgroup's limit.
pub fn machine_memory() -> u64 {
    let own = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = Path::new(
        own.lines()
            .find_map(|line| line.strip_prefix("0::/"))
            .unwrap_or_default(),
    );
    let limit = |group: &Path| {
        fs::read_to_string(format!("/sys/fs/cgroup/{}/memory.max", group.display()))
            .ok()?
            .trim()
            .parse()
            .ok()
    };
    let total = nix::sys::sysinfo::sysinfo().map_or(1 << 30, |machine| machine.ram_total());
    own.ancestors().filter_map(limit).fold(total, u64::min)
}
