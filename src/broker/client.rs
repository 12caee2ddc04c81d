//! An HTTP client that the operator has configured. The skill chooses a method, a path and a body. The supervisor
//! chooses the server, adds the credential, and sends the request once.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use futures_util::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Bytes, Frame, Incoming};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request, StatusCode};
use reqwest::Certificate;
use tokio::time::timeout;
use url::{Position, Url};

use super::breaker::Breaker;
use super::context::CallContext;
use super::http::{Body, Response, strip_hop_by_hop};
use super::oauth::TokenCache;
use super::paths;
use super::refusal::Refusal;
use crate::base::http::client_builder;
use crate::base::mask::Mask;
use crate::base::names::ClientName;
use crate::base::rate_limiter::RateLimiter;
use crate::base::sync::lock;
use crate::base::text;
use crate::base::units::Unit;
use crate::config::clients::Http;
use crate::config::secrets::{Secrets, WithSecrets};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_IDLE_CONNECTIONS: usize = 8;
/// Headers that are removed from a skill's request. Some servers let them override the method, path or host, and the
/// others are ours to set.
const DROPPED_HEADERS: [&str; 11] = [
    "content-length",
    "expect",
    "forwarded",
    "host",
    "x-forwarded-host",
    "x-host",
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
];

pub struct HttpClient {
    name: ClientName,
    config: Http,
    secrets: Secrets,
    /// Built for the first request, as reading the system's certificates takes milliseconds.
    http: OnceLock<Result<reqwest::Client, Refusal>>,
    token: TokenCache,
    rate_limiter: Mutex<RateLimiter>,
    /// One for each skill, so that a skill cannot shut another out by provoking errors.
    breakers: Mutex<HashMap<String, Breaker>>,
}

impl HttpClient {
    pub fn new(name: &ClientName, config: &Http, secrets: &Secrets) -> Self {
        Self {
            name: name.clone(),
            config: config.clone(),
            secrets: secrets.clone(),
            http: OnceLock::new(),
            token: TokenCache::default(),
            rate_limiter: Mutex::default(),
            breakers: Mutex::default(),
        }
    }

    pub async fn answer(
        &self,
        context: &Arc<CallContext>,
        request: Request<Incoming>,
    ) -> Result<Response, Refusal> {
        let answer = self.exchange(context, request).await;
        answer.map_err(|refusal| Refusal {
            message: format!("the client {}: {}", self.name, refusal.message),
            ..refusal
        })
    }

    async fn exchange(
        &self,
        context: &Arc<CallContext>,
        request: Request<Incoming>,
    ) -> Result<Response, Refusal> {
        let (head, body) = request.into_parts();
        self.check_rules(&head)?;
        let body = read_request_body(body, context.max_body).await?;
        self.admit(&context.owner)?;

        let time_limit = self
            .config
            .timeout
            .unwrap_or(DEFAULT_TIMEOUT)
            .min(context.time_left());
        let timed_out = || {
            Refusal::new(
                StatusCode::GATEWAY_TIMEOUT,
                "the server did not answer in time, and may have acted",
            )
        };
        let sent = timeout(time_limit, self.send(context, head, body, time_limit)).await;
        let sent = sent.unwrap_or_else(|_| Err(timed_out()));
        let failed = sent
            .as_ref()
            .map_or(true, |response| response.status().is_server_error());
        self.breaker(&context.owner, |breaker| {
            breaker.record(failed, self.config.breaker, Instant::now())
        });
        sent
    }

    fn check_rules(&self, Parts { method, uri, .. }: &Parts) -> Result<(), Refusal> {
        let is_listed = |methods: &Vec<String>| {
            methods
                .iter()
                .any(|listed| listed.eq_ignore_ascii_case(method.as_str()))
        };
        // TRACE would echo the credential.
        let is_never_allowed = [Method::TRACE, Method::CONNECT]
            .iter()
            .any(|special| special.as_str().eq_ignore_ascii_case(method.as_str()));
        if !is_never_allowed
            && self.config.methods.as_ref().is_none_or(is_listed)
            && paths::allow(self.config.paths.as_deref(), uri.path())
        {
            return Ok(());
        }
        let request = text::shorten(&format!("{method} {}", uri.path()), 200).into_owned();
        let refusal = Refusal::new(
            StatusCode::FORBIDDEN,
            format!("its rules do not allow {request}"),
        );
        Err(refusal.denies("client", format!("{} {request}", self.name), None))
    }

