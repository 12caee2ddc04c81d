//! The audit log over HTTP: the recent calls, and a stream of whatever is recorded next.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Extension;
use axum::body::Body;
use axum::extract::Query;
use axum::extract::rejection::QueryRejection;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use hyper::header::{CONTENT_TYPE, HeaderMap};
use serde::Deserialize;

use super::response::{ErrorResponse, json_response};
use super::state::{AppState, State};
use crate::base::json;
use crate::pipeline::Authenticated;
use crate::policy::access::Caller;
use crate::result::{Code, Failure};
use crate::serve::event::Event;
#[cfg(feature = "redis")]
use crate::serve::fleet::Subscription;
use crate::serve::server::Server;
use crate::store::{Cursor, Database, Filter, Kind};

const MAX_CALLS: u32 = 1000;
/// A stream reads this many events at a time, and no more until its client has taken them.
const MAX_BATCH: u32 = 32;
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A comment is sent after this long without an event, so that no proxy closes the stream.
const KEEP_ALIVE: Duration = Duration::from_secs(15);
/// An empty comment, which clients ignore.
const COMMENT: &str = ":\n\n";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CallsQuery {
    skill_id: Option<String>,
    limit: Option<u32>,
}

/// Where a client's events come from, and how far the client has read.
enum Feed {
    Database(Cursor),
    #[cfg(feature = "redis")]
    Redis(Box<Subscription>),
}

pub async fn calls(
    app: State,
    Extension(caller): Extension<Caller>,
    query: Result<Query<CallsQuery>, QueryRejection>,
) -> Result<Response, ErrorResponse> {
    let Query(CallsQuery { skill_id, limit }) =
        query.map_err(|rejection| Code::BAD_REQUEST.because(rejection.body_text()))?;
    let filter = Filter {
        skill: skill_id,
        kind: Some(Kind::Call),
        limit: Some(limit.unwrap_or(100).min(MAX_CALLS)),
        caller: (!caller.is_admin()).then(|| caller.name.clone()),
        ..Filter::default()
    };
    let calls = app.server.with_session(caller, move |session| {
        let mut events = Vec::new();
        session.store.read(|tx| {
            tx.audit(&filter, |entry| {
                if let Some(event) = Event::of(&entry).shown_to(&session.caller) {
                    events.push(event);
                }
                Ok(())
            })
        })?;
        Ok(json_response(&events))
    });
    Ok(calls.await?)
}

pub async fn stream(app: State, headers: HeaderMap) -> Result<Response, ErrorResponse> {
    let feed = Feed::new(
        &app.server,
        headers.get("last-event-id").and_then(|id| id.to_str().ok()),
    )
    .await?;
    let events = stream::unfold((app.0, headers, feed), async |(app, headers, mut feed)| {
        let next = next_chunk(&app, &headers, &mut feed);
        let chunk = app.server.closing.run_until_cancelled(next).await?.ok()?;
        Some((chunk, (app, headers, feed)))
    });
    // A first chunk tells the client at once that the stream is open.
    let chunks = stream::iter([COMMENT.to_owned()])
        .chain(events)
        .map(Ok::<_, Infallible>);
    Ok((
        [(CONTENT_TYPE, "text/event-stream")],
        Body::from_stream(chunks),
    )
        .into_response())
}

/// Waits for the next events that the caller may see. The token is checked each time, so the stream ends if it expires
/// or is revoked.
async fn next_chunk(
    app: &Arc<AppState>,
    headers: &HeaderMap,
    feed: &mut Feed,
) -> Result<String, Failure> {
    let began = Instant::now();
    while began.elapsed() < KEEP_ALIVE {
        let events = feed.next(&app.server).await?;
        let Authenticated { caller, outcome } = app.auth.authenticate(&app.server, headers).await;
        outcome?;
        let line = |(id, event): (String, Event)| {
            let event = event.shown_to(&caller)?;
            Some(format!(
                "id: {id}\nevent: {}\ndata: {}\n\n",
                event.record.kind.name(),
                json::to_string(&event)
            ))
        };
        let is_behind = events.len() >= MAX_BATCH as usize;
        let lines = String::from_iter(events.into_iter().filter_map(line));
        if !lines.is_empty() {
            return Ok(lines);
        }
        if !is_behind {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
    Ok(COMMENT.into())
}

impl Feed {
    /// Starts after the event `last_id`, or else from now.
    async fn new(server: &Arc<Server>, last_id: Option<&str>) -> Result<Self, Failure> {
        #[cfg(feature = "redis")]
        if let Some(redis) = &server.redis {
            return Ok(Self::Redis(Subscription::new(redis, last_id).await?.into()));
        }
        match last_id.and_then(parse_event_id) {
            Some(cursor) => Ok(Self::Database(cursor)),
            None => server
                .with_session(Caller::ourselves(), |session| {
                    session.store.read(|tx| tx.chain_ends())
                })
                .await
                .map(Self::Database),
        }
    }

    /// The events since the last time, each with its id.
    async fn next(&mut self, server: &Arc<Server>) -> Result<Vec<(String, Event)>, Failure> {
        match self {
            #[cfg(feature = "redis")]
            Self::Redis(subscription) => subscription.next(MAX_BATCH).await,
            Self::Database(cursor) => {
                let start = cursor.clone();
                let read = server.with_session(Caller::ourselves(), move |session| {
                    read_events(session.store, start)
                });
                let (events, end) = read.await?;
                *cursor = end;
                Ok(events)
            }
        }
    }
}

/// The events after `cursor`, each with its id, and the cursor after the last of them.
fn read_events(
    database: &Database,
    mut cursor: Cursor,
) -> Result<(Vec<(String, Event)>, Cursor), Failure> {
    let filter = Filter {
        limit: Some(MAX_BATCH),
        ..Filter::default()
    };
    let mut events = Vec::new();
    // This also moves back a position that is past the end of its chain, as after the store was restored.
    let mut end = cursor.clone();
    for entry in database.read(|tx| tx.entries_after(&mut end, &filter))? {
        cursor.insert(entry.chain.clone(), entry.seq);
        events.push((event_id(&cursor), Event::of(&entry)));
    }
    Ok((events, end))
}

/// `CHAIN=SEQ` for each audit chain, between commas. The chain with no name has just its `SEQ`.
fn event_id(cursor: &Cursor) -> String {
    let positions = cursor.iter().map(|(chain, seq)| {
        if chain.is_empty() {
            seq.to_string()
        } else {
            format!("{chain}={seq}")
        }
    });
    Vec::from_iter(positions).join(",")
}

fn parse_event_id(id: &str) -> Option<Cursor> {
    let parse = |position: &str| {
        let (chain, seq) = position.split_once('=').unwrap_or(("", position));
        Some((chain.into(), seq.parse().ok()?))
    };
    id.split(',').map(parse).collect()
}
