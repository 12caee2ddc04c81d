//! The checks that come before a request's handler: its origin, its token, and its caller's share of connections and memory.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::Request;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use hyper::Method;
use hyper::header::{
    CACHE_CONTROL, CONNECTION, CONTENT_SECURITY_POLICY, HOST, HeaderMap, HeaderValue, ORIGIN,
    WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS,
};
use hyper::http::uri::Authority;

use super::response::{ErrorResponse, result_response};
use super::state::State;
use super::{body, sign_in};
use crate::base::sync::lock;
use crate::base::units::Rate;
use crate::pipeline::Authenticated;
use crate::result::Code;
use crate::serve::connections::Connection;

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

/// Authenticates the request, and only then reads its body. The handler finds the `Caller` and the `Reservation` of
/// memory among the request's extensions, and the whole body in memory.
pub async fn authenticate_and_buffer(app: State, request: Request, next: Next) -> Response {
    let (mut head, body) = request.into_parts();
    // It is taken out, because a call can keep its request's extensions after the connection has closed.
    let connection = head.extensions.remove::<Arc<Connection>>();
    let connection = connection.expect("the listener gives each request its connection");
    let Authenticated { caller, outcome } = app.auth.authenticate(&app.server, &head.headers).await;
    if let Err(failure) = outcome {
        let is_recorded = lock(&app.unauthenticated_records)
            .admit(UNAUTHENTICATED_RECORD_RATE, Instant::now())
            .is_ok();
        let mut response = if is_recorded {
            result_response(&app.server.refuse(caller, failure).await)
        } else {
            ErrorResponse(failure).into_response()
        };
        if let Some(plain) = response.headers_mut().get_mut(WWW_AUTHENTICATE)
            && let Some(challenge) = sign_in::challenge(&app, &head.uri, &head.headers)
        {
            *plain = challenge;
        }
        return response;
    }
    let in_use = match connection.begin_request(&caller.name) {
        Ok(in_use) => in_use,
        Err(failure) => {
            let mut response = result_response(&app.server.refuse(caller, failure).await);
            let close = HeaderValue::from_static("close");
            response.headers_mut().insert(CONNECTION, close);
            return response;
        }
    };
    let memory = app.server.memory.open(&caller.name);
    // A call over MCP goes on after its response's head is sent.
    let awaits_call = head.method == Method::POST;
    let response = match body::read(&app.server, &memory, body).await {
        Err(failure) => {
            memory.shrink_to(0);
            result_response(&app.server.refuse(caller, failure).await)
        }
        Ok(body) => {
            head.extensions.insert(memory.clone());
            head.extensions.insert(caller);
            next.run(Request::from_parts(head, body.into())).await
        }
    };
    body::counted(response, memory, in_use, awaits_call)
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
