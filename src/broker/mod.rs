//! A skill's access to the network: its granted hosts, directly or through a proxy, the operator's clients, and other
//! skills. Each request comes from the init of one call, and so belongs to that call.

mod api;
mod breaker;
mod client;
mod context;
mod dial;
mod flows;
mod http;
mod oauth;
mod paths;
mod proxy;
mod pump;
mod refusal;
mod relay;
mod service;
mod session;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::{Arc, Mutex};

use sandbox_runner::{Pipes, egress_address};
use tokio::sync::mpsc;

use crate::base::mask::Mask;
use crate::base::names::{ClientName, Variable};
use crate::base::sync::lock;
use crate::base::text;
use crate::config::clients::Client;
use crate::config::{self, Config};
use crate::policy::granted::Granted;
use crate::result::{Code, Failure};
pub use api::ApiRequest;
use client::HttpClient;
pub use context::Traffic;
use service::Service;
use session::Session;

/// What calls share: each HTTP client's connections, OAuth token, rate limiter and circuit breakers.
#[derive(Default)]
pub struct Broker {
    clients: Mutex<BTreeMap<ClientName, Arc<HttpClient>>>,
}

/// One call's network access and secrets.
pub struct Egress {
    pub env: Vec<(OsString, OsString)>,
    /// Masks every secret that the skill or its clients use.
    pub mask: Mask,
    /// The skill's requests to `$SKILL_API`, if it was granted that.
    pub api_requests: Option<mpsc::Receiver<ApiRequest>>,
    session: Option<Session>,
}

impl Egress {
    /// Serves the egress ports of a program that has just started, until this is dropped.
    pub fn open(&self, pipes: &mut Pipes) {
        if let Some((session, egress_ports)) = self.session.as_ref().zip(pipes.egress_ports.take())
        {
            session.open(egress_ports);
        }
    }

    /// Closes the connections of a program that has ended. If it `has_succeeded`, this waits for its uploads, or until
    /// `stop`. Returns `None` if it had no egress port.
    pub async fn close(&self, has_succeeded: bool, stop: impl Future) -> Option<Traffic> {
        Some(self.session.as_ref()?.close(has_succeeded, stop).await)
    }
}

impl Broker {
    /// Drops the cached clients, after the configuration has changed.
    pub fn clear_clients(&self) {
        lock(&self.clients).clear();
    }

    /// Prepares one call's egress. `owner` identifies the skill, so that its failures open only its own circuit
    /// breakers.
    pub fn prepare_egress(
        &self,
        config: &Config,
        granted: &Granted,
        owner: &str,
    ) -> Result<Egress, Failure> {
        let mut env = Vec::new();
        let mut mask = Mask::default();
        for name in &granted.env {
            mask.add_variable(&name.0, &std::env::var(&name.0).unwrap_or_default());
        }
        let mut read = |name| {
            config
                .secrets
                .read(name)
                .inspect(|value| mask.add(value))
                .map_err(|message| missing_secret(config, name, message))
        };
        for name in &granted.secrets {
            env.push((name.0.clone().into(), read(name)?.into()));
        }
        let mut services = Vec::new();
        if granted.has_proxy() {
            services.push(Service::Proxy);
        }
        for name in &granted.clients {
            let client = config
                .clients
                .get(name)
                .ok_or_else(|| missing_client(config, name))?;
            client
                .secrets()
                .into_iter()
                .try_for_each(|name| read(name).map(drop))?;
            let address = egress_address(services.len() as u8);
            let (address, service) = match client {
                Client::Tcp(target) => (address.to_string(), Service::Tcp(target.clone())),
                Client::Http(http) => {
                    let new = || Arc::new(HttpClient::new(name, http, &config.secrets));
                    (
                        format!("http://{address}"),
                        Service::Http(
                            lock(&self.clients)
                                .entry(name.clone())
                                .or_insert_with(new)
                                .clone(),
                        ),
                    )
                }
            };
            env.push((name.variable().into(), address.into()));
            services.push(service);
        }
        let mut api_requests = None;
        if granted.api {
            let (sender, receiver) = mpsc::channel(1);
            let address = egress_address(services.len() as u8);
            env.push(("SKILL_API".into(), format!("http://{address}").into()));
            services.push(Service::Api(sender));
            api_requests = Some(receiver);
        }
        let session =
            (!services.is_empty()).then(|| Session::new(services, granted, owner, mask.clone()));
        Ok(Egress {
            env,
            mask,
            api_requests,
            session,
        })
    }
}

pub fn missing_client(config: &Config, name: &ClientName) -> Failure {
    let known: Vec<_> = config.clients.keys().map(ClientName::to_string).collect();
    let hint = text::did_you_mean(&name.to_string(), known.iter().map(String::as_str));
    let failure = Code::INVALID_CONFIG.because(format!(
        "the client {name} is missing from {}{hint}",
        config::FILE
    ));
    failure.suggest(format!("Add it with: sandbox client add {name} URL"))
}

fn missing_secret(config: &Config, name: &Variable, message: String) -> Failure {
    let suggestion = if config.secrets.is_listed(name) {
        format!("Mend its entry under [secrets] in {}.", config::FILE)
    } else {
        format!("Store it with: sandbox secret set {}", name.0)
    };
    Code::INVALID_CONFIG.because(message).suggest(suggestion)
}
