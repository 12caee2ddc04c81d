//! The hosts that a program may reach, and those that it was refused.

use std::net::{IpAddr, Ipv4Addr};

use serde::{Deserialize, Serialize};

/// The address at which init answers the program's lookups, for the view's `/etc/resolv.conf`.
pub const NAME_SERVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 53);

/// How a host is spoken to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Protocol {
    Tcp,
    Udp,
}

/// A host, as a program or a grant names it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Host {
    /// A name in lower case, with no final dot. One from a program may hold any character.
    Name(String),
    /// An address. An IPv4 address is never written as an IPv6 one.
    Address(IpAddr),
}

/// A host and port that a program may reach.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names say it")]
pub struct AllowedHost {
    pub protocol: Protocol,
    pub host: Host,
    /// Whether this stands for each name under `host`, and not for `host` itself.
    pub is_wildcard: bool,
    pub port: u16,
}

/// A host that a program wanted, and that no [`AllowedHost`] covers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RefusedHost {
    /// The name that it looked up, or the address that it used.
    pub host: Host,
    /// `None` if it only got as far as looking up the name.
    pub port: Option<(Protocol, u16)>,
}

impl AllowedHost {
    pub(crate) fn covers(&self, host: &Host) -> bool {
        match (&self.host, host) {
            (Host::Name(suffix), Host::Name(name)) if self.is_wildcard => {
                let rest = name.strip_suffix(suffix);
                rest.is_some_and(|rest| rest.ends_with('.'))
            }
            (allowed, host) => allowed == host,
        }
    }
}
