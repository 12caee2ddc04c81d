//! `[outputs.NAME]`: where the results of schedules and triggers go.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hyper::header::HeaderName;
use serde::Deserialize;
use toml::Spanned;

use super::clients::parse_headers;
use super::remote::{MqttBroker, MqttUrl, TlsFiles};
use super::secrets::WithSecrets;
use crate::base::document::Document;
use crate::base::names::{HostPath, Label};
use crate::base::text;
use crate::base::units::size;
use crate::manifest::template::{Piece, Template};

const DEFAULT_MAX_SIZE: u64 = 64_000_000;
/// MQTT allows 65,535 bytes, and a name is added.
pub(super) const MAX_TOPIC_BYTES: usize = 1024;

pub type Outputs = BTreeMap<Label, Arc<Output>>;

#[derive(PartialEq)]
pub struct Output {
    pub destination: Destination,
    /// The most bytes that may wait for it in the store.
    pub max_size: u64,
}

#[derive(PartialEq)]
pub enum Destination {
    Mqtt { broker: MqttBroker, topic: Topic },
    Http(Endpoint),
    File(HostPath),
}

#[derive(Clone, PartialEq)]
pub struct Endpoint {
    pub url: WithSecrets,
    pub headers: Vec<(HeaderName, WithSecrets)>,
    pub tls: TlsFiles,
}

/// A topic to publish on, in which `{{name}}` stands for the schedule or the trigger.
#[derive(PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Topic(Template);

/// An output's table as `config.toml` has it.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Written {
    mqtt: Option<MqttUrl>,
    url: Option<WithSecrets>,
    file: Option<HostPath>,
    topic: Option<Topic>,
    username: Option<WithSecrets>,
    password: Option<WithSecrets>,
    client_id: Option<String>,
    headers: BTreeMap<String, WithSecrets>,
    ca: Option<HostPath>,
    client_cert: Option<HostPath>,
    client_key: Option<HostPath>,
    #[serde(deserialize_with = "size")]
    max_size: Option<u64>,
}

pub(super) fn validate(
    written: BTreeMap<Label, Spanned<Written>>,
    document: &Document,
) -> Result<Outputs, String> {
    let mut outputs = BTreeMap::<_, Arc<Output>>::new();
    for (name, written) in written {
        let span = written.span();
        let refuse =
            |reason: String| document.at(span.clone(), &format!("the output {name} {reason}"));
        let output = Output::new(written.into_inner()).map_err(refuse)?;
        if let Some(broker) = output.broker() {
            broker
                .check_client_id(outputs.values().filter_map(|other| other.broker()))
                .map_err(refuse)?;
        }
        outputs.insert(name, Arc::new(output));
    }
    Ok(outputs)
}

impl Output {
    /// An error completes a sentence that begins with the output's name.
    fn new(written: Written) -> Result<Self, String> {
        let tls = TlsFiles::new(written.ca, written.client_cert, written.client_key)?;
        let has_mqtt_key = written.topic.is_some()
            || written.username.is_some()
            || written.password.is_some()
            || written.client_id.is_some();
        if has_mqtt_key && written.mqtt.is_none() {
            return Err("has a topic, a login or a client_id, which only go with mqtt".into());
        }
        if !written.headers.is_empty() && written.url.is_none() {
            return Err("has headers, which only go with url".into());
        }
        let destination = match (written.mqtt, written.url, written.file) {
            (Some(url), None, None) => Destination::Mqtt {
                broker: MqttBroker::new(
                    url,
                    written.username,
                    written.password,
                    written.client_id,
                    tls,
                )?,
                topic: written
                    .topic
                    .ok_or("needs a topic, such as \"site/{{name}}\"")?,
            },
            (None, Some(url), None) => {
                check_url(&url, &tls)?;
                let headers = parse_headers(written.headers)?;
                Destination::Http(Endpoint { url, headers, tls })
            }
            (None, None, Some(path)) if tls == TlsFiles::default() => Destination::File(path),
            (None, None, Some(_)) => return Err("is a file, and so cannot use TLS".into()),
            _ => return Err("needs exactly one of mqtt, url and file".into()),
        };
        Ok(Self {
            destination,
            max_size: written.max_size.unwrap_or(DEFAULT_MAX_SIZE),
        })
    }

    pub(super) fn broker(&self) -> Option<&MqttBroker> {
        match &self.destination {
            Destination::Mqtt { broker, .. } => Some(broker),
            _ => None,
        }
    }

    pub(super) fn tls(&self) -> Option<&TlsFiles> {
        match &self.destination {
            Destination::Mqtt { broker, .. } => Some(&broker.tls),
            Destination::Http(endpoint) => Some(&endpoint.tls),
            Destination::File(_) => None,
        }
    }
}

/// A URL that begins with a secret is checked when it is used.
fn check_url(url: &WithSecrets, tls: &TlsFiles) -> Result<(), &'static str> {
    let Some(start) = url.leading_text() else {
        return Ok(());
    };
    match start.to_lowercase().split_once("://") {
        Some(("https", _)) => Ok(()),
        Some(("http", _)) if *tls == TlsFiles::default() => Ok(()),
        Some(("http", _)) => Err("has files for TLS, so its url must begin with https://"),
        _ => Err("has a url that does not begin with https:// or http://"),
    }
}

impl Topic {
    pub fn of(&self, name: &str) -> String {
        let pieces = self.0.0.iter().map(|piece| match piece {
            Piece::Text(text) => text.as_str(),
            _ => name,
        });
        pieces.collect()
    }
}

impl TryFrom<String> for Topic {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        let topic = Self(written.try_into()?);
        let is_known = |piece: &Piece| match piece {
            Piece::Field(field) => field.as_str() == "name",
            piece => matches!(piece, Piece::Text(_)),
        };
        if !topic.0.0.iter().all(is_known) {
            return Err("the only placeholder in a topic is {{name}}".into());
        }
        let example = topic.of("name");
        if !(1..=MAX_TOPIC_BYTES).contains(&example.len())
            || example.contains(['+', '#'])
            || example.contains(text::is_control)
        {
            return Err(format!(
                "a topic to publish on has 1 to {MAX_TOPIC_BYTES} bytes, with no +, # or control character"
            ));
        }
        Ok(topic)
    }
}

/// Checks the `to` of a schedule or a trigger. An error completes a sentence that begins with its name.
pub(super) fn check_exist(to: &BTreeSet<Label>, outputs: &Outputs) -> Result<(), String> {
    let Some(unknown) = to.iter().find(|name| !outputs.contains_key(name)) else {
        return Ok(());
    };
    let hint = text::did_you_mean(unknown.as_str(), outputs.keys().map(Label::as_str));
    Err(format!(
        "sends to {unknown}, and there is no [outputs.{unknown}]{hint}"
    ))
}
