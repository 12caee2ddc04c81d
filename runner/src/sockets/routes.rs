//! Decides where an address leads, and keeps what the program was refused. No I/O happens here.
//!
//! An allowed name resolves to a stand-in address, which means that name for the rest of the call.
//! So no lookup leaves the sandbox, and the supervisor resolves the name itself when it connects.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::egress::{Destination, egress_address};
use crate::host::{AllowedHost, Host, Protocol, RefusedHost};

/// The stand-in addresses are from 198.18.0.0/15, which RFC 2544 keeps out of real networks.
const FIRST_STAND_IN: u32 = Ipv4Addr::new(198, 18, 0, 1).to_bits();
const MAX_NAMES: usize = 1 << 14;
const MAX_REFUSED: usize = 32;

pub struct Routes<'a> {
    allowed: &'a [AllowedHost],
    egress_ports: u8,
    stand_ins: HashMap<String, Ipv4Addr>,
    names: HashMap<Ipv4Addr, String>,
    next_stand_in: u32,
    pub refused: Vec<RefusedHost>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Lookup {
    Found(Ipv4Addr),
    NotAllowed,
    TooManyNames,
}

impl<'a> Routes<'a> {
    pub fn new(allowed: &'a [AllowedHost], egress_ports: u8) -> Self {
        Self {
            allowed,
            egress_ports,
            stand_ins: HashMap::new(),
            names: HashMap::new(),
            next_stand_in: FIRST_STAND_IN,
            refused: Vec::new(),
        }
    }

    pub fn has_hosts(&self) -> bool {
        !self.allowed.is_empty()
    }

    pub fn look_up(&mut self, name: &str) -> Lookup {
        if let Some(address) = self.stand_ins.get(name) {
            return Lookup::Found(*address);
        } else if !self.names_host(&Host::Name(name.into())) {
            return Lookup::NotAllowed;
        } else if self.names.len() == MAX_NAMES {
            return Lookup::TooManyNames;
        }
        let mut address = Ipv4Addr::from_bits(self.next_stand_in);
        while self.names_host(&Host::Address(address.into())) {
            address = Ipv4Addr::from_bits(address.to_bits() + 1);
        }
        self.next_stand_in = address.to_bits() + 1;
        self.stand_ins.insert(name.into(), address);
        self.names.insert(address, name.into());
        Lookup::Found(address)
    }

    /// Where the supervisor is to lead `address`. `None` if that is not allowed.
    pub fn route(&self, protocol: Protocol, address: SocketAddr) -> Option<Destination> {
        let host = self.host(address);
        let is_at = |port: &u8| {
            let its = egress_address(*port);
            host == Host::Address((*its.ip()).into()) && address.port() == its.port()
        };
        if protocol == Protocol::Tcp
            && let Some(port) = (0..self.egress_ports).find(is_at)
        {
            return Some(Destination::Port(port));
        }
        self.allows(protocol, &host, address.port())
            .then(|| Destination::Host(host, address.port()))
    }

    pub fn refuse_name(&mut self, name: &str) {
        self.note(RefusedHost {
            host: Host::Name(name.into()),
            port: None,
        });
    }

    pub fn refuse(&mut self, protocol: Protocol, address: SocketAddr) {
        let host = self.host(address);
        // A program tries both of `localhost`'s addresses, and one grant or one report is enough.
        let four = Host::Address(Ipv4Addr::LOCALHOST.into());
        let port = Some((protocol, address.port()));
        let six = RefusedHost {
            host: Host::Address(Ipv6Addr::LOCALHOST.into()),
            port,
        };
        let has_four = self.allows(protocol, &four, address.port())
            || self
                .refused
                .iter()
                .any(|its| its.host == four && its.port == port);
        if host == four {
            self.refused.retain(|refused| *refused != six);
        }
        if address.port() != 0 && !(host == six.host && has_four) {
            self.note(RefusedHost { host, port });
        }
    }

    /// Forgets that loopback was refused on this port, as the program did not mean the host's.
    pub fn forgive_loopback(&mut self, protocol: Protocol, port: u16) {
        self.refused.retain(|refused| {
            let is_loopback = matches!(refused.host, Host::Address(ip) if ip.is_loopback());
            !(is_loopback && refused.port == Some((protocol, port)))
        });
    }

    fn note(&mut self, refused: RefusedHost) {
        if self.refused.len() < MAX_REFUSED && !self.refused.contains(&refused) {
            self.refused.push(refused);
        }
    }

    fn host(&self, address: SocketAddr) -> Host {
        match real_ip(address) {
            IpAddr::V4(ip) if self.names.contains_key(&ip) => Host::Name(self.names[&ip].clone()),
            ip => Host::Address(ip),
        }
    }

    fn allows(&self, protocol: Protocol, host: &Host, port: u16) -> bool {
        let mut allowed = self.allowed.iter();
        allowed.any(|its| its.protocol == protocol && its.port == port && its.covers(host))
    }

    fn names_host(&self, host: &Host) -> bool {
        self.allowed.iter().any(|allowed| allowed.covers(host))
    }
}

/// The IP address that the kernel would send to. It takes the unspecified address for loopback.
pub fn real_ip(address: SocketAddr) -> IpAddr {
    match address.ip().to_canonical() {
        IpAddr::V4(ip) if ip.is_unspecified() => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(ip) if ip.is_unspecified() => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn allowed() -> [AllowedHost; 3] {
        let entry = |protocol, host, is_wildcard| AllowedHost {
            protocol,
            host,
            is_wildcard,
            port: 7,
        };
        [
            entry(Protocol::Tcp, Host::Name("a".into()), true),
            entry(Protocol::Udp, Host::Name("b".into()), false),
            entry(Protocol::Tcp, Host::Address([198, 18, 0, 2].into()), false),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_name_resolves_only_if_allowed_and_leads_only_to_itself_as_allowed(
            names in prop::collection::vec(r"[ab]{1,2}(\.[ab]{1,2}){0,2}", 0..20),
        ) {
            let allowed = allowed();
            let mut routes = Routes::new(&allowed, 0);
            for name in names {
                let protocol = if name == "b" { Protocol::Udp } else { Protocol::Tcp };
                let Lookup::Found(ip) = routes.look_up(&name) else {
                    prop_assert!(name != "b" && !name.ends_with(".a"));
                    continue;
                };
                prop_assert!(name == "b" || name.ends_with(".a"));
                for (tried, port) in [(Protocol::Tcp, 7), (Protocol::Udp, 7), (protocol, 8)] {
                    let wanted = (tried == protocol && port == 7).then(|| Destination::Host(Host::Name(name.clone()), 7));
                    prop_assert_eq!(routes.route(tried, (ip.to_ipv6_mapped(), port).into()), wanted);
                }
            }
            let address = IpAddr::from([198, 18, 0, 2]);
            prop_assert_eq!(routes.route(Protocol::Tcp, (address, 7).into()), Some(Destination::Host(Host::Address(address), 7)));
        }
    }
}
