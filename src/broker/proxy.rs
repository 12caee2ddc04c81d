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
use tokio_util::sync::CancellationToken;

use super::api;
use super::context::{CallContext, Counted};
use super::dial::{Connection, Peer, unreachable};
use super::http::{self, Body, Response, strip_hop_by_hop, text_body};
use super::pump::{Upstream, pump};
use super::refusal::Refusal;
use super::service::Service;
use crate::base::sync::lock;
use crate::manifest::hosts::Target;

enum TunnelTarget<'a> {
    Host(Upstream),
    /// A program that has a proxy may use it to reach its clients too.
    Client(&'a Service),
}

/// Serves one connection to the proxy. `services` are all of the call's, in the order of its egress ports.
pub async fn serve(context: &Arc<CallContext>, services: &[Service], stream: Counted) {
    // A tunnel runs in this task, so that it keeps this connection's permit.
    let tunnel = Mutex::new(None);
    http::serve(context, stream, |request| {
        answer(context, services, request, &tunnel)
    })
    .await;
    let Some((upgrade, target)) = lock(&tunnel).take() else {
        return;
    };
    let Ok(program) = upgrade.await else {
        return;
    };
    match target {
        TunnelTarget::Host(host) => {
            if let Ok(parts) = program.downcast::<TokioIo<Counted>>() {
                pump(context, parts.io.into_inner(), &parts.read_buf, host).await;
            }
        }
        TunnelTarget::Client(service) => service.serve_http(context, TokioIo::new(program)).await,
    }
}

async fn answer<'a>(
    context: &Arc<CallContext>,
    services: &'a [Service],
    mut request: Request<Incoming>,
    tunnel: &Mutex<Option<(OnUpgrade, TunnelTarget<'a>)>>,
) -> Result<Response, Refusal> {
    let uri = request.uri();
    let is_connect = request.method() == Method::CONNECT;
    let port = if is_connect {
        uri.port_u16()
    } else if uri.scheme_str() == Some("http") {
        uri.port_u16().or(Some(80))
    } else {
        None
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
    // The first egress port is the proxy's own.
    let client = (0..).zip(services).skip(1).find(|(port, _)| {
        let address = egress_address(*port);
        target == Target::at((*address.ip()).into(), address.port())
    });

    let tunnel_target = match client {
        Some((_, Service::Tcp(server))) if is_connect => TunnelTarget::Host(Upstream::Direct(
            context.dialer.connect_trusted(server).await?,
        )),
        Some((_, service)) if is_connect => TunnelTarget::Client(service),
        Some((_, Service::Http(client))) => return client.answer(context, request).await,
        Some((_, Service::Api(api_requests))) => {
            return api::answer(api_requests, context, request).await;
        }
        _ if is_connect => TunnelTarget::Host(open_tunnel(context, &target).await?),
        _ => return forward(context, &target, request).await,
    };
    *lock(tunnel) = Some((upgrade::on(&mut request), tunnel_target));
    Ok(Response::new(text_body(String::new())))
}

/// Connects to a granted target, through the operator's proxy if there is one for it.
pub async fn open_tunnel(context: &CallContext, target: &Target) -> Result<Upstream, Refusal> {
    let connection = context.dialer.connect_granted(target, "https").await?;
    if matches!(connection.peer, Peer::Target) {
        return Ok(Upstream::Direct(connection.stream));
    }
    let request = Request::connect(target.to_string())
        .header(HOST, target.to_string())
        .body(text_body(String::new()));
    let mut response = send(
        context,
        target,
        connection,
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
    let upgraded = upgrade::on(&mut response)
        .await
        .map_err(|error| unreachable(target, &error))?;
    Ok(Upstream::Tunnel(Box::new(TokioIo::new(upgraded))))
}

/// Forwards a plain HTTP request. It is addressed to the target that was checked, however the skill spelt that, and
/// whatever it put in `Host`.
async fn forward(
    context: &CallContext,
    target: &Target,
    request: Request<Incoming>,
) -> Result<Response, Refusal> {
    let connection = context.dialer.connect_granted(target, "http").await?;
    if request.method().as_str().eq_ignore_ascii_case("TRACE")
        && matches!(
            connection.peer,
            Peer::Proxy {
                credential: Some(_)
            }
        )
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
    let uri = if matches!(connection.peer, Peer::Proxy { .. }) {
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

    let mut response = send(context, target, connection, request).await?;
    strip_hop_by_hop(response.headers_mut());
    Ok(response)
}

/// Sends one request. The connection closes when the response is dropped.
async fn send(
    context: &CallContext,
    target: &Target,
    connection: Connection,
    mut request: Request<Body>,
) -> Result<Response, Refusal> {
    if let Peer::Proxy {
        credential: Some(credential),
    } = connection.peer
    {
        request
            .headers_mut()
            .insert(PROXY_AUTHORIZATION, credential);
    }
    let handshake = http1::Builder::new()
        .preserve_header_case(true)
        .handshake(TokioIo::new(connection.stream));
    let (mut sender, driver) = handshake
        .await
        .map_err(|error| unreachable(target, &error))?;
    // Without this token, the connection would stay open, uncounted, to a server that has answered and reads no more.
    let close = CancellationToken::new();
    context.spawn(
        close
            .clone()
            .run_until_cancelled_owned(driver.with_upgrades()),
    );
    let close_on_drop = close.drop_guard();
    let response = sender
        .send_request(request)
        .await
        .map_err(|error| unreachable(target, &error))?;
    // The body owns this closure, and so the guard: dropping the body closes the connection.
    let box_error = move |error| {
        let _owned = &close_on_drop;
        Box::from(error)
    };
    Ok(response.map(|body| body.map_err(box_error).boxed_unsync()))
}
