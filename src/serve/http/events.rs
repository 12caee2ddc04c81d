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
use serde::Deserialize;

use super::{Door, Refusal, State, reply};
use crate::base::json;
use crate::pipeline::Authenticated;
use crate::policy::access::Caller;
use crate::result::{Code, Failure};
use crate::serve::Gateway;
use crate::serve::event::Event;
use crate::store::{Cursor, Filter, Kind};

const MAX_BATCH: u32 = 1000;
const POLL: Duration = Duration::from_millis(100);
/// A comment is sent after this long without an event, so that no proxy closes the stream.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Wanted {
    skill_id: Option<String>,
    limit: Option<u32>,
}

/// Where a client's events come from, and how far it has come.
enum Feed {
    Database(Cursor),
    #[cfg(feature = "redis")]
    Bus(Box<crate::serve::fleet::Follower>),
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
        ..own(&caller)
    };
    let calls = door.gateway.look(caller, move |session| {
        let mut events = Vec::new();
        session.store.read(|tx| {
            tx.audit(&filter, |entry| {
                events.extend(Event::of(&entry).shown_to(&session.caller));
                Ok(())
            })
        })?;
        Ok(reply(&events))
    });
    Ok(calls.await?)
}

pub async fn stream(door: State, headers: HeaderMap) -> Result<Response, Refusal> {
    let feed = Feed::new(
        &door.gateway,
        headers.get("last-event-id").and_then(|id| id.to_str().ok()),
    )
    .await?;
    let chunks = stream::unfold(
        (door.0, headers, feed, true),
        async |(door, headers, mut feed, is_first)| {
            let chunk = match is_first {
                true => ":\n\n".into(),
                false => door
                    .gateway
                    .closing
                    .run_until_cancelled(next(&door, &headers, &mut feed))
                    .await?
                    .ok()?,
            };
            Some((Ok::<_, Infallible>(chunk), (door, headers, feed, false)))
        },
    );
    Ok((
        [(CONTENT_TYPE, "text/event-stream")],
        Body::from_stream(chunks),
    )
        .into_response())
}

/// Waits for what comes next. A token that lapses meanwhile ends the stream.
async fn next(door: &Arc<Door>, headers: &HeaderMap, feed: &mut Feed) -> Result<String, Failure> {
    let began = Instant::now();
    while began.elapsed() < KEEP_ALIVE {
        let events = feed.next(&door.gateway).await?;
        let Authenticated { caller, outcome } = door.auth.identify(&door.gateway, headers).await;
        outcome?;
        let line = |(id, event): (String, Event)| {
            let event = event.shown_to(&caller)?;
            Some(format!(
                "id: {id}\nevent: {}\ndata: {}\n\n",
                event.record.kind.name(),
                json::to_string(&event)
            ))
        };
        match String::from_iter(events.into_iter().filter_map(line)) {
            lines if lines.is_empty() => tokio::time::sleep(POLL).await,
            lines => return Ok(lines),
        }
    }
    Ok(":\n\n".into())
}

impl Feed {
    /// From after the event `seen`, or else from now. The store's ids have a `seq` for each chain.
    async fn new(gateway: &Arc<Gateway>, seen: Option<&str>) -> Result<Self, Failure> {
        #[cfg(feature = "redis")]
        if let Some(redis) = &gateway.redis {
            return Ok(Self::Bus(
                crate::serve::fleet::Follower::new(redis, seen)
                    .await?
                    .into(),
            ));
        }
        let place = |one: &str| {
            let (chain, seq) = one.split_once('=').unwrap_or(("", one));
            Some((chain.into(), seq.parse().ok()?))
        };
        match seen.and_then(|seen| seen.split(',').map(place).collect()) {
            Some(cursor) => Ok(Self::Database(cursor)),
            None => gateway
                .look(Caller::ourselves(), |session| {
                    session.store.read(|tx| tx.ends())
                })
                .await
                .map(Self::Database),
        }
    }

    /// Each with its id.
    async fn next(&mut self, gateway: &Arc<Gateway>) -> Result<Vec<(String, Event)>, Failure> {
        match self {
            #[cfg(feature = "redis")]
            Self::Bus(follower) => follower.next().await,
            Self::Database(cursor) => {
                let mut moved = cursor.clone();
                let filter = Filter {
                    limit: Some(MAX_BATCH),
                    ..Filter::default()
                };
                let news = gateway
                    .look(Caller::ourselves(), move |session| {
                        session.store.read(|tx| tx.news(&mut moved, &filter))
                    })
                    .await?;
                let events = news.iter().map(|entry| {
                    cursor.insert(entry.chain.clone(), entry.seq);
                    let places = cursor.iter().map(|(chain, seq)| {
                        format!("{chain}{}{seq}", if chain.is_empty() { "" } else { "=" })
                    });
                    (Vec::from_iter(places).join(","), Event::of(entry))
                });
                Ok(events.collect())
            }
        }
    }
}

fn own(caller: &Caller) -> Filter {
    Filter {
        caller: (!caller.is_admin()).then(|| caller.name.clone()),
        ..Filter::default()
    }
}
