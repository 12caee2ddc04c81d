//! Lets calls start as far as the host can carry them, fairly between callers, and within the operator's limits on
//! concurrency and rates. A call that cannot start waits in a bounded queue, or fails with `BUSY`.
//!
//! A call keeps its permit while it makes nested calls, which could deadlock. Two rules prevent that. One nested call
//! at a time shares its parent's permit, and so is exempt from the server's and the caller's limits, though it waits for
//! a core. And a nested call is refused, not queued, if its skill makes calls too and is at its own concurrency limit.

mod cores;
mod demand;
mod obstacle;
mod queue;
mod rates;
mod sampler;

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::base::sync::lock;
use crate::result::{Code, Failure};
pub use demand::{Demand, PermitId, ServerLimits, SkillDemand};
use obstacle::Obstacle;
use queue::Queue;
use rates::Rates;
use sampler::Sampler;

/// The `retry_after_ms` of a refusal for concurrency, where the real wait is unknown.
const DEFAULT_RETRY_AFTER: Duration = Duration::from_secs(1);
/// How long a nested call may wait in the queue. This is long, because its parent may have done half of its work.
const NESTED_QUEUE_TIMEOUT: Duration = Duration::from_secs(60);

/// The default measures no load, and so is for [`ServerLimits::NONE`].
#[derive(Default)]
pub struct ConcurrencyLimiter {
    queue: Arc<Mutex<Queue>>,
    rates: Mutex<Rates>,
    /// Declared after the queue, which must be dropped first.
    sampler: Option<Sampler>,
}

/// A place among the running calls, or in the queue, until this is dropped.
pub struct Permit<'a> {
    limiter: &'a ConcurrencyLimiter,
    pub id: PermitId,
    /// Whether the call waited for more than a core. Under load, every quick call waits a moment for one of those.
    pub waited: bool,
}

impl ConcurrencyLimiter {
    pub fn for_server(cores: usize) -> io::Result<Self> {
        let queue = Arc::default();
        Ok(Self {
            sampler: Some(Sampler::start(&queue, cores)?),
            queue,
            rates: Mutex::default(),
        })
    }

    pub async fn acquire(&self, demand: Demand) -> Result<Permit<'_>, Failure> {
        let now = Instant::now();
        let admitted = lock(&self.rates).admit(&demand, now);
        admitted.map_err(|(reason, wait)| busy(reason, wait))?;
        let timeout = match demand.parent_permit {
            Some(_) => NESTED_QUEUE_TIMEOUT,
            None => demand.limits.queue_timeout,
        };
        let refuse = |obstacle: Obstacle| busy(obstacle.to_string(), DEFAULT_RETRY_AFTER);
        let (id, wait) = {
            let mut queue = lock(&self.queue);
            let arrived = queue.arrive(demand, now).map_err(refuse)?;
            if let Some(sampler) = &self.sampler
                && queue.needs_samples()
            {
                sampler.wake();
            }
            arrived
        };
        let mut permit = Permit {
            limiter: self,
            id,
            waited: false,
        };
        if let Some((woken, obstacle)) = wait {
            permit.waited = obstacle != Obstacle::Cores;
            let woken = tokio::time::timeout(timeout, woken).await;
            woken.map_err(|_| refuse(obstacle))?.ok();
        }
        Ok(permit)
    }

    /// How many calls are running, and how many waiting.
    pub fn load(&self) -> (usize, usize) {
        lock(&self.queue).counts()
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        lock(&self.limiter.queue).leave(self.id, Instant::now());
    }
}

fn busy(reason: String, wait: Duration) -> Failure {
    Code::BUSY
        .because(reason)
        .detail("retry_after_ms", wait.as_micros().div_ceil(1000) as u64)
}
