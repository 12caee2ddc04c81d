//! A connection to an MQTT broker, for an output or a trigger. Each reconnection is a new one of these, so that nothing
//! which was meant for one connection is sent on the next.

mod truncate;

use std::io;
use std::sync::Arc;

use rumqttc::{
    AckMode, AsyncClient, Broker, ConnectionError, Event, EventLoop, MqttOptions, NetworkOptions,
    Packet, default_socket_connect,
};
use rustls::pki_types::ServerName;
use tokio_rustls::TlsConnector;
use tokio_util::either::Either;
use url::Host;
use uuid::Uuid;

use super::tls;
use crate::base::mask::Mask;
use crate::base::sync::offload;
use crate::base::text;
use crate::config::Config;
use crate::config::remote::{MqttBroker, MqttUrl};
use crate::pipeline::Request;
use truncate::truncated;

const KEEP_ALIVE_SECONDS: u16 = 30;
/// For connecting, and for each write.
const TIMEOUT_SECONDS: u64 = 30;
/// More than an input, with room for the longest topic.
pub const MAX_INCOMING_BYTES: usize = Request::MAX_INPUT + (128 << 10);
/// The protocol's own limit.
const MAX_OUTGOING_BYTES: usize = (256 << 20) - 1;
/// How many packets may wait to be written.
const QUEUE: usize = 16;

/// Whether the broker keeps the client's subscriptions and messages between its connections.
#[derive(Clone, Copy, PartialEq)]
pub enum Session {
    Clean,
    Persistent,
}

pub struct Connected {
    pub client: AsyncClient,
    pub events: EventLoop,
    /// Whether the broker still had the client's session.
    pub is_resumed: bool,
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
) -> Result<Connected, String> {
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
        Ok(event) => Ok(Connected {
            client,
            events,
            is_resumed: matches!(event, Event::Incoming(Packet::ConnAck(answer)) if answer.session_present),
        }),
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
    let tls = broker.url.is_tls.then(|| tls_for(broker)).transpose()?;
    options.set_socket_connector(move |address, network| {
        let tls = tls.clone();
        async move {
            let socket = default_socket_connect(address, network).await?;
            let socket = match tls {
                Some((connector, name)) => Either::Left(connector.connect(name, socket).await?),
                None => Either::Right(socket),
            };
            let (from, to) = tokio::io::split(socket);
            io::Result::Ok(tokio::io::join(truncated(from, MAX_INCOMING_BYTES), to))
        }
    });
    Ok(options)
}

fn tls_for(broker: &MqttBroker) -> Result<(TlsConnector, ServerName<'static>), String> {
    let name = match &broker.url.host {
        Host::Domain(name) => {
            ServerName::try_from(name.clone()).map_err(|error| format!("{name}: {error}"))?
        }
        Host::Ipv4(address) => (*address).into(),
        Host::Ipv6(address) => (*address).into(),
    };
    Ok((Arc::new(tls::client_config(&broker.tls)?).into(), name))
}
