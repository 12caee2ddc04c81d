//! The routes that say what there is, and how it is doing.

use axum::Extension;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query};
use axum::response::{IntoResponse, Response};
use hyper::header::{CONTENT_TYPE, HeaderMap};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Refusal, State, reply};
use crate::base::id::SkillName;
use crate::pipeline::dispatch::trace_parent;
use crate::policy::access::Caller;
use crate::result::{Code, Failure, Health};
use crate::serve::telemetry::sla::Summary;

#[derive(Serialize, JsonSchema)]
pub struct Figures {
    skill_id: String,
    version: String,
    health: Health,
    #[serde(flatten)]
    summary: Summary,
}

#[derive(Serialize, JsonSchema)]
pub struct Readiness {
    status: &'static str,
}

pub async fn skills(
    door: State,
    Extension(caller): Extension<Caller>,
) -> Result<Response, Refusal> {
    Ok(door
        .gateway
        .look(caller, |session| Ok(reply(&session.list(false)?)))
        .await?)
}

pub async fn skill(
    door: State,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<Response, Refusal> {
    Ok(door
        .gateway
        .look(caller, |session| {
            Ok(reply(&session.details(&name(id)?).map_err(unseen)?))
        })
        .await?)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Wanted {
    q: String,
    top: Option<usize>,
}

pub async fn search(
    door: State,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    wanted: Result<Query<Wanted>, QueryRejection>,
) -> Result<Response, Refusal> {
    let Query(Wanted { q, top }) =
        wanted.map_err(|rejection| Code::BAD_REQUEST.because(rejection.body_text()))?;
    let parent = headers
        .get("traceparent")
        .and_then(|header| trace_parent(header.to_str().ok()?));
    let found = door.gateway.search(caller, q, top, parent).await?;
    Ok(([("x-search-ranking", found.ranking)], reply(&found.hits)).into_response())
}

pub async fn figures(
    door: State,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<Response, Refusal> {
    let name = name(id)?;
    let slas = &door.gateway.watch.slas;
    let id = name.id.clone();
    let listing = door
        .gateway
        .look(caller, move |session| session.find(&name).map_err(unseen))
        .await?;
    let version = listing.version.to_string();
    Ok(reply(&Figures {
        summary: slas.summary(&id, version.clone()),
        skill_id: listing.skill_id,
        version,
        health: listing.health,
    }))
}

pub async fn metrics(
    door: State,
    Extension(caller): Extension<Caller>,
) -> Result<Response, Refusal> {
    let load = caller
        .is_admin()
        .then(|| door.gateway.supervisor.limiter.load());
    let skills = door
        .gateway
        .look(caller, |session| session.list(true))
        .await?;
    let text = door
        .gateway
        .watch
        .metrics
        .text(&skills, load)
        .map_err(|error| Code::INTERNAL.because(error.to_string()))?;
    Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response())
}

/// Anybody may ask, so the answer names no cause.
pub async fn healthz(door: State) -> Result<Response, Refusal> {
    let store = door.gateway.supervisor.required_store()?;
    let checked = store
        .on_reader(|database| database.check().and_then(|()| database.check_room()))
        .await;
    checked
        .map_err(|_| Code::STORE_UNAVAILABLE.because("the server cannot use its state folder"))?;
    Ok(reply(&Readiness { status: "ok" }))
}

fn name(id: String) -> Result<SkillName, Failure> {
    id.try_into()
        .map_err(|reason: String| Code::SKILL_NOT_FOUND.because(reason))
}

/// A skill that is not for this caller looks like one that is not there.
fn unseen(failure: Failure) -> Failure {
    if failure.is(Code::PERMISSION_DENIED) || failure.is(Code::SKILL_NOT_FOUND) {
        return Code::SKILL_NOT_FOUND
            .because("there is no such skill")
            .suggest("/skills lists them.");
    }
    failure
}
