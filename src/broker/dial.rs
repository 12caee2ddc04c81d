//! From a target to a connection. A name is resolved once, and the address that was checked is the
//! one that is connected to.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hyper::header::HeaderValue;
use hyper::{StatusCode, Uri};
use hyper_util::client::proxy::matcher::Matcher;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::http::Refusal;
use crate::manifest::hosts::{Hosts, Target};

const CONNECT_WAIT: Duration = Duration::from_secs(30);
/// The head start of each address over the next, as in RFC 8305.
const STAGGER: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 8;
/// A lookup holds a thread, and cannot be cancelled.
const MAX_LOOKUPS: usize = 4;
/// Behind a proxy, a host's own resolver may never answer for an outside name.
const LOOKUP_WAIT_BEHIND_PROXY: Duration = Duration::from_secs(1);

type Resolver = Arc<dyn Fn(&str) -> io::Result<Vec<IpAddr>> + Send + Sync>;

pub struct Dialer {
    hosts: Hosts,
    resolver: Resolver,
    lookups: Arc<Semaphore>,
    upstream: Matcher,
}

/// A connection to a target, or to the operator's proxy.
pub struct Line {
    pub stream: TcpStream,
    /// For a proxy, its `Proxy-Authorization`, if it has one.
    pub proxy: Option<Option<HeaderValue>>,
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

    /// For a target that the skill chose. `scheme` picks among the operator's proxies.
    pub async fn granted(&self, target: &Target, scheme: &str) -> Result<Line, Refusal> {
        if !self.hosts.allow(target) {
            return Err(not_granted(
                format!("{target} was not granted"),
                target,
                target,
            ));
        }
        let uri = Uri::try_from(format!("{scheme}://{target}"))
            .map_err(|error| unreachable(target, &error))?;
        let Some(proxy) = self.upstream.intercept(&uri) else {
            let addresses = self.permitted(target, self.resolve(target).await?)?;
            return Ok(Line {
                stream: connect(target, addresses).await?,
                proxy: None,
            });
        };
        // The proxy resolves the name for itself. We can only refuse what is plainly local from here.
        if let Ok(Ok(addresses)) = timeout(LOOKUP_WAIT_BEHIND_PROXY, self.resolve(target)).await {
            addresses
                .into_iter()
                .try_for_each(|address| self.permitted(target, vec![address]).map(drop))?;
        }
        let uri = proxy.uri();
        let place = uri.host().filter(|_| uri.scheme_str() == Some("http"));
        let place = place.and_then(|host| Target::new(host, uri.port_u16().unwrap_or(80)));
        let place = place.ok_or_else(|| {
            Refusal::new(
                StatusCode::BAD_GATEWAY,
                "the operator's proxy must be an http:// one",
            )
        })?;
        Ok(Line {
            stream: self.trusted(&place).await?,
            proxy: Some(proxy.basic_auth().cloned()),
        })
    }

    /// For a target that the operator chose.
    pub async fn trusted(&self, target: &Target) -> Result<TcpStream, Refusal> {
        connect(target, self.resolve(target).await?).await
    }

    async fn resolve(&self, target: &Target) -> Result<Vec<IpAddr>, Refusal> {
        if let Some(address) = target.address() {
            return Ok(vec![address]);
        }
        let name = target.host.to_string();
        let resolver = Arc::clone(&self.resolver);
        let turn = Arc::clone(&self.lookups).acquire_owned().await;
        let found = tokio::task::spawn_blocking(move || (resolver(&name), turn).0).await;
        found
            .unwrap_or_else(|error| Err(error.into()))
            .map_err(|error| unreachable(target, &error))
    }

    fn permitted(&self, target: &Target, addresses: Vec<IpAddr>) -> Result<Vec<IpAddr>, Refusal> {
        let (permitted, local): (Vec<_>, Vec<_>) = addresses
            .into_iter()
            .partition(|address| self.hosts.allow_resolved(*address, target.port));
        match local.iter().min().filter(|_| permitted.is_empty()) {
            Some(address) => {
                let message = format!(
                    "{} leads to the local address {address}, which was not granted",
                    target.host
                );
                Err(not_granted(
                    message,
                    target,
                    &Target::at(*address, target.port),
                ))
            }
            None => Ok(permitted),
        }
    }
}

async fn connect(target: &Target, addresses: Vec<IpAddr>) -> Result<TcpStream, Refusal> {
    let attempt = async |(place, address): (u32, IpAddr)| {
        if place > 0 {
            sleep(STAGGER * place).await;
        }
        timeout(
            CONNECT_WAIT,
            TcpStream::connect(SocketAddr::new(address, target.port)),
        )
        .await?
    };
    let mut attempts: FuturesUnordered<_> = (0..)
        .zip(addresses)
        .take(MAX_ADDRESSES)
        .map(attempt)
        .collect();
    let mut last = io::Error::other("it has no address");
    while let Some(attempt) = attempts.next().await {
        match attempt.and_then(|stream| stream.set_nodelay(true).map(|()| stream)) {
            Ok(stream) => return Ok(stream),
            Err(error) => last = error,
        }
    }
    Err(unreachable(target, &last))
}

fn not_granted(message: String, target: &Target, needed: &Target) -> Refusal {
    let flag = format!(
        "--allow-host {}",
        crate::base::text::shell_word(&needed.to_string())
    );
    Refusal::new(StatusCode::FORBIDDEN, message).denies("host", target.to_string(), Some(flag))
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
                    .granted(&target, "https")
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

    #[tokio::test]
    async fn a_name_that_was_not_granted_is_not_even_looked_up() {
        let (dialer, asked) = dialer(&["a.test:1".into()], &[&[]]);
        let refusal = dialer
            .granted(&Target::new("b.test", 1).unwrap(), "https")
            .await
            .err()
            .unwrap();
        assert_eq!(
            (refusal.status, asked.load(Ordering::SeqCst)),
            (StatusCode::FORBIDDEN, 0)
        );
    }
}
