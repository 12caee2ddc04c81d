//! Which hosts a skill may reach. These are plain functions of names and addresses.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::LazyLock;

use ipnet::IpNet;
use sandbox_runner::{AllowedHost, Protocol};
use url::Host;

use crate::manifest::hosts::{HostRule, Target};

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

/// The host rules that one program was granted.
#[derive(Clone, Debug, Default)]
pub struct Hosts(pub BTreeSet<HostRule>);

impl Hosts {
    pub fn cover(&self, rule: &HostRule) -> bool {
        self.0.iter().any(|granted| granted.covers(rule))
    }

    pub fn allow(&self, protocol: Protocol, target: &Target) -> bool {
        self.cover(&HostRule::exact(protocol, target.clone()))
    }

    /// Whether an allowed name may resolve to `address`. The name's owner chooses the address, so a local one needs a rule
    /// of its own.
    pub fn allow_resolved(&self, protocol: Protocol, address: IpAddr, port: u16) -> bool {
        is_public(address) || self.allow(protocol, &Target::at(address, port))
    }

    /// The rules for init, which sorts a program's connections by them. The broker checks each again.
    pub fn for_runner(&self) -> Vec<AllowedHost> {
        let allowed = |rule: &HostRule| AllowedHost {
            protocol: rule.protocol,
            host: match rule.target.address() {
                Some(address) => sandbox_runner::Host::Address(address),
                None => sandbox_runner::Host::Name(rule.target.host.to_string()),
            },
            is_wildcard: rule.is_wildcard,
            port: rule.target.port,
        };
        self.0.iter().map(allowed).collect()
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

#[cfg(test)]
mod tests {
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
            "udp://10.0.0.2:5432",
            "bücher.example:443",
        ]);
        let allows =
            |target: &str| granted.allow(Protocol::Tcp, &target.to_owned().try_into().unwrap());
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
    fn a_name_leads_to_a_local_address_only_if_that_was_granted() {
        let granted = hosts(&["192.168.1.5:443"]);
        let allows = |address: &str, port| {
            granted.allow_resolved(Protocol::Tcp, address.parse().unwrap(), port)
        };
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
}
