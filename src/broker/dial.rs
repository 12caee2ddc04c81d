//! Connects to a target. A name is resolved once, so the address that was checked is the one that is connected to.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hyper::header::HeaderValue;
use hyper::{StatusCode, Uri};
use hyper_util::client::proxy::matcher::Matcher;
use nix::libc;
use sandbox_runner::Protocol;
use tokio::net::{TcpStream, UdpSocket};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::refusal::Refusal;
use crate::base::sync::try_offload;
use crate::manifest::grant::GrantKind;
use crate::manifest::hosts::{HostRule, Target};
use crate::policy::hosts::Hosts;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// The delay between attempts to connect to a host's addresses, as in RFC 8305.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 8;
/// The most lookups that one call has at a time. Each holds a thread, and cannot be cancelled.
const MAX_LOOKUPS: usize = 4;
/// Behind a proxy, a host's own resolver may never answer for an outside name.
const LOOKUP_TIMEOUT_BEHIND_PROXY: Duration = Duration::from_secs(1);

type Resolver = Arc<dyn Fn(&str) -> io::Result<Vec<IpAddr>> + Send + Sync>;

pub struct Dialer {
    hosts: Hosts,
    resolver: Resolver,
    lookups: Arc<Semaphore>,
    upstream: Matcher,
}

/// A connection to a target, or to the operator's proxy.
pub struct Connection {
    pub stream: TcpStream,
    pub peer: Peer,
}

pub enum Peer {
    Target,
    /// The operator's proxy, with the value for `Proxy-Authorization` if it takes one.
    Proxy {
        credential: Option<HeaderValue>,
    },
}

impl Dialer {
    pub fn new(hosts: Hosts) -> Self {
        let system = |name: &str| {
            Ok((name, 0)
                .to_socket_addrs()?
                .map(|found| found.ip())
                .collect())
        };
        Self {
            hosts,
            resolver: Arc::new(system),
            lookups: Arc::new(Semaphore::new(MAX_LOOKUPS)),
            upstream: Matcher::from_env(),
        }
    }

    /// Connects to a target that the skill chose, if it is granted. `scheme` picks among the operator's proxies.
    pub async fn connect_granted(
        &self,
        target: &Target,
        scheme: &str,
    ) -> Result<Connection, Refusal> {
        self.check(Protocol::Tcp, target)?;
        let uri = Uri::try_from(format!("{scheme}://{target}"))
            .map_err(|error| unreachable(target, &error))?;
        let Some(proxy) = self.upstream.intercept(&uri) else {
            return Ok(Connection {
                stream: self.connect_directly(target).await?,
                peer: Peer::Target,
            });
        };
        // The proxy resolves the name for itself. We can only refuse what is plainly local from here.
        if let Ok(Ok(addresses)) = timeout(LOOKUP_TIMEOUT_BEHIND_PROXY, self.resolve(target)).await
        {
            addresses.into_iter().try_for_each(|address| {
                self.permitted(Protocol::Tcp, target, vec![address])
                    .map(drop)
            })?;
        }
        let uri = proxy.uri();
        let proxy_target = match (uri.scheme_str(), uri.host()) {
            (Some("http"), Some(host)) => Target::new(host, uri.port_u16().unwrap_or(80)),
            _ => None,
        };
        let proxy_target = proxy_target.ok_or_else(|| {
            Refusal::new(
                StatusCode::BAD_GATEWAY,
                "the operator's proxy must be an http:// one",
            )
        })?;
        Ok(Connection {
            stream: self.connect_trusted(&proxy_target).await?,
            peer: Peer::Proxy {
                credential: proxy.basic_auth().cloned(),
            },
        })
    }

    /// Like [`Self::connect_granted`], but never through the operator's proxy.
    pub async fn connect_directly(&self, target: &Target) -> Result<TcpStream, Refusal> {
        connect(target, self.addresses(Protocol::Tcp, target).await?).await
    }

