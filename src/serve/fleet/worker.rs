//! `sandbox worker`: takes new jobs through a consumer group, and takes over those that another worker has abandoned.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use redis::cmd;
use redis::streams::{StreamAutoClaimReply, StreamId, StreamRangeReply, StreamReadReply};
use tokio::sync::Semaphore;
use tokio::time::sleep;
use tokio_util::task::TaskTracker;
use tracing::info;

use super::connection::{BLOCK_MS, Redis};
use crate::base::clock;
use crate::base::sync::lock;
use crate::policy::access::Caller;
use crate::result::Failure;
use crate::serve::error_log::ErrorLog;
use crate::serve::jobs::attempt;
use crate::serve::server::Server;

/// The queue. Each entry has a job's `id`, and stays until that job has ended.
const STREAM: &str = "sandbox:jobs";
const GROUP: &str = "workers";
/// An entry that no worker has touched for this long is taken over. If its worker is still alive, the job's claim
/// keeps it from running twice.
const ABANDONED_AFTER: Duration = Duration::from_secs(5);
/// How often a worker touches its entries, and scans for abandoned ones.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// How often a worker compares the queue with the store.
const RESTORE_INTERVAL: Duration = Duration::from_secs(10);

/// What a worker remembers from one poll of the queue to the next.
#[derive(Default)]
struct PollState {
    /// When the worker last scanned for abandoned entries.
    last_scan: Option<Instant>,
    /// Where that scan continues. `None` once it has reached the end.
    scan_cursor: Option<String>,
    /// During a scan, whether the last entry taken was a new one.
    took_new: bool,
    last_restore: Option<Instant>,
}

struct Worker {
    server: Arc<Server>,
    /// The name in the consumer group. Only its idle time shows that an entry is abandoned, so all of a node's workers
    /// can share one name, and a dead worker leaves no name behind.
    name: String,
    /// The ids of the entries that this worker is working on.
    held: Mutex<BTreeSet<String>>,
}

pub async fn enqueue(redis: &Redis, id: &str) -> Result<(), Failure> {
    let added = redis
        .query::<String>(cmd("XADD").arg(&[STREAM, "*", "id", id]))
        .await;
    added.map(drop)
}

/// Returns when a signal has come and the running jobs have ended.
pub async fn work(server: Arc<Server>, max_jobs: usize) -> Result<(), Failure> {
    let reader = server.required_redis()?.separate_connection();
    let name = format!("worker:{}", server.database.node());
    info!(event = "working", "taking up to {max_jobs} jobs at once");
    let worker = Arc::new(Worker {
        server: Arc::clone(&server),
        name,
        held: Mutex::default(),
    });
    tokio::spawn(Arc::clone(&worker).send_heartbeats());
    let permits = Arc::new(Semaphore::new(max_jobs));
    let tasks = TaskTracker::new();
    let mut errors = ErrorLog::new("queue", None);
    let mut state = PollState::default();
    while let Some(Ok(permit)) = server
        .closing
        .run_until_cancelled(Arc::clone(&permits).acquire_owned())
        .await
    {
        match worker.next_entry(&reader, &mut state).await {
            Ok(entry) => {
                if let Some(entry) = entry {
                    let job = Arc::clone(&worker).run(entry);
                    tasks.spawn(async move {
                        job.await;
                        drop(permit);
                    });
                }
                errors.succeeded();
            }
            Err(failure) => {
                state = PollState::default();
                sleep(HEARTBEAT / 4).await;
                errors.failed(failure.message);
            }
        }
    }
    tasks.close();
    server
        .drain(async { _ = tokio::time::timeout(HEARTBEAT, tasks.wait()).await })
        .await;
    Ok(())
}

impl Worker {
    /// Abandoned entries and new ones take turns, so that jobs that wait for a busy skill hold up no others.
    async fn next_entry(
        &self,
        redis: &Redis,
        state: &mut PollState,
    ) -> Result<Option<StreamId>, Failure> {
        if state.last_scan.is_none() {
            // The group reads from the stream's start, because jobs may have come before any worker. The usual error is
            // that the group exists already.
            let _ = redis
                .query::<()>(cmd("XGROUP").arg(&["CREATE", STREAM, GROUP, "0", "MKSTREAM"]))
                .await;
        }
        if is_due(state.last_restore, RESTORE_INTERVAL) {
            self.restore(redis).await?;
            state.last_restore = Some(Instant::now());
        }
        if state.scan_cursor.is_some() {
            if !std::mem::take(&mut state.took_new)
                && let Some(entry) = self.read_new(redis, None).await?
            {
                state.took_new = true;
                return Ok(Some(entry));
            }
        } else if !is_due(state.last_scan, HEARTBEAT) {
            return self.read_new(redis, Some(BLOCK_MS)).await;
        }
        let mut found: StreamAutoClaimReply = redis
            .query(
                cmd("XAUTOCLAIM")
                    .arg(&[STREAM, GROUP, &self.name])
                    .arg(ABANDONED_AFTER.as_millis() as u64)
                    .arg(&[state.scan_cursor.as_deref().unwrap_or("0-0"), "COUNT", "1"]),
            )
            .await?;
        state.scan_cursor = Some(found.next_stream_id).filter(|next| next != "0-0");
        state.last_scan = Some(Instant::now());
        Ok(found.claimed.pop())
    }

    /// An entry that no worker has had yet. Waits up to `block` milliseconds for one.
    async fn read_new(
        &self,
        redis: &Redis,
        block: Option<u32>,
    ) -> Result<Option<StreamId>, Failure> {
        let read: Option<StreamReadReply> = redis
            .query(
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

    /// Queues the open jobs that Redis has lost, or never got.
    async fn restore(&self, redis: &Redis) -> Result<(), Failure> {
        let submitted_before = clock::now() - clock::millis(HEARTBEAT);
        let queue: StreamRangeReply = redis.query(cmd("XRANGE").arg(&[STREAM, "-", "+"])).await?;
        let queued = BTreeSet::from_iter(
            queue
                .ids
                .iter()
                .filter_map(|entry| entry.get::<String>("id")),
        );
        let open = self
            .server
            .with_session(Caller::ourselves(), move |session| {
                session.store.read(|tx| tx.open_jobs(submitted_before))
            });
        for id in open.await?.iter().filter(|id| !queued.contains(*id)) {
            // A Redis that is full must not keep this worker from emptying it.
            let _ = enqueue(redis, id).await;
        }
        Ok(())
    }

    /// Makes the job's call once. If that does not end the job, the entry is left to be taken over.
    async fn run(self: Arc<Self>, entry: StreamId) {
        let server = &self.server;
        let id = entry.get::<String>("id").unwrap_or_default();
        lock(&self.held).insert(entry.id.clone());
        let has_ended = attempt(server, &id).await;
        // If removing its entry fails, the worker that takes it over finds nothing to do.
        if has_ended && let Ok(redis) = server.required_redis() {
            for command in [
                cmd("XDEL").arg(&[STREAM, &entry.id]),
                cmd("XACK").arg(&[STREAM, GROUP, &entry.id]),
            ] {
                let _ = redis.query::<u64>(command).await;
            }
        }
        lock(&self.held).remove(&entry.id);
    }

    /// Touches this worker's entries, so that they do not look abandoned.
    async fn send_heartbeats(self: Arc<Self>) {
        loop {
            sleep(HEARTBEAT).await;
            let held = Vec::from_iter(lock(&self.held).clone());
            if !held.is_empty()
                && let Ok(redis) = self.server.required_redis()
            {
                let _ = redis
                    .query::<redis::Value>(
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
