//! `sandbox worker`: takes jobs through a consumer group, and those that another worker has left.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use redis::cmd;
use redis::streams::{StreamAutoClaimReply, StreamId, StreamReadReply};
use serde_json::json;
use tokio::sync::Semaphore;
use tokio::time::sleep;
use tokio_util::task::TaskTracker;

use super::jobs::STREAM;
use super::{BLOCK, Redis, Trouble};
use crate::access::Caller;
use crate::call::job;
use crate::clock;
use crate::failure::Failure;
use crate::serve::Gateway;
use crate::sync::lock;

const GROUP: &str = "workers";
/// An entry that no worker has touched for this long is taken over. If its worker lives after all, the job's claim
/// keeps it from running twice.
const ABANDONED: Duration = Duration::from_secs(5);
/// How often a worker touches its entries, and looks for others'.
const BEAT: Duration = Duration::from_secs(1);

struct Worker {
    gateway: Arc<Gateway>,
    /// Entries are told apart by their idle time, so a node's workers can share one, and a dead one leaves no name behind.
    name: String,
    /// The entries that it is working on.
    held: Mutex<BTreeSet<String>>,
}

/// Returns when a signal has come and its jobs have ended.
pub async fn work(gateway: Arc<Gateway>, at_once: usize) -> Result<(), Failure> {
    let (reader, name) = (
        gateway.redis()?.apart(),
        format!("worker:{}", gateway.reader.node()),
    );
    gateway.log.info(
        "working",
        &format!("taking up to {at_once} jobs at once"),
        json!({}),
    );
    let worker = Arc::new(Worker {
        gateway: Arc::clone(&gateway),
        name,
        held: Mutex::default(),
    });
    tokio::spawn(Arc::clone(&worker).touch());
    let (room, tasks, mut trouble, mut looked) = (
        Arc::new(Semaphore::new(at_once)),
        TaskTracker::new(),
        Trouble::default(),
        None,
    );
    while let Some(Ok(place)) = gateway
        .closing
        .run_until_cancelled(Arc::clone(&room).acquire_owned())
        .await
    {
        let taken = worker.take(&reader, &mut looked).await.map(|entry| {
            entry.into_iter().zip([place]).for_each(|(entry, place)| {
                let run = Arc::clone(&worker).run(entry);
                tasks.spawn(async { (run.await, drop(place)) });
            })
        });
        if taken.is_err() {
            looked = None;
            sleep(BEAT / 4).await;
        }
        trouble.note(&gateway.log, "queue", taken);
    }
    tasks.close();
    gateway.drain().await;
    let _ = tokio::time::timeout(BEAT, tasks.wait()).await;
    Ok(())
}

impl Worker {
    /// `looked` is when it last found nothing amiss in the queue.
    async fn take(
        &self,
        redis: &Redis,
        looked: &mut Option<Instant>,
    ) -> Result<Option<StreamId>, Failure> {
        if looked.is_none() {
            // From its start, as jobs may have come before any worker. The usual error is that it is there already.
            let _ = redis
                .ask::<()>(cmd("XGROUP").arg(&["CREATE", STREAM, GROUP, "0", "MKSTREAM"]))
                .await;
        }
        if looked.is_none_or(|looked| looked.elapsed() >= BEAT) {
            if let Some(entry) = self.reclaim(redis).await? {
                return Ok(Some(entry));
            }
            self.restore(redis).await?;
            *looked = Some(Instant::now());
        }
        let read: Option<StreamReadReply> = redis
            .ask(
                cmd("XREADGROUP")
                    .arg(&["GROUP", GROUP, &self.name, "COUNT", "1", "BLOCK"])
                    .arg(BLOCK)
                    .arg(&["STREAMS", STREAM, ">"]),
            )
            .await?;
        Ok(read
            .into_iter()
            .flat_map(|read| read.keys)
            .flat_map(|stream| stream.ids)
            .next())
    }

    async fn reclaim(&self, redis: &Redis) -> Result<Option<StreamId>, Failure> {
        let mut from = "0-0".to_owned();
        loop {
            let idle = ABANDONED.as_millis() as u64;
            let mut found: StreamAutoClaimReply = redis
                .ask(
                    cmd("XAUTOCLAIM")
                        .arg(&[STREAM, GROUP, &self.name])
                        .arg(idle)
                        .arg(&[&from, "COUNT", "1"]),
                )
                .await?;
            if !found.claimed.is_empty() || found.next_stream_id == "0-0" {
                return Ok(found.claimed.pop());
            }
            from = found.next_stream_id;
        }
    }

    /// If the queue is empty and the store has jobs that have waited, Redis has lost them.
    async fn restore(&self, redis: &Redis) -> Result<(), Failure> {
        if redis.ask::<u64>(cmd("XLEN").arg(STREAM)).await? > 0 {
            return Ok(());
        }
        let waited = clock::now() - clock::millis(BEAT);
        for id in self
            .gateway
            .look(Caller::ourselves(), move |desk| {
                desk.store.read(|tx| tx.open_jobs(waited))
            })
            .await?
        {
            redis.enqueue(&id).await?;
        }
        Ok(())
    }

    /// Until the job has ended, by this worker's call or another's.
    async fn run(self: Arc<Self>, entry: StreamId) {
        let (gateway, id, mut tries) = (
            &self.gateway,
            entry.get::<String>("id").unwrap_or_default(),
            0,
        );
        lock(&self.held).insert(entry.id.clone());
        loop {
            let wanted = id.clone();
            match (
                gateway
                    .look(Caller::ourselves(), move |desk| {
                        desk.store.read(|tx| job::open(tx, &wanted))
                    })
                    .await,
                gateway.redis(),
            ) {
                // If this is lost, whoever takes the entry over finds that there is nothing to do.
                (Ok(None), Ok(redis)) => {
                    for command in [
                        cmd("XDEL").arg(&[STREAM, &entry.id]),
                        cmd("XACK").arg(&[STREAM, GROUP, &entry.id]),
                    ] {
                        let _ = redis.ask::<u64>(command).await;
                    }
                    break;
                }
                _ if gateway.closing.is_cancelled() => break,
                (open, _) => {
                    sleep(BEAT / 10 * tries.min(20)).await;
                    if let Ok(Some((name, request))) = open {
                        gateway.call(name, request, &gateway.abort).await;
                    }
                }
            }
            tries += 1;
        }
        lock(&self.held).remove(&entry.id);
    }

    /// Keeps its entries from looking abandoned.
    async fn touch(self: Arc<Self>) {
        loop {
            sleep(BEAT).await;
            let held = Vec::from_iter(lock(&self.held).clone());
            if let (false, Ok(redis)) = (held.is_empty(), self.gateway.redis()) {
                let _ = redis
                    .ask::<redis::Value>(
                        cmd("XCLAIM")
                            .arg(&[STREAM, GROUP, &self.name, "0"])
                            .arg(held)
                            .arg("JUSTID"),
                    )
                    .await;
            }
        }
    }
}
