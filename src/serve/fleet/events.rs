//! The audit log's records, as a stream of bounded length that any program can follow.

use std::sync::Arc;
use std::time::Duration;

use redis::streams::{StreamRangeReply, StreamReadReply};
use redis::{cmd, pipe};

use super::{BLOCK, Redis, Trouble};
use crate::base::json;
use crate::policy::access::Caller;
use crate::result::Failure;
use crate::serve::Gateway;
use crate::serve::event::Event;
use crate::store::{Cursor, Filter};

const STREAM: &str = "sandbox:events";
/// The [`Cursor`] up to which the stream has the store's records.
const RELAYED: &str = "sandbox:relayed";
const BATCH: u32 = 1000;
const PAUSE: Duration = Duration::from_millis(100);

/// Copies new records to the stream, for as long as the server runs. Every node tries, and one wins each batch.
pub async fn relay(gateway: Arc<Gateway>, mut start: Cursor) {
    let Some(redis) = gateway.redis.as_ref().map(Redis::apart) else {
        return;
    };
    let mut trouble = Trouble::default();
    while gateway
        .abort
        .run_until_cancelled(tokio::time::sleep(PAUSE))
        .await
        .is_some()
    {
        trouble.note(
            &gateway.log,
            "relay",
            relay_batch(&gateway, &redis, &mut start).await,
        );
    }
}

/// `known` is where this node last saw the stream to be, for when Redis has forgotten.
async fn relay_batch(
    gateway: &Arc<Gateway>,
    redis: &Redis,
    known: &mut Cursor,
) -> Result<(), Failure> {
    let store = &gateway.reader;
    let key = if store.is_shared() {
        RELAYED.into()
    } else {
        format!(
            "{RELAYED}:{}:{store}",
            nix::sys::utsname::uname().map_or_else(
                |_| String::new(),
                |host| host.nodename().to_string_lossy().into()
            )
        )
    };
    let mut connection = redis.connect().await?;
    let (relayed,): (Option<String>,) = pipe()
        .cmd("WATCH")
        .arg(&key)
        .ignore()
        .get(&key)
        .query_async(&mut connection)
        .await
        .map_err(|error| redis.failed(&error))?;
    let stored = relayed.and_then(|cursor| serde_json::from_str::<Cursor>(&cursor).ok());
    *known = stored.clone().unwrap_or(known.clone());
    let mut cursor = known.clone();
    let read = gateway.look(Caller::ourselves(), move |session| {
        let news = session.store.read(|tx| {
            tx.news(
                &mut cursor,
                &Filter {
                    limit: Some(BATCH),
                    ..Filter::default()
                },
            )
        })?;
        Ok((news, cursor))
    });
    let ((news, cursor), most) = (
        read.await?,
        gateway.supervisor.host.config()?.serve.event_backlog,
    );
    if stored.as_ref() == Some(&cursor) {
        return redis.ask(&cmd("UNWATCH")).await;
    }
    let mut batch = pipe();
    batch.atomic().set(&key, json::to_string(&cursor));
    for event in news.iter().map(Event::of) {
        let fields = [
            ("kind", event.record.kind.name()),
            ("record", json::to_string(&event)),
        ];
        batch
            .cmd("XADD")
            .arg(STREAM)
            .arg("MAXLEN")
            .arg(most.get())
            .arg("*")
            .arg(&fields);
    }
    batch
        .query_async::<redis::Value>(&mut connection)
        .await
        .map(drop)
        .map_err(|error| redis.failed(&error))
}

/// Reads the stream for one client.
pub struct Follower {
    redis: Redis,
    seen: String,
}

impl Follower {
    /// From after the entry `seen`, or else from now.
    pub async fn new(redis: &Redis, seen: Option<&str>) -> Result<Self, Failure> {
        let is_id = |id: &&str| {
            id.split_once('-').is_some_and(|(time, count)| {
                time.parse::<u64>().is_ok() && count.parse::<u64>().is_ok()
            })
        };
        let last: StreamRangeReply = redis
            .ask(cmd("XREVRANGE").arg(&[STREAM, "+", "-", "COUNT", "1"]))
            .await?;
        let seen = seen
            .filter(is_id)
            .or(last.ids.first().map(|entry| entry.id.as_str()))
            .unwrap_or("0-0");
        Ok(Self {
            redis: redis.apart(),
            seen: seen.into(),
        })
    }

    /// Each with its id. It waits a little if there is none.
    pub async fn next(&mut self) -> Result<Vec<(String, Event)>, Failure> {
        let read: Option<StreamReadReply> = self
            .redis
            .ask(
                cmd("XREAD")
                    .arg("COUNT")
                    .arg(BATCH)
                    .arg("BLOCK")
                    .arg(BLOCK)
                    .arg(&["STREAMS", STREAM, &self.seen]),
            )
            .await?;
        let entries = Vec::from_iter(
            read.into_iter()
                .flat_map(|read| read.keys)
                .flat_map(|stream| stream.ids),
        );
        self.seen = entries
            .last()
            .map_or(self.seen.clone(), |entry| entry.id.clone());
        Ok(entries
            .into_iter()
            .filter_map(|entry| {
                Some((
                    entry.id.clone(),
                    Event::read(&entry.get::<String>("record")?)?,
                ))
            })
            .collect())
    }
}
