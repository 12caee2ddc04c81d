//! `POST /dispatch`.

use axum::Extension;
use axum::body::Body;
use axum::response::Response;
use hyper::HeaderMap;

use super::{State, answer};
use crate::pipeline::Request;
use crate::pipeline::dispatch::read;
use crate::policy::access::{Caller, Credential};

pub async fn dispatch(
    door: State,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let body = axum::body::to_bytes(body, usize::MAX)
        .await
        .unwrap_or_default();
    answer(&match read(&headers, &body) {
        Ok((name, request)) => {
            let request = Request {
                credential: Credential::Known(caller),
                ..request
            };
            door.gateway.call(name, request, &door.gateway.abort).await
        }
        Err(refusal) => door.gateway.refuse(caller, refusal).await,
    })
}
