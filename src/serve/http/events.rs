//! The audit log over HTTP: the recent calls, and a stream of whatever is recorded next.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Extension;
use axum::body::Body;
use axum::extract::Query;
use axum::extract::rejection::QueryRejection;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use hyper::header::{CONTENT_TYPE, HeaderMap};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Door, Refusal, State, reply};
use crate::access::Caller;
use crate::admin::Desk;
use crate::failure::{Code, Failure};
use crate::json;
use crate::store::{Filter, Kind, Record, Tx};

const MAX_BATCH: u32 = 1000;
const POLL: Duration = Duration::from_millis(100);
/// A comment is sent after this long without an event, so that no proxy closes the stream.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// A record of the audit log.
#[derive(Serialize, JsonSchema)]
pub struct Event {
    #[serde(flatten)]
    record: Record,
    /// What the call's last attempt was refused.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    denied: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Wanted {
    skill_id: Option<String>,
    limit: Option<u32>,
}

pub async fn calls(
    door: State,
    Extension(caller): Extension<Caller>,
    wanted: Result<Query<Wanted>, QueryRejection>,
) -> Result<Response, Refusal> {
    let Query(Wanted { skill_id, limit }) =
        wanted.map_err(|rejection| Code::BAD_REQUEST.because(rejection.body_text()))?;
    let filter = Filter {
        skill: skill_id,
        kind: Some(Kind::Call),
        limit: Some(limit.unwrap_or(100).min(MAX_BATCH)),
        ..Filter::default()
    };
    Ok(reply(
        &door
            .gateway
            .look(caller, |desk| {
                desk.store.read(|tx| events(desk, tx, filter))
            })
            .await?,
    ))
}

pub async fn stream(
    door: State,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
) -> Result<Response, Refusal> {
    let seen = match headers
        .get("last-event-id")
        .and_then(|id| id.to_str().ok()?.parse().ok())
    {
        Some(seen) => seen,
        None => {
            door.gateway
                .look(caller, |desk| desk.store.read(|tx| tx.last_seq()))
                .await?
        }
    };
    let chunks = stream::unfold(
        (door.0, headers, seen, true),
        async |(door, headers, mut seen, is_first)| {
            let chunk = match is_first {
                true => ":\n\n".into(),
                false => door
                    .gateway
                    .closing
                    .run_until_cancelled(next(&door, &headers, &mut seen))
                    .await?
                    .ok()?,
            };
            Some((Ok::<_, Infallible>(chunk), (door, headers, seen, false)))
        },
    );
    Ok((
        [(CONTENT_TYPE, "text/event-stream")],
        Body::from_stream(chunks),
    )
        .into_response())
}

/// Waits for what comes after `seen`. A token that lapses meanwhile ends the stream.
async fn next(door: &Arc<Door>, headers: &HeaderMap, seen: &mut i64) -> Result<String, Failure> {
    let began = Instant::now();
    while began.elapsed() < KEEP_ALIVE {
        let (mut caller, filter) = (
            Caller::unknown(),
            Filter {
                after: Some(*seen),
                limit: Some(MAX_BATCH),
                ..Filter::default()
            },
        );
        door.auth
            .identify(&door.gateway, headers, &mut caller)
            .await?;
        let (batch, last) = door
            .gateway
            .look(caller, |desk| {
                desk.store
                    .read(|tx| Ok((events(desk, tx, filter)?, tx.last_seq()?)))
            })
            .await?;
        *seen = batch
            .get(MAX_BATCH as usize - 1)
            .map_or(last, |event| event.record.seq);
        if !batch.is_empty() {
            let line = |event: &Event| {
                format!(
                    "id: {}\nevent: {}\ndata: {}\n\n",
                    event.record.seq,
                    event.record.kind.name(),
                    json::to_string(event)
                )
            };
            return Ok(batch.iter().map(line).collect());
        }
        tokio::time::sleep(POLL).await;
    }
    Ok(":\n\n".into())
}

fn events(desk: &Desk, tx: &Tx, filter: Filter) -> Result<Vec<Event>, Failure> {
    let (is_admin, mut events) = (desk.caller.is_admin(), Vec::new());
    tx.audit(
        &Filter {
            caller: (!is_admin).then(|| desk.caller.name.clone()),
            ..filter
        },
        |entry| {
            // An alert has the hashes of others' inputs.
            let record = if is_admin {
                entry.record()
            } else {
                Record {
                    alert: None,
                    path: None,
                    ..entry.record()
                }
            };
            events.push(Event {
                record,
                denied: entry
                    .attempts()
                    .pop()
                    .map(|last| last.denied)
                    .unwrap_or_default(),
            });
            Ok(())
        },
    )?;
    Ok(events)
}
