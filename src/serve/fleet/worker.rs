//! `sandbox worker`: takes jobs through a consumer group, and those that another worker has left.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use redis::cmd;
use redis::streams::{StreamAutoClaimReply, StreamId, StreamRangeReply, StreamReadReply};
use serde_json::json;
use tokio::sync::Semaphore;
use tokio::time::sleep;
use tokio_util::task::TaskTracker;

use super::jobs::STREAM;
use super::{BLOCK, Redis, Trouble};
use crate::base::clock;
use crate::base::sync::lock;
use crate::pipeline::{Request, job};
use crate::policy::access::Caller;
use crate::result::Failure;
use crate::serve::Gateway;

const GROUP: &str = "workers";
/// An entry that no worker has touched for this long is taken over. If its worker lives after all, the job's claim
/// keeps it from running twice.
const ABANDONED: Duration = Duration::from_secs(5);
/// How often a worker touches its entries, and looks for others'.
const BEAT: Duration = Duration::from_secs(1);
/// How often it compares the queue with the store.
const RESTORE: Duration = Duration::from_secs(10);

/// How far a worker is with its chores.
#[derive(Default)]
struct Round {
    /// When it last looked for abandoned entries.
    looked: Option<Instant>,
    /// Where that look goes on, unless it has come to the end.
    from: Option<String>,
    took_new: bool,
    restored: Option<Instant>,
}

struct Worker {
    gateway: Arc<Gateway>,
    /// Entries are told apart by their idle time, so a node's workers can share one, and a dead one leaves no name behind.
    name: String,
    /// The entries that it is working on.
    held: Mutex<BTreeSet<String>>,
}

/// Returns when a signal has come and its jobs have ended.
pub async fn work(gateway: Arc<Gateway>, at_once: usize) -> Result<(), Failure> {
    let reader = gateway.redis()?.apart();
    let name = format!("worker:{}", gateway.reader.node());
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
    let room = Arc::new(Semaphore::new(at_once));
    let tasks = TaskTracker::new();
    let mut trouble = Trouble::default();
    let mut round = Round::default();
    while let Some(Ok(place)) = gateway
        .closing
        .run_until_cancelled(Arc::clone(&room).acquire_owned())
        .await
    {
        let taken = worker.take(&reader, &mut round).await.map(|entry| {
            entry.into_iter().zip([place]).for_each(|(entry, place)| {
                let run = Arc::clone(&worker).run(entry);
                tasks.spawn(async { (run.await, drop(place)) });
            })
        });
        if taken.is_err() {
            round = Round::default();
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
    /// Old entries and new ones take turns, so that jobs that wait for a busy skill hold up no others.
    async fn take(&self, redis: &Redis, round: &mut Round) -> Result<Option<StreamId>, Failure> {
        if round.looked.is_none() {
            // From its start, as jobs may have come before any worker. The usual error is that it is there already.
            let _ = redis
                .ask::<()>(cmd("XGROUP").arg(&["CREATE", STREAM, GROUP, "0", "MKSTREAM"]))
                .await;
        }
        if is_due(round.restored, RESTORE) {
            self.restore(redis).await?;
            round.restored = Some(Instant::now());
        }
        if round.from.is_some() {
            if !std::mem::take(&mut round.took_new)
                && let Some(entry) = self.read(redis, None).await?
            {
                round.took_new = true;
                return Ok(Some(entry));
            }
        } else if !is_due(round.looked, BEAT) {
            return self.read(redis, Some(BLOCK)).await;
        }
        let mut found: StreamAutoClaimReply = redis
            .ask(
                cmd("XAUTOCLAIM")
                    .arg(&[STREAM, GROUP, &self.name])
                    .arg(ABANDONED.as_millis() as u64)
                    .arg(&[round.from.as_deref().unwrap_or("0-0"), "COUNT", "1"]),
            )
            .await?;
        round.from = Some(found.next_stream_id).filter(|next| next != "0-0");
        round.looked = Some(Instant::now());
        Ok(found.claimed.pop())
    }

    /// An entry that no worker has had. It waits for one for `block` milliseconds.
    async fn read(&self, redis: &Redis, block: Option<u32>) -> Result<Option<StreamId>, Failure> {
        let read: Option<StreamReadReply> = redis
            .ask(
                cmd("XREADGROUP")
                    .arg(&["GROUP", GROUP, &self.name, "COUNT", "1"])
                    .arg(block.map(|block| ("BLOCK", block)))
                    .arg(&["STREAMS", STREAM, ">"]),
            )
            .await?;
        Ok(read
            .into_iter()
            .flat_map(|read| read.keys)
            .flat_map(|stream| stream.ids)
            .next())
    }

    /// Puts back the jobs that Redis has lost, or never got.
    async fn restore(&self, redis: &Redis) -> Result<(), Failure> {
        let waited = clock::now() - clock::millis(BEAT);
        let queue: StreamRangeReply = redis.ask(cmd("XRANGE").arg(&[STREAM, "-", "+"])).await?;
        let queued = BTreeSet::from_iter(
            queue
                .ids
                .iter()
                .filter_map(|entry| entry.get::<String>("id")),
        );
        let open = self.gateway.look(Caller::ourselves(), move |session| {
            session.store.read(|tx| tx.open_jobs(waited))
        });
        for id in open.await?.iter().filter(|id| !queued.contains(*id)) {
            // A Redis that is full must not keep this worker from emptying it.
            let _ = redis.enqueue(id).await;
        }
        Ok(())
    }

    /// Makes its call once. If that does not end the job, the entry is left to be taken over.
    async fn run(self: Arc<Self>, entry: StreamId) {
        let gateway = &self.gateway;
        let id = entry.get::<String>("id").unwrap_or_default();
        lock(&self.held).insert(entry.id.clone());
        let mut open = self.open(&id).await;
        if let Some(Some((name, request))) = open {
            gateway.call(name, request, &gateway.abort).await;
            open = self.open(&id).await;
        }
        // If this is lost, whoever takes the entry over finds that there is nothing to do.
        if let (Some(None), Ok(redis)) = (open, gateway.redis()) {
            for command in [
                cmd("XDEL").arg(&[STREAM, &entry.id]),
                cmd("XACK").arg(&[STREAM, GROUP, &entry.id]),
            ] {
                let _ = redis.ask::<u64>(command).await;
            }
        }
        lock(&self.held).remove(&entry.id);
    }

    /// As `job::open`, once the store answers. `None` if the worker is ending first.
    async fn open(&self, id: &str) -> Option<Option<(String, Request)>> {
        loop {
            let id = id.to_owned();
            let open = self.gateway.look(Caller::ourselves(), move |session| {
                session.store.read(|tx| job::open(tx, &id))
            });
            if let Ok(open) = open.await {
                return Some(open);
            }
            self.gateway
                .closing
                .run_until_cancelled(sleep(BEAT / 2))
                .await?;
        }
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

fn is_due(last: Option<Instant>, period: Duration) -> bool {
    last.is_none_or(|last| last.elapsed() >= period)
}