    fn admit(&self, owner: &str) -> Result<(), Refusal> {
        let now = Instant::now();
        let refuse = |status, why: &str, wait| Refusal {
            retry_after: Some(wait),
            ..Refusal::new(status, why).denies("client", format!("{}: {why}", self.name), None)
        };
        self.breaker(owner, |breaker| breaker.admit(self.config.breaker, now))
            .map_err(|wait| refuse(StatusCode::SERVICE_UNAVAILABLE, "its breaker is open", wait))?;
        if let Some(rate) = self.config.rate {
            lock(&self.rate_limiter).admit(rate, now).map_err(|wait| {
                refuse(StatusCode::TOO_MANY_REQUESTS, "it is over its rate", wait)
            })?;
        }
        Ok(())
    }

    fn breaker<T>(&self, owner: &str, change: impl FnOnce(&mut Breaker) -> T) -> T {
        change(lock(&self.breakers).entry(owner.into()).or_default())
    }

    async fn send(
        &self,
        context: &Arc<CallContext>,
        head: Parts,
        body: Bytes,
        time_limit: Duration,
    ) -> Result<Response, Refusal> {
        let mut mask = context.mask.clone();
        let http = self
            .http
            .get_or_init(|| self.build())
            .as_ref()
            .map_err(Refusal::clone)?;
        let url = self.url(&head, &mut mask)?;
        let mut headers = self.headers(head.headers, &mut mask)?;
        let mut token = None;
        if let Some(oauth) = &self.config.oauth {
            let token = token.insert(self.token.get(oauth, &self.secrets, http).await?);
            mask.add(token);
            headers.insert(
                header::AUTHORIZATION,
                header_value(&format!("Bearer {token}"))?,
            );
        }
        if body.is_empty() && [Method::POST, Method::PUT, Method::PATCH].contains(&head.method) {
            headers.insert(header::CONTENT_LENGTH, 0.into());
        }
        // This timeout bounds the response's body. The one in `exchange`, which began earlier, bounds its head.
        let request = http
            .request(head.method, url.clone())
            .headers(headers)
            .body(body)
            .timeout(time_limit + Duration::from_millis(50));
        let response = request
            .send()
            .await
            .map_err(|error| Refusal::failed("reach its server", &error.without_url()))?;
        if let Some(token) = token
            && response.status() == StatusCode::UNAUTHORIZED
        {
            self.token.invalidate(&token).await;
        }
        Ok(self.relay_response(context, response, url, mask))
    }

    fn build(&self) -> Result<reqwest::Client, Refusal> {
        let mut builder = client_builder().pool_max_idle_per_host(MAX_IDLE_CONNECTIONS);
        if let Some(path) = &self.config.ca {
            let what = format!("read {}", path.0.display());
            let pem = std::fs::read(&path.0).map_err(|error| Refusal::failed(&what, &error))?;
            builder = builder.tls_certs_only(
                Certificate::from_pem_bundle(&pem)
                    .map_err(|error| Refusal::failed(&what, &error))?,
            );
        } else if self.config.url.scheme() == "http" && self.config.oauth.is_none() {
            // A gateway may have no certificates, and needs none for this.
            builder = builder.tls_certs_only([]);
        }
        builder
            .build()
            .map_err(|error| Refusal::failed("set up TLS", &error))
    }

    fn url(&self, head: &Parts, mask: &mut Mask) -> Result<Url, Refusal> {
        let mut url = self.config.url.clone();
        url.set_path(&[self.base_path(), head.uri.path()].concat());
        let skill_may_set = |pair: &&str| {
            let name = url::form_urlencoded::parse(pair.as_bytes())
                .next()
                .map(|(name, _)| name);
            name.is_some_and(|name| name != "_method" && !self.config.query.contains_key(&*name))
        };
        let query: Vec<_> = head
            .uri
            .query()
            .unwrap_or_default()
            .split('&')
            .filter(skill_may_set)
            .collect();
        url.set_query((!query.is_empty()).then(|| query.join("&")).as_deref());
        for (name, value) in &self.config.query {
            url.query_pairs_mut()
                .append_pair(name, &self.fill(name, value, mask)?);
        }
        Ok(url)
    }

