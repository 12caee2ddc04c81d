//! The proxy through which a skill reaches its granted hosts: CONNECT, and plain HTTP.

use std::sync::{Arc, Mutex};

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper::header::{HOST, HeaderValue, PROXY_AUTHORIZATION};
use hyper::upgrade::{self, OnUpgrade};
use hyper::{Method, Request, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use sandbox_runner::egress_address;
use tokio::io::copy_bidirectional;
use tokio_util::sync::CancellationToken;

use super::dial::{Line, unreachable};
use super::http::{self, Body, Refusal, Response, full, strip_hop_by_hop};
use super::lock;
use super::session::{Service, Shared, Stream};
use crate::manifest::hosts::Target;

/// Where a tunnel leads.
enum FarEnd {
    Host(Box<dyn Stream>),
    /// A program that has a proxy may use it for its clients too.
    Client(u8),
}

pub async fn serve(shared: &Arc<Shared>, stream: impl Stream) {
    // The tunnel runs here, so that it goes on counting as this connection.
    let tunnel = Mutex::new(None);
    http::serve(shared, stream, |request| answer(shared, request, &tunnel)).await;
    let Some((near, far)) = lock(&tunnel).take() else {
        return;
    };
    match (near.await.map(TokioIo::new), far) {
        (Ok(mut near), FarEnd::Host(mut far)) => {
            drop(copy_bidirectional(&mut near, &mut far).await)
        }
        (Ok(near), FarEnd::Client(door)) => shared.serve_client(door, near).await,
        (Err(_), _) => {}
    }
}

async fn answer(
    shared: &Arc<Shared>,
    mut request: Request<Incoming>,
    tunnel: &Mutex<Option<(OnUpgrade, FarEnd)>>,
) -> Result<Response, Refusal> {
    let uri = request.uri();
    let connects = request.method() == Method::CONNECT;
    let port = if connects {
        uri.port_u16()
    } else {
        uri.port_u16()
            .or(Some(80))
            .filter(|_| uri.scheme_str() == Some("http"))
    };
    let target = uri
        .host()
        .zip(port)
        .and_then(|(host, port)| Target::new(host, port));
    let target = target.ok_or_else(|| {
        Refusal::new(
            StatusCode::BAD_REQUEST,
            "the proxy takes CONNECT HOST:PORT, or a whole http:// URL",
        )
    })?;
    let mut doors = (0..).zip(&shared.services).skip(1);
    let client = doors.find(|(door, _)| {
        target
            == Target::at(
                (*egress_address(*door).ip()).into(),
                egress_address(*door).port(),
            )
    });

    let far = match client {
        Some((door, _)) if connects => FarEnd::Client(door),
        Some((_, Service::Http(client))) => return client.answer(shared, request).await,
        Some((_, Service::Api(api_requests))) => {
            return super::api::answer(api_requests, shared, request).await;
        }
        _ if connects => FarEnd::Host(open_tunnel(shared, &target).await?),
        _ => return forward(shared, &target, request).await,
    };
    *lock(tunnel) = Some((upgrade::on(&mut request), far));
    Ok(Response::new(full(String::new())))
}

async fn open_tunnel(shared: &Shared, target: &Target) -> Result<Box<dyn Stream>, Refusal> {
    let line = shared.dialer.granted(target, "https").await?;
    if line.proxy.is_none() {
        return Ok(Box::new(line.stream));
    }
    let request = Request::connect(target.to_string())
        .header(HOST, target.to_string())
        .body(full(String::new()));
    let mut response = send(
        shared,
        target,
        line,
        request.map_err(|error| unreachable(target, &error))?,
    )
    .await?;
    if !response.status().is_success() {
        let message = format!(
            "the operator's proxy answered {} for {target}",
            response.status()
        );
        return Err(Refusal::new(StatusCode::BAD_GATEWAY, message));
    }
    let far = upgrade::on(&mut response)
        .await
        .map_err(|error| unreachable(target, &error))?;
    Ok(Box::new(TokioIo::new(far)))
}

/// The request goes on with the target that was checked, however the skill spelt it or named it in `Host`.
async fn forward(
    shared: &Shared,
    target: &Target,
    request: Request<Incoming>,
) -> Result<Response, Refusal> {
    let line = shared.dialer.granted(target, "http").await?;
    if request.method().as_str().eq_ignore_ascii_case("TRACE")
        && matches!(line.proxy, Some(Some(_)))
    {
        return Err(Refusal::new(
            StatusCode::FORBIDDEN,
            "TRACE could echo the credential of the operator's proxy",
        ));
    }
    let mut request = request.map(|body| body.map_err(Into::into).boxed_unsync());
    let host = if target.port == 80 {
        target.host.to_string()
    } else {
        target.to_string()
    };
    let path = request
        .uri()
        .path_and_query()
        .map_or("/", |path| path.as_str());
    let path = format!("/{}", path.strip_prefix('/').unwrap_or(path));
    let uri = if line.proxy.is_some() {
        format!("http://{host}{path}")
    } else {
        path
    };
    *request.uri_mut() = Uri::try_from(uri).map_err(|error| unreachable(target, &error))?;
    strip_hop_by_hop(request.headers_mut());
    request.headers_mut().insert(
        HOST,
        HeaderValue::try_from(host).map_err(|error| unreachable(target, &error))?,
    );

    let mut response = send(shared, target, line, request).await?;
    strip_hop_by_hop(response.headers_mut());
    Ok(response)
}

/// The line serves this one request, and closes with its response.
async fn send(
    shared: &Shared,
    target: &Target,
    line: Line,
    mut request: Request<Body>,
) -> Result<Response, Refusal> {
    request.headers_mut().extend(
        line.proxy
            .flatten()
            .map(|credential| (PROXY_AUTHORIZATION, credential)),
    );
    let handshake = http1::Builder::new()
        .preserve_header_case(true)
        .handshake(TokioIo::new(line.stream));
    let (mut sender, connection) = handshake
        .await
        .map_err(|error| unreachable(target, &error))?;
    // Otherwise it would stay open, uncounted, for a server that has answered and reads no more.
    let answered = CancellationToken::new();
    shared.spawn(
        answered
            .clone()
            .run_until_cancelled_owned(connection.with_upgrades()),
    );
    let closer = answered.drop_guard();
    let response = sender
        .send_request(request)
        .await
        .map_err(|error| unreachable(target, &error))?;
    let holding = move |error| (&closer, Box::from(error)).1;
    Ok(response.map(|body| body.map_err(holding).boxed_unsync()))
}