    /// A socket that exchanges datagrams with a target that the skill chose, if it is granted.
    pub async fn connect_udp(&self, target: &Target) -> Result<UdpSocket, Refusal> {
        let mut last_error = no_address();
        // Nothing shows which address answers, so the first that has a route is taken.
        for address in self.addresses(Protocol::Udp, target).await? {
            let any = match address {
                IpAddr::V4(_) => IpAddr::from(Ipv4Addr::UNSPECIFIED),
                IpAddr::V6(_) => IpAddr::from(Ipv6Addr::UNSPECIFIED),
            };
            let connected = async {
                let socket = UdpSocket::bind((any, 0)).await?;
                socket
                    .connect((address, target.port))
                    .await
                    .map(|()| socket)
            };
            match connected.await {
                Ok(socket) => return Ok(socket),
                Err(error) => last_error = error,
            }
        }
        Err(not_reached(target, &last_error))
    }

    /// Connects to a target that the operator chose, which needs no grant.
    pub async fn connect_trusted(&self, target: &Target) -> Result<TcpStream, Refusal> {
        connect(target, self.resolve(target).await?).await
    }

    fn check(&self, protocol: Protocol, target: &Target) -> Result<(), Refusal> {
        if self.hosts.allow(protocol, target) {
            return Ok(());
        }
        Err(not_granted(
            format!("{target} was not granted"),
            protocol,
            target,
            target,
        ))
    }

    /// The addresses of a granted target that may be connected to.
    async fn addresses(&self, protocol: Protocol, target: &Target) -> Result<Vec<IpAddr>, Refusal> {
        self.check(protocol, target)?;
        self.permitted(protocol, target, self.resolve(target).await?)
    }

    async fn resolve(&self, target: &Target) -> Result<Vec<IpAddr>, Refusal> {
        if let Some(address) = target.address() {
            return Ok(vec![address]);
        }
        let name = target.host.to_string();
        let resolver = Arc::clone(&self.resolver);
        let permit = Arc::clone(&self.lookups).acquire_owned().await;
        let found = try_offload(move || {
            // The thread holds the permit, because the lookup goes on even if this future is dropped.
            let _permit = permit;
            resolver(&name)
        })
        .await;
        found
            .unwrap_or_else(|error| Err(error.into()))
            .map_err(|error| not_reached(target, &error))
    }

    fn permitted(
        &self,
        protocol: Protocol,
        target: &Target,
        addresses: Vec<IpAddr>,
    ) -> Result<Vec<IpAddr>, Refusal> {
        let (permitted, local): (Vec<_>, Vec<_>) = addresses
            .into_iter()
            .partition(|address| self.hosts.allow_resolved(protocol, *address, target.port));
        match local.iter().min() {
            Some(address) if permitted.is_empty() => {
                let message = format!(
                    "{} leads to the local address {address}, which was not granted",
                    target.host
                );
                Err(not_granted(
                    message,
                    protocol,
                    target,
                    &Target::at(*address, target.port),
                ))
            }
            _ => Ok(permitted),
        }
    }
}

async fn connect(target: &Target, addresses: Vec<IpAddr>) -> Result<TcpStream, Refusal> {
    let attempt = async |(index, address): (u32, IpAddr)| {
        if index > 0 {
            sleep(ATTEMPT_DELAY * index).await;
        }
        timeout(
            CONNECT_TIMEOUT,
            TcpStream::connect(SocketAddr::new(address, target.port)),
        )
        .await?
    };
    let mut attempts: FuturesUnordered<_> = (0..)
        .zip(families_in_turn(addresses))
        .take(MAX_ADDRESSES)
        .map(attempt)
        .collect();
    let mut last_error = no_address();
    while let Some(attempt) = attempts.next().await {
        match attempt.and_then(|stream| stream.set_nodelay(true).map(|()| stream)) {
            Ok(stream) => return Ok(stream),
            Err(error) => last_error = error,
        }
    }
    Err(not_reached(target, &last_error))
}

/// `addresses` with IPv6 and IPv4 taking turns, as in RFC 8305, so that one dead family cannot use up all attempts.
fn families_in_turn(addresses: Vec<IpAddr>) -> Vec<IpAddr> {
    let leads_with_six = addresses.first().is_some_and(IpAddr::is_ipv6);
    let (leading, others): (Vec<_>, Vec<_>) = addresses
        .into_iter()
        .partition(|address| address.is_ipv6() == leads_with_six);
    let mut turns = Vec::from_iter((0..).zip(leading).chain((0..).zip(others)));
    turns.sort_by_key(|(turn, _): &(u32, _)| *turn);
    turns.into_iter().map(|(_, address)| address).collect()
}

