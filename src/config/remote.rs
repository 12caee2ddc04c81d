//! How the supervisor reaches a server for itself: an MQTT broker's address and login, and the files for TLS.

use serde::Deserialize;
use url::{Host, Url};

use super::secrets::WithSecrets;
use crate::base::names::HostPath;

#[derive(Clone, PartialEq)]
pub struct MqttBroker {
    pub url: MqttUrl,
    /// The user's name, and the password if there is one.
    pub login: Option<(WithSecrets, Option<WithSecrets>)>,
    pub client_id: Option<String>,
    pub tls: TlsFiles,
}

/// `mqtt://HOST[:PORT]` or `mqtts://HOST[:PORT]`.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct MqttUrl {
    pub host: Host,
    pub port: u16,
    pub is_tls: bool,
}

/// Each is in PEM.
#[derive(Clone, Default, PartialEq)]
pub struct TlsFiles {
    /// The certificates to trust in place of the system's.
    pub ca: Option<HostPath>,
    pub identity: Option<Identity>,
}

#[derive(Clone, PartialEq)]
pub struct Identity {
    pub chain: HostPath,
    pub key: HostPath,
}

impl MqttBroker {
    /// An error completes a sentence that begins with the name of what has the broker.
    pub(super) fn new(
        url: MqttUrl,
        username: Option<WithSecrets>,
        password: Option<WithSecrets>,
        client_id: Option<String>,
        tls: TlsFiles,
    ) -> Result<Self, String> {
        if !url.is_tls && tls != TlsFiles::default() {
            return Err("has files for TLS, so its mqtt must begin with mqtts://".into());
        }
        if username.is_none() && password.is_some() {
            return Err("has a password, and so needs a username".into());
        }
        if let Some(id) = &client_id {
            crate::policy::access::check_name("has a client_id, which", id)?;
        }
        Ok(Self {
            url,
            login: username.map(|username| (username, password)),
            client_id,
            tls,
        })
    }

    pub(super) fn check_client_id<'a>(
        &self,
        mut others: impl Iterator<Item = &'a Self>,
    ) -> Result<(), String> {
        if self.client_id.is_some()
            && others.any(|other| other.url == self.url && other.client_id == self.client_id)
        {
            return Err(
                "has a client_id that is in use, and a broker allows one connection for each"
                    .into(),
            );
        }
        Ok(())
    }
}

impl TlsFiles {
    pub(super) fn new(
        ca: Option<HostPath>,
        client_cert: Option<HostPath>,
        client_key: Option<HostPath>,
    ) -> Result<Self, String> {
        let identity = match (client_cert, client_key) {
            (Some(chain), Some(key)) => Some(Identity { chain, key }),
            (None, None) => None,
            _ => return Err("needs both client_cert and client_key, or neither".into()),
        };
        Ok(Self { ca, identity })
    }
}

impl TryFrom<String> for MqttUrl {
    type Error = &'static str;

    /// The text may hold a password, so no error quotes it.
    fn try_from(written: String) -> Result<Self, Self::Error> {
        const SYNTAX: &str = "this is not a broker's address, such as \"mqtts://broker.example.com\" or \"mqtt://localhost:1883\"";
        let url = Url::parse(written.trim()).map_err(|_| SYNTAX)?;
        if !url.username().is_empty() || url.password().is_some() {
            return Err("a broker's address cannot hold a login; use username and password");
        }
        let (is_tls, default_port) = match url.scheme() {
            "mqtt" => (false, 1883),
            "mqtts" => (true, 8883),
            _ => return Err(SYNTAX),
        };
        if !matches!(url.path(), "" | "/") || url.query().is_some() || url.fragment().is_some() {
            return Err("a broker's address ends with its port; a topic goes under topic");
        }
        let host = url.host_str().and_then(|host| Host::parse(host).ok());
        Ok(Self {
            host: host.ok_or(SYNTAX)?,
            port: url.port().unwrap_or(default_port),
            is_tls,
        })
    }
}

impl std::fmt::Display for MqttUrl {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{}:{}", self.host, self.port)
    }
}