    fn headers(&self, mut headers: HeaderMap, mask: &mut Mask) -> Result<HeaderMap, Refusal> {
        strip_hop_by_hop(&mut headers);
        for name in DROPPED_HEADERS {
            headers.remove(name);
        }
        // A compressed echo of the credential could not be masked.
        headers.insert(
            header::ACCEPT_ENCODING,
            HeaderValue::from_static("identity"),
        );
        for (name, value) in &self.config.headers {
            headers.insert(name, header_value(&self.fill(name.as_str(), value, mask)?)?);
        }
        Ok(headers)
    }

    /// The value of the header or parameter `name`. It is masked too, as a secret may have changed since the call began,
    /// and a credential may be written out in `config.toml`.
    fn fill(&self, name: &str, value: &WithSecrets, mask: &mut Mask) -> Result<String, Refusal> {
        let filled = value
            .fill(&self.secrets, mask)
            .map_err(|message| Refusal::new(StatusCode::BAD_GATEWAY, message))?;
        // A scheme such as `Bearer` comes before the credential.
        mask.add_variable(name, filled.rsplit(' ').next().unwrap_or_default());
        Ok(filled)
    }

    fn relay_response(
        &self,
        context: &Arc<CallContext>,
        mut response: reqwest::Response,
        mut request_url: Url,
        mask: Mask,
    ) -> Response {
        let status = response.status();
        let mut headers = std::mem::take(response.headers_mut());
        strip_hop_by_hop(&mut headers);
        // A relative redirect could inherit the query, with the credential in it.
        request_url.set_query(None);
        // A redirect within the client's URL goes through the client again. The skill must follow any other by itself,
        // without the credential.
        let location = headers
            .get(header::LOCATION)
            .and_then(|to| request_url.join(to.to_str().ok()?).ok());
        if let Some(to) = location {
            let within = to[Position::BeforePath..]
                .strip_prefix(self.base_path())
                .filter(|rest| to.origin() == request_url.origin() && rest.starts_with('/'));
            if let Ok(to) = HeaderValue::from_str(within.unwrap_or(to.as_str())) {
                headers.insert(header::LOCATION, to);
            }
        }
        for (_, value) in headers
            .iter_mut()
            .filter(|(name, _)| *name != header::CONTENT_LENGTH)
        {
            *value = HeaderValue::from_bytes(&mask.bytes(value.as_bytes()))
                .unwrap_or(HeaderValue::from_static("*"));
        }
        let context = Arc::clone(context);
        let what = format!("read all of the client {}'s answer", self.name);
        let body = masked(response, mask).map_err(move |error| {
            context.report(&Refusal::failed(&what, &*error));
            error
        });
        let mut relayed = Response::new(body.boxed_unsync());
        *relayed.status_mut() = status;
        *relayed.headers_mut() = headers;
        relayed
    }

    fn base_path(&self) -> &str {
        self.config.url.path().trim_end_matches('/')
    }
}

/// Reads the whole body before anything is sent, so that a slow skill cannot tie up the server.
async fn read_request_body(mut body: Incoming, max_bytes: usize) -> Result<Bytes, Refusal> {
    let mut whole = Vec::new();
    while let Some(frame) = body.frame().await {
        let frame = frame
            .map_err(|_| Refusal::new(StatusCode::BAD_REQUEST, "the request's body broke off"))?;
        // The data is copied, because even the smallest frame would keep one of the connection's whole buffers alive.
        whole.extend_from_slice(frame.data_ref().map_or(&[], |data| data));
        if whole.len() > max_bytes {
            let message = format!(
                "a request's body can be {} at most",
                Unit::Size.show(max_bytes as u64)
            );
            return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
    }
    Ok(whole.into())
}

fn header_value(text: &str) -> Result<HeaderValue, Refusal> {
    let mut value = HeaderValue::from_str(text)
        .map_err(|error| Refusal::failed("put its credential in a header", &error))?;
    value.set_sensitive(true);
    Ok(value)
}

fn masked(response: reqwest::Response, mask: Mask) -> Body {
    let frames = stream::try_unfold(Some((response, mask, Vec::new())), async |state| {
        let Some((mut response, mask, mut held)) = state else {
            return Ok(None);
        };
        Ok(Some(
            match response
                .chunk()
                .await
                .map_err(reqwest::Error::without_url)?
            {
                Some(chunk) => {
                    held.extend(chunk);
                    (
                        Frame::data(mask.take_masked(&mut held).into()),
                        Some((response, mask, held)),
                    )
                }
                None => (Frame::data(held.into()), None),
            },
        ))
    });
    StreamBody::new(frames).boxed_unsync()
}
