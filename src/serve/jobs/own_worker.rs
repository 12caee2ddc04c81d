//! Without Redis, the store is the queue, and each server takes jobs from it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tokio::time::sleep;

use super::attempt::attempt;
use crate::serve::server::Server;

const MAX_JOBS: usize = 8;
/// How soon a job that did not end is tried again, and another server's job is found.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// Runs the store's open jobs, oldest first, until the server closes.
pub async fn work_without_redis(server: Arc<Server>) {
    #[cfg(feature = "redis")]
    if server.redis.is_some() {
        return;
    }
    let Ok(store) = server.supervisor.required_store() else {
        return;
    };
    let mut running = JoinSet::new();
    // When each job's last try ended. `None` while it runs.
    let mut tried = HashMap::<String, Option<Instant>>::new();
    loop {
        if running.len() < MAX_JOBS {
            let mut open = store
                .read(|tx| tx.open_jobs(i64::MAX))
                .await
                .unwrap_or_default();
            let is_due = |ended: Instant| ended.elapsed() >= RETRY_INTERVAL;
            open.retain(|id| tried.get(id).is_none_or(|ended| ended.is_some_and(is_due)));
            // Jobs that wait for a busy skill hold up no new one.
            open.sort_by_key(|id| tried.get(id).copied());
            tried.retain(|id, ended| !ended.is_some_and(is_due) || open.contains(id));
            for id in open.into_iter().take(MAX_JOBS - running.len()) {
                tried.insert(id.clone(), None);
                running.spawn(run(Arc::clone(&server), id));
            }
        }
        tokio::select! {
            biased;
            () = server.closing.cancelled() => return running.detach_all(),
            Some(Ok((id, has_ended))) = running.join_next() => {
                tried.remove(&id);
                if !has_ended {
                    tried.insert(id, Some(Instant::now()));
                }
            }
            () = server.job_added.notified() => {}
            () = sleep(RETRY_INTERVAL) => {}
        }
    }
}

/// Returns the job's id, and whether the job has ended. Its lock keeps other servers from waiting for its result.
async fn run(server: Arc<Server>, id: String) -> (String, bool) {
    let key = format!("job {id}");
    let lock = match server.supervisor.required_store() {
        Ok(store) => {
            store
                .on_writer(move |database| database.try_lock(&key))
                .await
        }
        Err(failure) => Err(failure),
    };
    let has_ended = matches!(lock, Ok(Some(_))) && attempt(&server, &id).await;
    (id, has_ended)
}
