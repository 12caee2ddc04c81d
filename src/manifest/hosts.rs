//! Which hosts a skill may reach. These are plain functions of names and addresses.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::LazyLock;

use ipnet::IpNet;
use serde::Deserialize;
use url::Host;

use crate::base::text;

/// What IANA's special-purpose registries say is not reachable from anywhere, and multicast.
const LOCAL: [&str; 18] = [
    "0.0.0.0/8",
    "10.0.0.0/8",
    "100.64.0.0/10",
    "127.0.0.0/8",
    "169.254.0.0/16",
    "172.16.0.0/12",
    "192.0.0.0/24",
    "192.0.2.0/24",
    "192.88.99.0/24",
    "192.168.0.0/16",
    "198.18.0.0/15",
    "198.51.100.0/24",
    "203.0.113.0/24",
    "224.0.0.0/3",
    "2001::/23",
    "2001:db8::/32",
    "2002::/16",
    "3fff::/20",
];
const MAX_NAME: usize = 253;

/// A name or an address, with a port. Each has one spelling: a name is lower-case ASCII with no
/// final dot, and an IPv4 address is one however it was written.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct Target {
    pub host: Host,
    pub port: u16,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct HostRule {
    /// Whether it stands for the names under the target's, and not for that itself.
    under: bool,
    target: Target,
}

#[derive(Clone, Debug, Default)]
pub struct Hosts(pub BTreeSet<HostRule>);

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

    /// An error quotes `whole`, of which `part` is the host and the port.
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
        let suffix = written.trim().strip_prefix("*.");
        let target = Target::read(suffix.unwrap_or(&written), &written)?;
        if suffix.is_some() && target.address().is_some() {
            return Err(format!("{written:?} cannot have a *, as it is an address"));
        }
        Ok(Self {
            under: suffix.is_some(),
            target,
        })
    }
}

impl HostRule {
    /// Whether it allows all that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        let is_under = match (&self.target.host, &other.target.host) {
            (Host::Domain(suffix), Host::Domain(name)) => name
                .strip_suffix(suffix)
                .is_some_and(|rest| rest.ends_with('.')),
            _ => false,
        };
        self == other || (self.under && is_under && self.target.port == other.target.port)
    }
}

impl Hosts {
    pub fn cover(&self, rule: &HostRule) -> bool {
        self.0.iter().any(|granted| granted.covers(rule))
    }

    pub fn allow(&self, target: &Target) -> bool {
        self.cover(&HostRule {
            under: false,
            target: target.clone(),
        })
    }

    /// Whether an allowed name may lead to `address`. Whoever owns the name chooses that.
    pub fn allow_resolved(&self, address: IpAddr, port: u16) -> bool {
        is_public(address) || self.allow(&Target::at(address, port))
    }

    pub fn include_loopback(&self) -> bool {
        self.0.iter().any(|rule| {
            rule.target.host == Host::Domain("localhost")
                || rule
                    .target
                    .address()
                    .is_some_and(|address| address.is_loopback())
        })
    }
}

fn is_public(address: IpAddr) -> bool {
    static NETWORKS: LazyLock<[IpNet; 18]> =
        LazyLock::new(|| LOCAL.map(|network| network.parse().expect("they are constant")));
    let address = address.to_canonical();
    match address {
        // NAT64 carries an IPv4 address.
        IpAddr::V6(six) if matches!(six.segments(), [0x64, 0xff9b, 0, 0, 0, 0, ..]) => {
            is_public(Ipv4Addr::from_bits(six.to_bits() as u32).into())
        }
        IpAddr::V6(six) if six.segments()[0] >> 13 != 1 => false,
        _ => !NETWORKS.iter().any(|network| network.contains(&address)),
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
            "{}{}",
            if self.under { "*." } else { "" },
            self.target
        )
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn hosts(rules: &[&str]) -> Hosts {
        Hosts(
            rules
                .iter()
                .map(|rule| rule.to_string().try_into().unwrap())
                .collect(),
        )
    }

    #[test]
    fn a_rule_allows_its_own_name_and_port_however_they_are_spelt() {
        let granted = hosts(&[
            "API.example.com:443",
            "*.cdn.example:80",
            "10.0.0.1:5432",
            "bücher.example:443",
        ]);
        let allows = |target: &str| granted.allow(&target.to_owned().try_into().unwrap());
        for target in [
            "api.example.com.:443",
            "a.b.cdn.example:80",
            "0xa.1:5432",
            "[::ffff:10.0.0.1]:5432",
            "xn--bcher-kva.example:443",
        ] {
            assert!(allows(target), "{target}");
        }
        for target in [
            "api.example.com:80",
            "x.api.example.com:443",
            "cdn.example:80",
            "xcdn.example:80",
            "a.cdn.example.org:80",
            "10.0.0.2:5432",
        ] {
            assert!(!allows(target), "{target}");
        }
    }

    #[test]
    fn what_is_no_rule_is_refused() {
        for written in [
            "a.example",
            "https://a.example",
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

    #[test]
    fn a_name_leads_to_a_local_address_only_if_that_was_granted() {
        let granted = hosts(&["192.168.1.5:443"]);
        let allows = |address: &str, port| granted.allow_resolved(address.parse().unwrap(), port);
        let local = "127.0.0.2 0.0.0.0 10.1.1.1 172.31.0.1 192.168.1.6 169.254.1.1 100.100.1.1 224.0.0.1 255.255.255.255 \
            :: ::1 ::7f00:1 fe80::1 fd00::1 ff02::1 ::ffff:127.0.0.1 64:ff9b::a00:1 2002:a00:1::";
        assert!(!local.split(' ').any(|address| allows(address, 443)));
        assert!(
            [
                "192.168.1.5",
                "::ffff:192.168.1.5",
                "172.32.0.1",
                "2600::1",
                "64:ff9b::100:1"
            ]
            .iter()
            .all(|address| allows(address, 443))
        );
        assert!(!allows("192.168.1.5", 22));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn a_rule_reads_back_as_it_is_shown(written in r"(\*\.)?[aB0x1.%é\[\]:f-]{1,9}:[0-9]{1,2}") {
            if let Ok(rule) = HostRule::try_from(written) {
                prop_assert_eq!(HostRule::try_from(rule.to_string()), Ok(rule));
            }
        }
    }
}
