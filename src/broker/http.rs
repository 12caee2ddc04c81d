//! The HTTP server that the proxy, the clients and `$SKILL_API` share.

use std::convert::Infallible;
use std::error::Error;

use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::Request;
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONNECTION, CONTENT_TYPE, HeaderMap, HeaderValue, RETRY_AFTER};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

use super::context::CallContext;
use super::refusal::Refusal;

/// The headers that are about one connection, and not about the message.
const HOP_BY_HOP: [&str; 9] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];
/// The longest head of a request.
const MAX_HEAD: usize = 64 << 10;

pub type Body = UnsyncBoxBody<Bytes, Box<dyn Error + Send + Sync>>;
pub type Response = hyper::Response<Body>;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for T {}

/// Answers each request on `stream`, until it closes or is handed over to a tunnel.
pub async fn serve<F>(
    context: &CallContext,
    stream: impl Stream,
    answer: impl Fn(Request<Incoming>) -> F,
) where
    F: Future<Output = Result<Response, Refusal>>,
{
    let service = service_fn(|request| {
        let answer = answer(request);
        async {
            Ok::<_, Infallible>(
                answer
                    .await
                    .unwrap_or_else(|refusal| refuse(context, &refusal)),
            )
        }
    });
    let mut server = hyper::server::conn::http1::Builder::new();
    let server = server
        .max_buf_size(MAX_HEAD)
        .half_close(true)
        .preserve_header_case(true)
        .auto_date_header(false);
    // An error here is the skill's own doing, and ends only its connection.
    let _ = server
        .serve_connection(TokioIo::new(stream), service)
        .with_upgrades()
        .await;
}

fn refuse(context: &CallContext, refusal: &Refusal) -> Response {
    context.report(refusal);
    let mut response = Response::new(text_body(format!(
        "sandbox: {}\n",
        context.mask.text(&refusal.message)
    )));
    *response.status_mut() = refusal.status;
    let headers = response.headers_mut();
    headers.insert(
        CONTENT_TYPE,
        HeaderValue::from_static("text/plain; charset=utf-8"),
    );
    headers.insert(CONNECTION, HeaderValue::from_static("close"));
    if let Some(wait) = refusal.retry_after {
        headers.insert(RETRY_AFTER, (wait.as_secs() + 1).into());
    }
    response
}

pub fn text_body(text: String) -> Body {
    Full::from(text).map_err(Into::into).boxed_unsync()
}

pub fn strip_hop_by_hop(headers: &mut HeaderMap) {
    let listed = headers
        .get_all(CONNECTION)
        .iter()
        .flat_map(HeaderValue::to_str)
        .flat_map(|list| list.split(','));
    let listed: Vec<_> = listed.map(|name| name.trim().to_owned()).collect();
    for name in listed.iter().map(String::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
}
