//! The checks that come before a request's handler: its origin, its token, and the bounds on its body.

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

use super::response::{ErrorResponse, result_response};
use super::state::{AppState, State};
use crate::base::sync::lock;
use crate::base::units::{Rate, Unit};
use crate::pipeline::Authenticated;
use crate::result::{Code, Failure};

/// The largest input, and some more for the JSON around it.
pub const MAX_BODY_BYTES: usize = crate::pipeline::Request::MAX_INPUT + (64 << 10);
/// For the bodies of all requests that are being served.
pub const MAX_TOTAL_BODY_BYTES: usize = 8 * MAX_BODY_BYTES;
/// Above this rate, an unauthenticated request is refused without a record. Otherwise anybody could push the real
/// records out of the audit log.
const UNAUTHENTICATED_RECORD_RATE: Rate = Rate {
    count: 60,
    period: Duration::from_secs(60),
};
const PAGE_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'";

/// Refuses a request that another site's page may have sent, and adds the security headers to every response.
pub async fn check_origin(app: State, request: Request, next: Next) -> Response {
    let allowed = app.server.config().and_then(|config| {
        if app.checks_host && !is_ours(request.headers(), &config.serve.hosts) {
            let failure = Code::PERMISSION_DENIED
                .because("the request's Host or Origin is not this server's");
            return Err(
                failure.suggest("The operator can add a name to serve.hosts in config.toml.")
            );
        }
        Ok(())
    });
    let mut response = match allowed {
        Ok(()) => next.run(request).await,
        Err(failure) => ErrorResponse(failure).into_response(),
    };
    for (name, value) in [
        (CONTENT_SECURITY_POLICY, PAGE_POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CACHE_CONTROL, "no-store"),
    ] {
        response
            .headers_mut()
            .insert(name, HeaderValue::from_static(value));
    }
    response
}

/// Whether `Host` and `Origin` both name this server. Another site's page sends its own origin. After DNS rebinding it
/// sends its own name as the host too, so the host must be `localhost`, an IP address or a `listed` name.
fn is_ours(headers: &HeaderMap, listed: &[String]) -> bool {
    let authority = |text: &str| {
        if text.contains('@') {
            return None;
        }
        text.parse::<Authority>().ok()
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
    let cannot_be_rebound = host.host().eq_ignore_ascii_case("localhost")
        || host
            .host()
            .trim_matches(['[', ']'])
            .parse::<IpAddr>()
            .is_ok();
    let is_our_origin = |origin: &HeaderValue| {
        let origin = origin
            .to_str()
            .ok()
            .and_then(|origin| authority(origin.split_once("://")?.1));
        origin.is_some_and(|origin| origin == host || is_listed(&origin))
    };
    (cannot_be_rebound || is_listed(&host)) && headers.get_all(ORIGIN).iter().all(is_our_origin)
}

/// Authenticates the request, and only then reads its body. The handler finds the `Caller` among the request's
/// extensions, and the whole body in memory.
pub async fn authenticate_and_buffer(app: State, request: Request, next: Next) -> Response {
    let (mut head, body) = request.into_parts();
    let Authenticated { caller, outcome } = app.auth.authenticate(&app.server, &head.headers).await;
    if let Err(failure) = outcome {
        let is_recorded = lock(&app.unauthenticated_records)
            .admit(UNAUTHENTICATED_RECORD_RATE, Instant::now())
            .is_ok();
        return if is_recorded {
            result_response(&app.server.refuse(caller, failure).await)
        } else {
            ErrorResponse(failure).into_response()
        };
    }
    match buffer_body(&app, body).await {
        Err(failure) => result_response(&app.server.refuse(caller, failure).await),
        Ok((body, permits)) => {
            // A call over MCP goes on after its response's head is sent. It keeps the extensions, and so the permits.
            let permits = Arc::new(permits);
            head.extensions.insert(Arc::clone(&permits));
            head.extensions.insert(caller);
            next.run(Request::from_parts(head, body.into())).await
        }
    }
}

/// Reads the whole body. Returns it with the permits that it takes from the server's budget.
async fn buffer_body(
    app: &AppState,
    mut body: Body,
) -> Result<(Vec<u8>, Vec<OwnedSemaphorePermit>), Failure> {
    let too_large = || {
        Code::REQUEST_TOO_LARGE.because(format!(
            "an input can have {} at most",
            Unit::Size.show(crate::pipeline::Request::MAX_INPUT as u64)
        ))
    };
    if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }
    let read_all = async {
        let mut bytes = Vec::new();
        let mut permits = Vec::new();
        while let Some(frame) = body.frame().await {
            let frame =
                frame.map_err(|_| Code::BAD_REQUEST.because("the request's body broke off"))?;
            let before = bytes.len();
            bytes.extend_from_slice(frame.data_ref().map_or(&[], |data| data));
            if bytes.len() > MAX_BODY_BYTES {
                return Err(too_large());
            }
            let new_kib = (bytes.len() >> 10) - (before >> 10);
            if new_kib > 0 {
                let taken = Arc::clone(&app.body_budget).try_acquire_many_owned(new_kib as u32);
                permits.push(taken.map_err(|_| {
                    Code::BUSY.because("the server has no room for another large request")
                })?);
            }
        }
        Ok((bytes, permits))
    };
    let request_timeout = app.server.config()?.serve.request_timeout;
    tokio::time::timeout(request_timeout, read_all)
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
