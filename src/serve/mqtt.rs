//! A connection to an MQTT broker, for an output or a trigger. Each reconnection is a new one of these, so that nothing
//! which was meant for one connection is sent on the next.

use std::io;
use std::sync::Arc;

use rumqttc::{
    AckMode, AsyncClient, Broker, ConnectionError, EventLoop, MqttOptions, NetworkOptions,
    default_socket_connect,
};
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio_rustls::TlsConnector;
use url::Host;
use uuid::Uuid;

use super::tls;
use crate::base::mask::Mask;
use crate::base::sync::offload;
use crate::base::text;
use crate::config::Config;
use crate::config::remote::{MqttBroker, MqttUrl};
use crate::pipeline::Request;

const KEEP_ALIVE_SECONDS: u16 = 30;
/// For connecting, and for each write.
const TIMEOUT_SECONDS: u64 = 30;
/// An input, with room for its topic.
pub const MAX_INCOMING_BYTES: usize = Request::MAX_INPUT + (128 << 10);
/// The protocol's own limit.
pub const MAX_OUTGOING_BYTES: usize = (256 << 20) - 1;
/// How many packets may wait to be written.
const QUEUE: usize = 16;

/// Whether the broker keeps the client's subscriptions and messages between its connections.
#[derive(Clone, Copy, PartialEq)]
pub enum Session {
    Clean,
    Persistent,
}

/// A client id that no other has. Every broker must take 23 letters and digits.
pub fn random_client_id() -> String {
    format!("sandbox{:016x}", Uuid::new_v4().as_u64_pair().1)
}

/// Returns once the broker has accepted the connection. Nothing more happens on it unless the event loop is polled.
/// No message is acknowledged until the caller does so.
pub async fn connect(
    broker: &MqttBroker,
    config: Arc<Config>,
    client_id: &str,
    session: Session,
) -> Result<(AsyncClient, EventLoop), String> {
    let address = Broker::tcp(broker.url.host.to_string(), broker.url.port);
    let mut options = MqttOptions::new(client_id, address);
    options
        .set_keep_alive(KEEP_ALIVE_SECONDS)
        .set_clean_session(session == Session::Clean)
        .set_ack_mode(AckMode::Manual)
        .set_max_packet_size(MAX_INCOMING_BYTES, MAX_OUTGOING_BYTES);
    let settings = broker.clone();
    let options = offload(move || with_credentials(options, &settings, &config)).await?;

    let (client, mut events) = AsyncClient::builder(options).capacity(QUEUE).build();
    let mut network = NetworkOptions::new();
    network
        .set_connection_timeout(TIMEOUT_SECONDS)
        .set_tcp_nodelay(true);
    events.set_network_options(network);
    match events.poll().await {
        Ok(_) => Ok((client, events)),
        Err(error) => Err(format!(
            "cannot connect to {}: {}",
            broker.url,
            explain(&error)
        )),
    }
}

pub fn lost(url: &MqttUrl, error: &ConnectionError) -> String {
    format!("lost the connection to {url}: {}", explain(error))
}

fn explain(error: &ConnectionError) -> String {
    match error {
        ConnectionError::ConnectionRefused(code) => format!("the broker answers {code:?}"),
        error => text::root_cause(error),
    }
}

/// Adds the login and TLS, which takes reading files.
fn with_credentials(
    mut options: MqttOptions,
    broker: &MqttBroker,
    config: &Config,
) -> Result<MqttOptions, String> {
    if let Some((username, password)) = &broker.login {
        let mask = &mut Mask::default();
        let username = username.fill(&config.secrets, mask)?;
        match password {
            Some(password) => {
                options.set_credentials(username, password.fill(&config.secrets, mask)?)
            }
            None => options.set_username(username),
        };
    }
    if broker.url.is_tls {
        use_tls(
            &mut options,
            &broker.url.host,
            tls::client_config(&broker.tls)?,
        )?;
    }
    Ok(options)
}

fn use_tls(options: &mut MqttOptions, host: &Host, tls: ClientConfig) -> Result<(), String> {
    let name: ServerName = match host {
        Host::Domain(name) => {
            ServerName::try_from(name.clone()).map_err(|error| format!("{name}: {error}"))?
        }
        Host::Ipv4(address) => (*address).into(),
        Host::Ipv6(address) => (*address).into(),
    };
    let connector = TlsConnector::from(Arc::new(tls));
    options.set_socket_connector(move |address, network| {
        let connector = connector.clone();
        let name = name.clone();
        async move {
            let socket = default_socket_connect(address, network).await?;
            io::Result::Ok(connector.connect(name, socket).await?)
        }
    });
    Ok(())
}
