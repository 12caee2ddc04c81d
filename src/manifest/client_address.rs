//! `{{clients.NAME.url}}`, `.host` and `.port`: the address at which a program finds one of the operator's clients.

use crate::base::names::ClientName;

/// The first segment of these placeholders.
pub const CLIENTS: &str = "clients";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClientAddress {
    pub client: ClientName,
    part: Part,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Part {
    Url,
    Host,
    Port,
}

impl ClientAddress {
    /// The address that a placeholder with this name stands for.
    pub(super) fn parse(name: &str) -> Option<Self> {
        let (client, part) = name
            .strip_prefix(CLIENTS)?
            .strip_prefix('.')?
            .split_once('.')?;
        let part = match part {
            "url" => Part::Url,
            "host" => Part::Host,
            "port" => Part::Port,
            _ => return None,
        };
        let client = client.to_owned().try_into().ok()?;
        Some(Self { client, part })
    }

    /// This part of `address`, which is `http://HOST:PORT`, or `HOST:PORT` for a TCP client.
    pub fn part_of(&self, address: &str) -> String {
        let (scheme, authority) = address.split_once("://").unwrap_or(("tcp", address));
        let (host, port) = authority.rsplit_once(':').unwrap_or_default();
        match self.part {
            Part::Url => format!("{scheme}://{authority}"),
            Part::Host => host.into(),
            Part::Port => port.into(),
        }
    }
}
