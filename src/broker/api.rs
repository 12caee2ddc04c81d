//! `$SKILL_API`: requests for `/dispatch`, which are passed to whoever runs the call.

use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::{HeaderMap, Method, Request, StatusCode};
use tokio::sync::{mpsc, oneshot};

use super::http::{Refusal, Response, full};
use super::session::Shared;

pub struct ApiRequest {
    pub headers: HeaderMap,
    pub body: Bytes,
    pub time_left: Duration,
    pub reply: oneshot::Sender<hyper::Response<String>>,
}

pub async fn answer(
    api_requests: &mpsc::Sender<ApiRequest>,
    shared: &Shared,
    request: Request<Incoming>,
) -> Result<Response, Refusal> {
    let (head, body) = request.into_parts();
    if (&head.method, head.uri.path()) != (&Method::POST, "/dispatch") {
        return Err(Refusal::new(
            StatusCode::NOT_FOUND,
            "$SKILL_API takes only POST /dispatch",
        ));
    }
    let unread = |error| {
        Refusal::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("cannot read a request to $SKILL_API: {error}"),
        )
    };
    let body = Limited::new(body, shared.most_body)
        .collect()
        .await
        .map_err(unread)?
        .to_bytes();
    let (reply, replied) = oneshot::channel();
    let _ = api_requests
        .send(ApiRequest {
            headers: head.headers,
            body,
            time_left: shared.time_left(),
            reply,
        })
        .await;
    let response = replied.await.map_err(|_| {
        Refusal::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "the skill ended before a call that it made",
        )
    })?;
    Ok(response.map(full))
}
