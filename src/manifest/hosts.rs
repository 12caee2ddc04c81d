//! Hosts and host rules, as manifests, policies and flags write them.

use std::fmt;
use std::net::IpAddr;

use sandbox_runner::Protocol;
use serde::Deserialize;
use url::Host;

use crate::base::text;

const MAX_NAME: usize = 253;

/// A name or an address, with a port. Each has one spelling: a name is lower-case ASCII with no
/// final dot, and an IPv4 address is one however it was written.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct Target {
    pub host: Host,
    pub port: u16,
}

/// What `--allow-host` takes. The order of the fields is the order of rules in the grants' digest.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct HostRule {
    /// UDP if it was written with `udp://`.
    pub protocol: Protocol,
    /// Whether it was written `*.NAME`, which matches every name under `NAME`, but not `NAME` itself.
    pub is_wildcard: bool,
    pub target: Target,
}

impl Target {
    pub fn new(host: &str, port: u16) -> Option<Self> {
        let is_label = |label: &str| {
            !label.is_empty()
                && label
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        let host = match Host::parse(host.strip_suffix('.').unwrap_or(host)).ok()? {
            Host::Domain(name) if name.len() > MAX_NAME || !name.split('.').all(is_label) => {
                return None;
            }
            Host::Ipv6(address) => return (port > 0).then(|| Self::at(address.into(), port)),
            host => host,
        };
        (port > 0).then_some(Self { host, port })
    }

    /// Parses `part`, a host and a port. An error quotes `whole`, the text that `part` came from.
    fn read(part: &str, whole: &str) -> Result<Self, String> {
        let parts = part.trim().rsplit_once(':');
        parts.and_then(|(host, port)| Self::new(host, port.parse().ok()?)).ok_or_else(|| {
            let shown = text::shorten(whole, 80);
            format!("{shown:?} is not a host with a port, such as \"api.example.com:443\" or \"[::1]:5432\"")
        })
    }

    pub fn at(address: IpAddr, port: u16) -> Self {
        let host = match address.to_canonical() {
            IpAddr::V4(address) => Host::Ipv4(address),
            IpAddr::V6(address) => Host::Ipv6(address),
        };
        Self { host, port }
    }

    /// `None` if `host` is not a valid name.
    pub fn of(host: &sandbox_runner::Host, port: u16) -> Option<Self> {
        match host {
            sandbox_runner::Host::Name(name) => Self::new(name, port),
            sandbox_runner::Host::Address(address) => Some(Self::at(*address, port)),
        }
    }

    pub fn address(&self) -> Option<IpAddr> {
        match self.host {
            Host::Domain(_) => None,
            Host::Ipv4(address) => Some(address.into()),
            Host::Ipv6(address) => Some(address.into()),
        }
    }
}

impl TryFrom<String> for Target {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        Self::read(&written, &written)
    }
}

impl TryFrom<String> for HostRule {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        let lower_case = written.trim().to_ascii_lowercase();
        let (protocol, rest) = match lower_case.split_once("://") {
            Some(("udp", rest)) => (Protocol::Udp, rest),
            Some(("tcp", rest)) => (Protocol::Tcp, rest),
            _ => (Protocol::Tcp, &*lower_case),
        };
        let suffix = rest.strip_prefix("*.");
        let target = Target::read(suffix.unwrap_or(rest), &written)?;
        if suffix.is_some() && target.address().is_some() {
            return Err(format!("{written:?} cannot have a *, as it is an address"));
        }
        Ok(Self {
            protocol,
            is_wildcard: suffix.is_some(),
            target,
        })
    }
}

impl HostRule {
    /// The rule that allows only `target`.
    pub fn exact(protocol: Protocol, target: Target) -> Self {
        Self {
            protocol,
            is_wildcard: false,
            target,
        }
    }

    /// Whether this rule allows all that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        let is_under = match (&self.target.host, &other.target.host) {
            (Host::Domain(suffix), Host::Domain(name)) => name
                .strip_suffix(suffix)
                .is_some_and(|rest| rest.ends_with('.')),
            _ => false,
        };
        let has_same_port =
            (self.protocol, self.target.port) == (other.protocol, other.target.port);
        self == other || (self.is_wildcard && is_under && has_same_port)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}:{}", self.host, self.port)
    }
}

impl fmt::Display for HostRule {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(
            formatter,
            "{}{}{}",
            if self.protocol == Protocol::Udp {
                "udp://"
            } else {
                ""
            },
            if self.is_wildcard { "*." } else { "" },
            self.target
        )
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn what_is_no_rule_is_refused() {
        for written in [
            "a.example",
            "https://a.example",
            "udp://a.example",
            "udp://udp://a.example:1",
            "a.example:0",
            "*:443",
            "a*.example:443",
            "*.10.0.0.1:1",
            "::1:80",
            "a..b:1",
            "u@a:1",
            "a\0.b:1",
        ] {
            assert!(HostRule::try_from(written.to_owned()).is_err(), "{written}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn a_rule_reads_back_as_it_is_shown(written in r"(udp://|TCP://)?(\*\.)?[aB0x1.%é\[\]:f-]{1,9}:[0-9]{1,2}") {
            if let Ok(rule) = HostRule::try_from(written) {
                prop_assert_eq!(HostRule::try_from(rule.to_string()), Ok(rule));
            }
        }
    }
}
