//! Requests to the operator's index, with the operator's credentials, certificates and proxy.

use std::fs;
use std::path::Path;
use std::time::Duration;

use hyper::body::Bytes;
use hyper::header::{ACCEPT, AUTHORIZATION, HeaderMap, HeaderValue, LOCATION};
use hyper::{Method, StatusCode};
use reqwest::{Certificate, Client, Identity, NoProxy, Proxy, Response};
use url::Url;

use crate::base::http::{client_builder, read_body};
use crate::base::text;
use crate::packages::settings::Connection;
use crate::result::{Code, Failure};

const MAX_REDIRECTS: usize = 10;
const MAX_PAGE: usize = 256 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// A mirror may be silent while it fetches a large file for itself.
const READ_TIMEOUT: Duration = Duration::from_secs(180);
/// The waits between the tries of a request.
const RETRY_DELAYS: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(2)];

pub struct Upstream {
    connection: Connection,
    client: Client,
    /// For the hosts whose certificates the operator does not have checked.
    insecure_client: Option<Client>,
}

impl Upstream {
    pub fn new(connection: Connection) -> Result<Self, String> {
        let mut insecure_client = None;
        if !connection.insecure_hosts.is_empty() {
            insecure_client = Some(build(
                connection_builder(&connection)?.tls_danger_accept_invalid_certs(true),
            )?);
        }
        Ok(Self {
            client: build(connection_builder(&connection)?)?,
            insecure_client,
            connection,
        })
    }

    /// A page, with the URL that it came from in the end. `None` if the index has no such page.
    pub async fn page(
        &self,
        url: &Url,
        accept: &'static str,
    ) -> Result<Option<(Url, Bytes)>, Failure> {
        let headers = HeaderMap::from_iter([(ACCEPT, HeaderValue::from_static(accept))]);
        let response = self.send(Method::GET, url, headers).await?;
        if response.status() == StatusCode::NOT_FOUND {
            return Ok(None);
        } else if !response.status().is_success() {
            return Err(refused(response.url(), response.status()));
        }
        let from = response.url().clone();
        let body = read_body(response, MAX_PAGE).await;
        Ok(Some((
            from,
            body.map_err(|error| unreachable(url, &text::root_cause(&*error)))?,
        )))
    }

    /// Sends a request, and follows its redirects.
    pub async fn send(
        &self,
        method: Method,
        url: &Url,
        headers: HeaderMap,
    ) -> Result<Response, Failure> {
        let mut url = url.clone();
        for _ in 0..MAX_REDIRECTS {
            let response = self.send_with_retries(&method, &url, &headers).await?;
            let location = response.headers().get(LOCATION);
            match location.and_then(|to| url.join(to.to_str().ok()?).ok()) {
                Some(to) if response.status().is_redirection() => url = to,
                _ => return Ok(response),
            }
        }
        Err(unreachable(&url, "it redirects without end"))
    }

    async fn send_with_retries(
        &self,
        method: &Method,
        url: &Url,
        headers: &HeaderMap,
    ) -> Result<Response, Failure> {
        let mut delays = RETRY_DELAYS.into_iter();
        loop {
            let mut request = self.client_for(url).request(method.clone(), url.clone());
            if let Some(credential) = self.connection.credentials.header(url) {
                request = request.header(AUTHORIZATION, credential);
            }
            let failure = match request.headers(headers.clone()).send().await {
                Ok(response) if is_transient(response.status()) => refused(url, response.status()),
                Ok(response) => return Ok(response),
                Err(error) => unreachable(url, &text::root_cause(&error.without_url())),
            };
            tokio::time::sleep(delays.next().ok_or(failure)?).await;
        }
    }

    fn client_for(&self, url: &Url) -> &Client {
        let names = [Some("*"), url.host_str(), Some(url.authority())];
        let is_named =
            |host: &String| names.contains(&host.trim_end_matches('/').rsplit('/').next());
        match &self.insecure_client {
            Some(client) if self.connection.insecure_hosts.iter().any(is_named) => client,
            _ => &self.client,
        }
    }
}

fn is_transient(status: StatusCode) -> bool {
    status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS
}

fn connection_builder(connection: &Connection) -> Result<reqwest::ClientBuilder, String> {
    let read = |path: &Path| {
        fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))
    };
    let mut builder = client_builder()
        .user_agent(concat!("sandbox/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(CONNECT_TIMEOUT)
        .read_timeout(READ_TIMEOUT);
    for path in connection.authorities.iter().filter(|path| !path.is_dir()) {
        let certificates = Certificate::from_pem_bundle(&read(path)?)
            .map_err(|_| format!("{} does not hold certificates in PEM", path.display()))?;
        builder = builder.tls_certs_merge(certificates);
    }
    if let Some(first) = connection.identity.first() {
        let parts: Result<Vec<_>, _> = connection.identity.iter().map(|path| read(path)).collect();
        let identity = Identity::from_pem(&parts?.join(&b'\n')).map_err(|_| {
            format!(
                "{} does not hold a certificate and its key in PEM",
                first.display()
            )
        })?;
        builder = builder.identity(identity);
    }
    if let Some(proxy) = &connection.proxy {
        let proxy = Proxy::all(proxy)
            .map_err(|_| "the proxy in the settings of pip, uv or npm is not a URL")?;
        builder = builder.proxy(proxy.no_proxy(NoProxy::from_env()));
    }
    Ok(builder)
}

fn build(builder: reqwest::ClientBuilder) -> Result<Client, String> {
    builder
        .build()
        .map_err(|error| format!("cannot set up TLS: {}", text::root_cause(&error)))
}

/// The server of `url`. Its path is left out, as some indexes have a token there.
pub fn server(url: &Url) -> String {
    match url.scheme() {
        "file" => url.path().into(),
        _ => url.origin().ascii_serialization(),
    }
}

pub fn unreachable(url: &Url, reason: &str) -> Failure {
    Code::INVALID_CONFIG
        .because(format!("cannot read the package index at {}: {reason}", server(url)))
        .suggest("Check the network, and the index, proxy and certificates in the settings of pip, uv or npm.")
}

pub fn refused(url: &Url, status: StatusCode) -> Failure {
    let failure = unreachable(url, &format!("it answered {status}"));
    if [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN].contains(&status) {
        return failure
            .suggest("Give its credential in the index's URL, in ~/.netrc or in ~/.npmrc.");
    }
    failure
}
