//! A socket's address, and the bytes of the kernel's `sockaddr` for it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use libc::{AF_INET, AF_INET6, AF_UNIX};

/// The size of `sun_path`.
const MAX_UNIX_NAME: usize = 108;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Ip(SocketAddr),
    /// A path, or a null byte and an abstract name, or nothing.
    Unix(Vec<u8>),
}

impl Address {
    /// `None` for another family, and for too few or too many bytes.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (family, rest) = bytes.split_first_chunk()?;
        let port = || rest.first_chunk().copied().map(u16::from_be_bytes);
        match i32::from(u16::from_ne_bytes(*family)) {
            AF_INET if rest.len() >= 14 => {
                let ip = Ipv4Addr::from(*rest[2..].first_chunk::<4>()?);
                Some(Self::Ip((ip, port()?).into()))
            }
            AF_INET6 => {
                let ip = Ipv6Addr::from(*rest.get(6..)?.first_chunk::<16>()?);
                Some(Self::Ip((ip, port()?).into()))
            }
            AF_UNIX if rest.len() > MAX_UNIX_NAME => None,
            AF_UNIX if rest.first() == Some(&0) => Some(Self::Unix(rest.into())),
            AF_UNIX => Some(Self::Unix(rest.split(|byte| *byte == 0).next()?.into())),
            _ => None,
        }
    }

    pub fn ip(self) -> Option<SocketAddr> {
        match self {
            Self::Ip(address) => Some(address),
            Self::Unix(_) => None,
        }
    }

    pub fn bytes(&self) -> Vec<u8> {
        let family = |family: i32| (family as u16).to_ne_bytes();
        match self {
            Self::Ip(SocketAddr::V4(address)) => {
                let port = address.port().to_be_bytes();
                [&family(AF_INET)[..], &port, &address.ip().octets(), &[0; 8]].concat()
            }
            Self::Ip(SocketAddr::V6(address)) => {
                let port = address.port().to_be_bytes();
                let ip = address.ip().octets();
                [&family(AF_INET6)[..], &port, &[0; 4], &ip, &[0; 4]].concat()
            }
            Self::Unix(name) => {
                let is_path = name.first().is_some_and(|byte| *byte != 0);
                let end = if is_path && name.len() < MAX_UNIX_NAME {
                    &[0][..]
                } else {
                    &[]
                };
                [&family(AF_UNIX)[..], name, end].concat()
            }
        }
    }
}

/// `address` as a socket of the IPv6 family writes it, if `is_ipv6`, and otherwise as IPv4.
pub fn for_family(address: SocketAddr, is_ipv6: bool) -> SocketAddr {
    let ip = match address.ip().to_canonical() {
        IpAddr::V4(ip) if is_ipv6 => ip.to_ipv6_mapped().into(),
        ip => ip,
    };
    SocketAddr::new(ip, address.port())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn any_bytes_are_refused_or_read_back_as_the_same_address(
            family in prop::sample::select(&[AF_UNIX, AF_INET, AF_INET6, 0]),
            rest in prop::collection::vec(prop_oneof![Just(0u8), any::<u8>()], 0..127),
        ) {
            let bytes = [&(family as u16).to_ne_bytes()[..], &rest].concat();
            if let Some(address) = Address::parse(&bytes) {
                prop_assert_eq!(Address::parse(&address.bytes()), Some(address));
            }
        }
    }

    #[test]
    fn the_kernel_takes_the_bytes_for_the_same_address() {
        use std::net::UdpSocket;
        use std::os::fd::AsFd;

        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        let peer = "127.0.0.2:9".parse().unwrap();
        crate::sys::connect(socket.as_fd(), &Address::Ip(peer).bytes()).unwrap();
        assert_eq!(socket.peer_addr().unwrap(), peer);
    }
}
