//! What every request passes before its route: its origin, its token, and the bounds on its body.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::Request;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http_body_util::BodyExt;
use hyper::body::Body as _;
use hyper::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, HOST, HeaderMap, HeaderValue, ORIGIN,
    X_CONTENT_TYPE_OPTIONS,
};
use hyper::http::uri::Authority;
use tokio::sync::OwnedSemaphorePermit;

use super::{Door, Refusal, State, answer};
use crate::base::sync::lock;
use crate::base::units::{Rate, Unit};
use crate::pipeline::Authenticated;
use crate::result::{Code, Failure};

/// An input, and room for what is around it.
pub const MAX_BODY: usize = crate::pipeline::Request::MAX_INPUT + (64 << 10);
/// For all requests together.
pub const BODIES: usize = 8 * MAX_BODY;
/// Beyond this, a request without a good token is refused and not recorded. Else anybody could push
/// the real records out of the log.
const STRANGERS: Rate = Rate {
    count: 60,
    period: Duration::from_secs(60),
};
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'";

pub async fn check_origin(door: State, request: Request, next: Next) -> Response {
    let allowed = door.gateway.supervisor.host.config().and_then(|config| {
        let allowed = !door.checks_host || is_ours(request.headers(), &config.serve.hosts);
        allowed.then_some(()).ok_or_else(|| {
            let failure = Code::PERMISSION_DENIED
                .because("the request's Host or Origin is not this server's");
            failure.suggest("The operator can add a name to serve.hosts in config.toml.")
        })
    });
    let mut response = match allowed {
        Ok(()) => next.run(request).await,
        Err(failure) => Refusal(failure).into_response(),
    };
    for (name, value) in [
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CACHE_CONTROL, "no-store"),
    ] {
        response
            .headers_mut()
            .insert(name, HeaderValue::from_static(value));
    }
    response
}

/// Another site's page sends its own origin, and one that has rebound its name sends that as the host.
fn is_ours(headers: &HeaderMap, listed: &[String]) -> bool {
    let authority = |text: &str| {
        text.parse::<Authority>()
            .ok()
            .filter(|_| !text.contains('@'))
    };
    let is_listed = |site: &Authority| {
        listed.iter().any(|name| {
            name.eq_ignore_ascii_case(site.host()) || name.eq_ignore_ascii_case(site.as_str())
        })
    };
    let Some(host) = headers
        .get(HOST)
        .and_then(|host| authority(host.to_str().ok()?))
    else {
        return false;
    };
    let is_fixed = host.host().eq_ignore_ascii_case("localhost")
        || host
            .host()
            .trim_matches(['[', ']'])
            .parse::<IpAddr>()
            .is_ok();
    let is_same = |origin: &HeaderValue| {
        let origin = origin
            .to_str()
            .ok()
            .and_then(|origin| authority(origin.split_once("://")?.1));
        origin.is_some_and(|origin| origin == host || is_listed(&origin))
    };
    (is_fixed || is_listed(&host)) && headers.get_all(ORIGIN).iter().all(is_same)
}

/// The route finds its [`Caller`] among the request's extensions, and the whole body in memory.
pub async fn admit(door: State, request: Request, next: Next) -> Response {
    let (mut head, body) = request.into_parts();
    let Authenticated { caller, outcome } = door.auth.identify(&door.gateway, &head.headers).await;
    if let Err(failure) = outcome {
        let is_recorded = lock(&door.strangers)
            .admit(STRANGERS, Instant::now())
            .is_ok();
        return if is_recorded {
            answer(&door.gateway.refuse(caller, failure).await)
        } else {
            Refusal(failure).into_response()
        };
    }
    match read(&door, body).await {
        Err(failure) => answer(&door.gateway.refuse(caller, failure).await),
        Ok((body, room)) => {
            // A call over MCP outlasts its response's head, and keeps the extensions.
            let room = Arc::new(room);
            head.extensions.insert(Arc::clone(&room));
            head.extensions.insert(caller);
            next.run(Request::from_parts(head, body.into())).await
        }
    }
}

async fn read(
    door: &Door,
    mut body: Body,
) -> Result<(Vec<u8>, Vec<OwnedSemaphorePermit>), Failure> {
    let too_large = || {
        Code::REQUEST_TOO_LARGE.because(format!(
            "an input can have {} at most",
            Unit::Size.show(crate::pipeline::Request::MAX_INPUT as u64)
        ))
    };
    if body.size_hint().lower() > MAX_BODY as u64 {
        return Err(too_large());
    }
    let whole = async {
        let mut bytes = Vec::new();
        let mut room = Vec::new();
        while let Some(frame) = body.frame().await {
            let frame =
                frame.map_err(|_| Code::BAD_REQUEST.because("the request's body broke off"))?;
            let before = bytes.len();
            bytes.extend_from_slice(frame.data_ref().map_or(&[], |data| data));
            if bytes.len() > MAX_BODY {
                return Err(too_large());
            } else if let more @ 1.. = (bytes.len() >> 10) - (before >> 10) {
                let taken = Arc::clone(&door.bodies).try_acquire_many_owned(more as u32);
                room.push(taken.map_err(|_| {
                    Code::BUSY.because("the server has no room for another large request")
                })?);
            }
        }
        Ok((bytes, room))
    };
    let patience = door.gateway.supervisor.host.config()?.serve.request_timeout;
    tokio::time::timeout(patience, whole)
        .await
        .map_err(|_| Code::BAD_REQUEST.because("the request's body came too slowly"))?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_names_and_pages_are_ours() {
        let cases = [
            ("127.0.0.1:80", None, true),
            ("[::1]:80", Some("http://[::1]:80"), true),
            ("LOCALHOST", None, true),
            ("gate.test:443", Some("https://gate.test"), true),
            ("127.0.0.1:80", Some("https://gate.test"), true),
            ("evil.test:80", Some("http://evil.test:80"), false),
            ("localhost.evil.test", None, false),
            ("evil.test@localhost", None, false),
            ("localhost:80", Some("http://localhost:81"), false),
            ("localhost:80", Some("null"), false),
        ];
        for (host, origin, ours) in cases {
            let headers = [(HOST, host)]
                .into_iter()
                .chain(origin.map(|origin| (ORIGIN, origin)));
            let headers = headers
                .map(|(name, value)| (name, HeaderValue::from_static(value)))
                .collect();
            assert_eq!(
                is_ours(&headers, &["gate.test".into()]),
                ours,
                "{host} {origin:?}"
            );
        }
    }
}
