//! `POST /jobs` and `GET /jobs/{id}`.

use axum::Extension;
use axum::body::Body;
use axum::extract::Path;
use axum::response::{IntoResponse, Response};
use hyper::header::LOCATION;
use hyper::{HeaderMap, StatusCode};

use super::{Refusal, State, answer, reply};
use crate::pipeline::dispatch::read;
use crate::policy::access::Caller;
use crate::serve::fleet::JobState;

pub async fn submit(
    door: State,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let body = axum::body::to_bytes(body, usize::MAX)
        .await
        .unwrap_or_default();
    let taken = async {
        let (name, request) = read(&headers, &body)?;
        door.gateway.submit(caller.clone(), name, request).await
    };
    match taken.await {
        Ok(ticket) => (
            StatusCode::ACCEPTED,
            [(LOCATION, format!("/jobs/{}", ticket.job_id))],
            reply(&ticket),
        )
            .into_response(),
        Err(refusal) => answer(&door.gateway.refuse(caller, refusal).await),
    }
}

pub async fn job(
    door: State,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<Response, Refusal> {
    let state = door.gateway.job(caller, id).await?;
    let status = if matches!(state, JobState::Pending(_)) {
        StatusCode::ACCEPTED
    } else {
        StatusCode::OK
    };
    Ok((status, reply(&state)).into_response())
}
