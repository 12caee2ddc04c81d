//! The routes that list, describe and search the skills.

use axum::Extension;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query};
use axum::response::{IntoResponse, Response};
use hyper::HeaderMap;
use serde::Deserialize;

use super::response::{ErrorResponse, json_response};
use super::state::State;
use crate::base::id::SkillName;
use crate::pipeline::dispatch::trace_parent;
use crate::policy::access::Caller;
use crate::result::{Code, Failure};
use crate::serve::search;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SearchQuery {
    q: String,
    top: Option<usize>,
}

pub async fn skills(
    app: State,
    Extension(caller): Extension<Caller>,
) -> Result<Response, ErrorResponse> {
    let response = app
        .server
        .with_session(caller, |session| Ok(json_response(&session.list(false)?)));
    Ok(response.await?)
}

pub async fn skill(
    app: State,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<Response, ErrorResponse> {
    let name = parse_name(id)?;
    let response = app.server.with_session(caller, move |session| {
        let details = session.details(&name).map_err(hide_forbidden)?;
        Ok(json_response(&details))
    });
    Ok(response.await?)
}

pub async fn search(
    app: State,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    query: Result<Query<SearchQuery>, QueryRejection>,
) -> Result<Response, ErrorResponse> {
    let Query(SearchQuery { q, top }) =
        query.map_err(|rejection| Code::BAD_REQUEST.because(rejection.body_text()))?;
    let parent = headers
        .get("traceparent")
        .and_then(|header| trace_parent(header.to_str().ok()?));
    let found = search::search(&app.server, caller, q, top, parent).await?;
    Ok((
        [("x-search-ranking", found.ranking)],
        json_response(&found.hits),
    )
        .into_response())
}

pub fn parse_name(id: String) -> Result<SkillName, Failure> {
    id.try_into()
        .map_err(|reason: String| Code::SKILL_NOT_FOUND.because(reason))
}

/// Makes a skill that the caller may not call look like one that does not exist.
pub fn hide_forbidden(failure: Failure) -> Failure {
    if failure.is(Code::PERMISSION_DENIED) || failure.is(Code::SKILL_NOT_FOUND) {
        return Code::SKILL_NOT_FOUND
            .because("there is no such skill")
            .suggest("/skills lists them.");
    }
    failure
}
