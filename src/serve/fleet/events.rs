//! The audit log's records, copied to a Redis stream of bounded length that any program can follow.

use std::sync::Arc;
use std::time::Duration;

use redis::streams::{StreamRangeReply, StreamReadReply};
use redis::{cmd, pipe};

use super::connection::{BLOCK_MS, Redis};
use crate::base::json;
use crate::policy::access::Caller;
use crate::result::Failure;
use crate::serve::error_log::ErrorLog;
use crate::serve::event::Event;
use crate::serve::server::Server;
use crate::store::{Cursor, Database, Filter};

const STREAM: &str = "sandbox:events";
/// The key that holds the [`Cursor`] up to which the stream has the store's records.
const CURSOR_KEY: &str = "sandbox:relayed";
const MAX_BATCH: u32 = 1000;
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Copies new records to the stream, for as long as the server runs. Every node tries, and one wins each batch.
pub async fn relay_events(server: Arc<Server>, mut last_cursor: Cursor) {
    let Some(redis) = server.redis.as_ref().map(Redis::separate_connection) else {
        return;
    };
    let mut errors = ErrorLog::new("relay", None);
    while server
        .abort
        .run_until_cancelled(tokio::time::sleep(POLL_INTERVAL))
        .await
        .is_some()
    {
        match relay_batch(&server, &redis, &mut last_cursor).await {
            Ok(()) => errors.succeeded(),
            Err(failure) => _ = errors.failed(failure.message),
        }
    }
}

/// Nodes that share a store share a cursor. A SQLite store has one of its own, named for its host and its path.
fn cursor_key(database: &Database) -> String {
    if database.is_shared() {
        return CURSOR_KEY.into();
    }
    let host = match nix::sys::utsname::uname() {
        Ok(system) => system.nodename().to_string_lossy().into(),
        Err(_) => String::new(),
    };
    format!("{CURSOR_KEY}:{host}:{database}")
}

/// `last_cursor` is the cursor that this node last saw in Redis. It is used if Redis has lost its own.
async fn relay_batch(
    server: &Arc<Server>,
    redis: &Redis,
    last_cursor: &mut Cursor,
) -> Result<(), Failure> {
    let key = cursor_key(&server.database);
    let mut connection = redis.connect().await?;
    let (relayed,): (Option<String>,) = pipe()
        .cmd("WATCH")
        .arg(&key)
        .ignore()
        .get(&key)
        .query_async(&mut connection)
        .await
        .map_err(|error| redis.disconnect(&error))?;
    let stored = relayed.and_then(|cursor| serde_json::from_str::<Cursor>(&cursor).ok());
    if let Some(stored) = &stored {
        last_cursor.clone_from(stored);
    }
    let mut cursor = last_cursor.clone();
    let read = server.with_session(Caller::ourselves(), move |session| {
        let filter = Filter {
            limit: Some(MAX_BATCH),
            ..Filter::default()
        };
        let entries = session
            .store
            .read(|tx| tx.entries_after(&mut cursor, &filter))?;
        Ok((Vec::from_iter(entries.iter().map(Event::of)), cursor))
    });
    let (events, cursor) = read.await?;
    let max_length = server.config()?.serve.event_backlog;
    if stored.as_ref() == Some(&cursor) {
        return redis.query(&cmd("UNWATCH")).await;
    }
    let mut batch = pipe();
    batch.atomic().set(&key, json::to_string(&cursor));
    for event in events {
        let fields = [
            ("kind", event.record.kind.name()),
            ("record", json::to_string(&event)),
        ];
        batch
            .cmd("XADD")
            .arg(STREAM)
            .arg("MAXLEN")
            .arg(max_length.get())
            .arg("*")
            .arg(&fields);
    }
    batch
        .query_async::<redis::Value>(&mut connection)
        .await
        .map(drop)
        .map_err(|error| redis.disconnect(&error))
}

/// Reads the stream for one client.
pub struct Subscription {
    redis: Redis,
    last_id: String,
}

impl Subscription {
    /// Starts after the entry `last_id`, or else from now.
    pub async fn new(redis: &Redis, last_id: Option<&str>) -> Result<Self, Failure> {
        let is_id = |id: &&str| {
            id.split_once('-').is_some_and(|(time, count)| {
                time.parse::<u64>().is_ok() && count.parse::<u64>().is_ok()
            })
        };
        let last: StreamRangeReply = redis
            .query(cmd("XREVRANGE").arg(&[STREAM, "+", "-", "COUNT", "1"]))
            .await?;
        let last_id = last_id
            .filter(is_id)
            .or(last.ids.first().map(|entry| entry.id.as_str()))
            .unwrap_or("0-0");
        Ok(Self {
            redis: redis.separate_connection(),
            last_id: last_id.into(),
        })
    }

    /// The events since the last time, each with its id. If there are none, it waits up to [`BLOCK_MS`] for one.
    pub async fn next(&mut self, batch: u32) -> Result<Vec<(String, Event)>, Failure> {
        let read: Option<StreamReadReply> = self
            .redis
            .query(
                cmd("XREAD")
                    .arg("COUNT")
                    .arg(batch)
                    .arg("BLOCK")
                    .arg(BLOCK_MS)
                    .arg(&["STREAMS", STREAM, &self.last_id]),
            )
            .await?;
        let entries = Vec::from_iter(
            read.into_iter()
                .flat_map(|read| read.keys)
                .flat_map(|stream| stream.ids),
        );
        if let Some(last) = entries.last() {
            self.last_id.clone_from(&last.id);
        }
        Ok(entries
            .into_iter()
            .filter_map(|entry| {
                Some((
                    entry.id.clone(),
                    Event::parse(&entry.get::<String>("record")?)?,
                ))
            })
            .collect())
    }
}
