//! `POST /jobs` and `GET /jobs/{id}`.

use axum::Extension;
use axum::body::Body;
use axum::extract::Path;
use axum::response::{IntoResponse, Response};
use hyper::header::LOCATION;
use hyper::{HeaderMap, StatusCode};

use super::dispatch::parse_call;
use super::response::{ErrorResponse, json_response, result_response};
use super::state::State;
use crate::base::memory::Reservation;
use crate::pipeline::memory::{for_answer, read_stored};
use crate::policy::access::Caller;
use crate::serve::jobs::{self, JobState};

pub async fn submit(
    app: State,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let submitted = async {
        let (name, request) = parse_call(&app.server, &caller, headers, body).await?;
        jobs::submit(&app.server, caller.clone(), name, request).await
    };
    match submitted.await {
        Ok(ticket) => (
            StatusCode::ACCEPTED,
            [(LOCATION, format!("/jobs/{}", ticket.job_id))],
            json_response(&ticket),
        )
            .into_response(),
        Err(refusal) => result_response(&app.server.refuse(caller, refusal).await),
    }
}

pub async fn state(
    app: State,
    Extension(caller): Extension<Caller>,
    Extension(memory): Extension<Reservation>,
    Path(id): Path<String>,
) -> Result<Response, ErrorResponse> {
    let read = || jobs::state(&app.server, caller.clone(), id.clone());
    let state = read_stored(&memory, read, |state| match state {
        Ok(JobState::Ended { result, .. }) => for_answer(result),
        _ => 0,
    });
    let state = state.await?;
    let status = if matches!(state, JobState::Pending(_)) {
        StatusCode::ACCEPTED
    } else {
        StatusCode::OK
    };
    Ok((status, json_response(&state)).into_response())
}