fn no_address() -> io::Error {
    io::Error::other("it has no address")
}

fn not_granted(message: String, protocol: Protocol, target: &Target, needed: &Target) -> Refusal {
    let [name, needed] =
        [target, needed].map(|target| HostRule::exact(protocol, target.clone()).to_string());
    let flag = GrantKind::Host.flag(&needed);
    Refusal::new(StatusCode::FORBIDDEN, message).denies("host", name, Some(flag))
}

/// Like [`unreachable`], with the errno that the program would have had from its own attempt.
pub fn not_reached(target: &Target, error: &io::Error) -> Refusal {
    let errno = match error.kind() {
        io::ErrorKind::TimedOut => libc::ETIMEDOUT,
        _ => error.raw_os_error().unwrap_or(libc::EHOSTUNREACH),
    };
    Refusal {
        errno,
        ..unreachable(target, error)
    }
}

pub fn unreachable(target: &Target, error: &(dyn std::error::Error + 'static)) -> Refusal {
    Refusal::failed(&format!("reach {target}"), error)
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    /// Each lookup gets the next of `answers`.
    fn dialer(rules: &[String], answers: &'static [&[&str]]) -> (Dialer, Arc<AtomicUsize>) {
        let hosts = Hosts(
            rules
                .iter()
                .map(|rule| rule.clone().try_into().unwrap())
                .collect(),
        );
        let asked = Arc::new(AtomicUsize::new(0));
        let counter = Arc::clone(&asked);
        let resolver = move |_: &str| {
            Ok(answers[counter.fetch_add(1, Ordering::SeqCst)]
                .iter()
                .map(|text| text.parse().unwrap())
                .collect())
        };
        (
            Dialer {
                resolver: Arc::new(resolver),
                upstream: Matcher::builder().build(),
                ..Dialer::new(hosts)
            },
            asked,
        )
    }

    #[tokio::test]
    async fn a_name_that_changes_its_address_reaches_only_the_granted_one() {
        let granted = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = granted.local_addr().unwrap().port();
        let other = TcpListener::bind(("127.0.0.2", port)).unwrap();
        let rules = [format!("*.test:{port}"), format!("127.0.0.1:{port}")];
        let (dialer, asked) = dialer(
            &rules,
            &[
                &["127.0.0.1"],
                &["127.0.0.2"],
                &["::ffff:127.0.0.2", "127.0.0.1"],
            ],
        );
        let target = Target::new("a.test", port).unwrap();
        let peer = async || {
            Ok::<_, Refusal>(
                dialer
                    .connect_granted(&target, "https")
                    .await?
                    .stream
                    .peer_addr()
                    .unwrap(),
            )
        };

        assert_eq!(peer().await.unwrap(), granted.local_addr().unwrap());
        assert_eq!(
            peer().await.unwrap_err().denied.unwrap().flag.unwrap(),
            format!("--allow-host 127.0.0.2:{port}")
        );
        assert_eq!(peer().await.unwrap(), granted.local_addr().unwrap());
        assert_eq!(asked.load(Ordering::SeqCst), 3);
        other.set_nonblocking(true).unwrap();
        assert!(other.accept().is_err());
    }

    #[test]
    fn the_families_take_turns_however_many_addresses_the_first_has() {
        let six = (1..=9).map(|last| IpAddr::from([0x2600, 0, 0, 0, 0, 0, 0, last]));
        let four = (1..=2).map(|last| IpAddr::from([1, 0, 0, last]));
        let turns = families_in_turn(six.chain(four).collect());
        let first = turns[..6].iter().map(ToString::to_string);
        assert_eq!(
            Vec::from_iter(first),
            [
                "2600::1", "1.0.0.1", "2600::2", "1.0.0.2", "2600::3", "2600::4"
            ]
        );
        assert_eq!(turns.len(), 11);
    }

    #[tokio::test]
    async fn a_name_that_was_not_granted_is_not_even_looked_up() {
        let (dialer, asked) = dialer(&["a.test:1".into()], &[&[]]);
        let refusal = dialer
            .connect_granted(&Target::new("b.test", 1).unwrap(), "https")
            .await
            .err()
            .unwrap();
        assert_eq!(
            (refusal.status, asked.load(Ordering::SeqCst)),
            (StatusCode::FORBIDDEN, 0)
        );
    }
}
