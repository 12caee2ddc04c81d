//! `POST /dispatch`.

use axum::Extension;
use axum::body::Body;
use axum::response::Response;
use hyper::HeaderMap;

use super::response::result_response;
use super::state::State;
use crate::base::memory::Reservation;
use crate::base::sync::offload_if_large;
use crate::pipeline::memory::result_length;
use crate::pipeline::{self, Request};
use crate::policy::access::{Caller, Credential};
use crate::result::Failure;

pub async fn dispatch(
    app: State,
    Extension(caller): Extension<Caller>,
    Extension(memory): Extension<Reservation>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let server = &app.server;
    let result = match parse_call(headers, body).await {
        Ok((name, request)) => {
            let request = Request {
                credential: Credential::Known(caller),
                memory,
                ..request
            };
            server.call(name, request, &server.abort).await
        }
        Err(refusal) => server.refuse(caller, refusal).await,
    };
    offload_if_large(result_length(&result), move || result_response(&result)).await
}

/// The skill's name, and a request that still needs its credential.
pub async fn parse_call(headers: HeaderMap, body: Body) -> Result<(String, Request), Failure> {
    // The middleware has bounded the body, and it is in memory already.
    let body = axum::body::to_bytes(body, usize::MAX)
        .await
        .unwrap_or_default();
    offload_if_large(body.len(), move || {
        pipeline::dispatch::read(&headers, &body)
    })
    .await
}
