//! `$SKILL_API`. A skill's requests for `/dispatch` go over a channel to the code that runs its call.

use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::{HeaderMap, Method, Request, StatusCode};
use tokio::sync::{mpsc, oneshot};

use super::context::CallContext;
use super::http::{Response, text_body};
use super::refusal::Refusal;

pub struct ApiRequest {
    pub headers: HeaderMap,
    pub body: Bytes,
    pub time_left: Duration,
    pub reply: oneshot::Sender<hyper::Response<String>>,
}

pub async fn answer(
    api_requests: &mpsc::Sender<ApiRequest>,
    context: &CallContext,
    request: Request<Incoming>,
) -> Result<Response, Refusal> {
    let (head, body) = request.into_parts();
    if (&head.method, head.uri.path()) != (&Method::POST, "/dispatch") {
        return Err(Refusal::new(
            StatusCode::NOT_FOUND,
            "$SKILL_API takes only POST /dispatch",
        ));
    }
    let unreadable = |error| {
        Refusal::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("cannot read a request to $SKILL_API: {error}"),
        )
    };
    let body = Limited::new(body, context.max_body)
        .collect()
        .await
        .map_err(unreadable)?
        .to_bytes();
    let (reply, replied) = oneshot::channel();
    let _ = api_requests
        .send(ApiRequest {
            headers: head.headers,
            body,
            time_left: context.time_left(),
            reply,
        })
        .await;
    let response = replied.await.map_err(|_| {
        Refusal::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "the skill ended before a call that it made",
        )
    })?;
    Ok(response.map(text_body))
}
