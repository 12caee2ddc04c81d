//! The HTTP side of the gateway: `/NAME` is a package's listing, and `/NAME/-/FILE` is one of its files.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hyper::body::Incoming;
use hyper::header::{
    ACCEPT_RANGES, CACHE_CONTROL, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, HeaderMap,
    HeaderValue, RANGE,
};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode_str;
use reqwest::Body;
use sandbox_runner::{EgressPorts, Request as Egress, egress_address};
use url::Url;

use super::listing::Listing;
use super::upstream::{Upstream, refused, unreachable};
use crate::base::sync::{lock, offload};
use crate::result::Failure;

type Response = hyper::Response<Body>;

pub trait Index {
    /// The type of a listing's page.
    const CONTENT_TYPE: &str;

    /// It is empty for a package that the index does not have.
    async fn listing(&self, name: &str) -> Result<Arc<Listing>, Failure>;

    fn upstream(&self) -> &Upstream;

    /// An installer's `error`, with what was withheld of the packages that it names.
    fn explain(&self, error: &str) -> String;
}

/// The gateway's address in the sandbox.
pub fn base_url() -> String {
    format!("http://{}", egress_address(0))
}

/// Answers an installer until this is dropped. If the operator's index fails, the first failure is put in `failure`.
pub async fn serve(
    index: &impl Index,
    mut ports: EgressPorts,
    failure: &Mutex<Option<Failure>>,
) -> Infallible {
    let service = service_fn(|request| async {
        Ok::<_, Infallible>(answer(index, request).await.unwrap_or_else(|failed| {
            lock(failure).get_or_insert(failed);
            // An installer would try again after a status of 500 or more, and we have done so.
            empty(StatusCode::FAILED_DEPENDENCY)
        }))
    });
    let mut connections = FuturesUnordered::new();
    loop {
        // It is kept while connections are served, so that no half-read message is dropped.
        let mut accept = std::pin::pin!(async {
            loop {
                if let Egress::Connection(_, dial) = ports.next().await?
                    && let Ok(stream) = dial.accept().await
                {
                    return Some(stream);
                }
            }
        });
        let accepted = loop {
            tokio::select! {
                accepted = &mut accept => break accepted,
                Some(_) = connections.next() => {}
            }
        };
        let Some(stream) = accepted else {
            return std::future::pending().await;
        };
        let _ = stream.set_nodelay(true);
        connections.push(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

async fn answer<I: Index>(index: &I, request: Request<Incoming>) -> Result<Response, Failure> {
    let path = percent_decode_str(request.uri().path()).decode_utf8_lossy();
    let path = path.trim_matches('/');
    let (name, filename) = path.split_once("/-/").unwrap_or((path, ""));
    let listing = index.listing(name).await?;
    if filename.is_empty() && !listing.files.is_empty() {
        let mut response = Response::new(listing.page.clone().into());
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(I::CONTENT_TYPE));
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        return Ok(response);
    }
    // A wheel's metadata may be a file of its own, beside the wheel.
    let (filename, ending) = filename
        .strip_suffix(".metadata")
        .map_or((filename, ""), |wheel| (wheel, ".metadata"));
    let Some(file) = listing.files.get(filename) else {
        return Ok(empty(StatusCode::NOT_FOUND));
    };
    let mut url = file.url.clone();
    url.set_path(&[file.url.path(), ending].concat());
    if url.scheme() == "file" {
        return read_local(&url).await;
    }
    relay(index.upstream(), &request, &url).await
}

async fn read_local(url: &Url) -> Result<Response, Failure> {
    let path = url.to_file_path().unwrap_or_default();
    let content = offload(|| std::fs::read(path)).await;
    Ok(Response::new(
        content
            .map_err(|error| unreachable(url, &error.to_string()))?
            .into(),
    ))
}

/// Passes a file on. uv reads a wheel's metadata by asking for parts of it.
async fn relay(
    upstream: &Upstream,
    request: &Request<Incoming>,
    url: &Url,
) -> Result<Response, Failure> {
    let range = HeaderMap::from_iter(
        request
            .headers()
            .get(RANGE)
            .map(|range| (RANGE, range.clone())),
    );
    let is_head = request.method() == hyper::Method::HEAD;
    let is_probe = is_head || !range.is_empty();
    let method = if is_head {
        hyper::Method::HEAD
    } else {
        hyper::Method::GET
    };
    let answer = upstream.send(method, url, range).await?;
    let status = answer.status();
    if !status.is_success() && is_probe {
        // uv then asks for the whole file.
        return Ok(empty(StatusCode::METHOD_NOT_ALLOWED));
    } else if !status.is_success() {
        return Err(refused(answer.url(), status));
    }
    let mut headers = HeaderMap::new();
    for name in [ACCEPT_RANGES, CONTENT_LENGTH, CONTENT_RANGE] {
        headers.extend(
            answer
                .headers()
                .get(&name)
                .map(|value| (name, value.clone())),
        );
    }
    headers.insert(
        CACHE_CONTROL,
        HeaderValue::from_static("max-age=86400, immutable, public"),
    );
    let mut response = Response::new(answer.into());
    *response.status_mut() = status;
    *response.headers_mut() = headers;
    Ok(response)
}

fn empty(status: StatusCode) -> Response {
    let mut response = Response::new(Body::from(""));
    *response.status_mut() = status;
    response
}
