//! The routes that say how the server and its skills are doing.

use std::sync::Arc;

use axum::Extension;
use axum::extract::Path;
use axum::response::{IntoResponse, Response};
use hyper::header::CONTENT_TYPE;
use schemars::JsonSchema;
use serde::Serialize;

use super::catalog::{hide_forbidden, parse_name};
use super::response::{ErrorResponse, json_response};
use super::state::State;
use crate::policy::access::Caller;
use crate::result::{Code, Health};
use crate::serve::telemetry::sla::Summary;

// Clients that are generated from the OpenAPI document use the schema's name.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Figures")]
pub struct SkillMetrics {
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

pub async fn metrics(
    app: State,
    Extension(caller): Extension<Caller>,
) -> Result<Response, ErrorResponse> {
    let load = caller
        .is_admin()
        .then(|| app.server.supervisor.limiter.load());
    let telemetry = Arc::clone(&app.server.telemetry);
    let text = app.server.with_session(caller, move |session| {
        let text = telemetry.metrics.encode(&session.list(true)?, load);
        text.map_err(|error| Code::INTERNAL.because(error.to_string()))
    });
    Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text.await?).into_response())
}

pub async fn skill_metrics(
    app: State,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<Response, ErrorResponse> {
    let name = parse_name(id)?;
    let telemetry = Arc::clone(&app.server.telemetry);
    let metrics = app.server.with_session(caller, move |session| {
        let listing = session.find(&name).map_err(hide_forbidden)?;
        let version = listing.version.to_string();
        Ok(SkillMetrics {
            summary: telemetry.slas.summary(&name.id, version.clone()),
            skill_id: listing.skill_id,
            version,
            health: listing.health,
        })
    });
    Ok(json_response(&metrics.await?))
}

/// This only reads, so it answers while a write waits for another process. It needs no token, so it names no cause.
pub async fn healthz(app: State) -> Result<Response, ErrorResponse> {
    let store = app.server.supervisor.required_store()?;
    let checked = store
        .on_reader(|database| database.check().and_then(|()| database.check_disk_space()))
        .await;
    checked
        .map_err(|_| Code::STORE_UNAVAILABLE.because("the server cannot use its state folder"))?;
    Ok(json_response(&Readiness { status: "ok" }))
}
