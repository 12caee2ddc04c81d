//! What all of one call's connections share: its dialer, its deadline, its tasks and the account of its traffic.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hyper::StatusCode;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::io::{InspectReader, InspectWriter};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::dial::Dialer;
use super::flows::Flows;
use super::refusal::Refusal;
use crate::base::limits::Limit;
use crate::base::mask::Mask;
use crate::base::sync::lock;
use crate::policy::granted::Granted;
use crate::result::Denied;

/// How long to go on forwarding what a program sent just before it exited.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(200);
/// The longest that an upload may go on after that.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(60);
/// The most denials, and the most warnings, that one call reports.
const MAX_REPORTED: usize = 32;
const MAX_BODY: u64 = 16 << 20;

/// A connection from the program, whose bytes are counted.
pub type Counted = InspectWriter<InspectReader<TcpStream, Counter>, Counter>;
type Counter = Box<dyn FnMut(&[u8]) + Send>;

pub struct CallContext {
    pub dialer: Dialer,
    /// Identifies the skill, which has a circuit breaker of its own in each client.
    pub owner: String,
    pub mask: Mask,
    /// The largest request body for a client or `$SKILL_API`. One on every connection still fits the call's memory
    /// limit.
    pub max_body: usize,
    deadline: Mutex<Option<Instant>>,
    timeout: Option<Duration>,
    tasks: TaskTracker,
    /// Has a token for each connection on which the program's bytes have not all been passed on.
    pub uploads: TaskTracker,
    pub flows: Flows,
    cancel: CancellationToken,
    sent: AtomicU64,
    received: AtomicU64,
    /// The denials and warnings so far. The bytes are counted above, without a lock.
    reported: Mutex<Traffic>,
}

/// The bytes that a program sent and received, and what it was refused.
#[derive(Clone, Default)]
pub struct Traffic {
    pub sent: u64,
    pub received: u64,
    pub denied: Vec<Denied>,
    pub warnings: Vec<String>,
}

impl CallContext {
    pub fn new(granted: &Granted, owner: &str, mask: Mask) -> Self {
        let max_connections = granted.limits.amount(Limit::Connections);
        let memory_per_connection = granted.limits.amount(Limit::Memory) / max_connections.max(1);
        Self {
            dialer: Dialer::new(granted.hosts.clone()),
            owner: owner.into(),
            mask,
            max_body: MAX_BODY.min(memory_per_connection) as usize,
            deadline: Mutex::default(),
            timeout: granted.limits.time(Limit::Timeout),
            tasks: TaskTracker::new(),
            uploads: TaskTracker::new(),
            flows: Flows::default(),
            cancel: CancellationToken::new(),
            sent: AtomicU64::default(),
            received: AtomicU64::default(),
            reported: Mutex::default(),
        }
    }

    /// Sets the deadline, when the program has just started.
    pub fn start_clock(&self) {
        *lock(&self.deadline) = self.timeout.map(|timeout| Instant::now() + timeout);
    }

    /// A little less time than the call has left, so that the skill can still report a request that timed out.
    pub fn time_left(&self) -> Duration {
        let left = lock(&self.deadline).map_or(Duration::MAX, |deadline| {
            deadline.saturating_duration_since(Instant::now())
        });
        left - (left / 5).min(Duration::from_secs(1))
    }

    /// Runs `work` until it ends, or the call does.
    pub fn spawn(&self, work: impl Future<Output: Send> + Send + 'static) {
        let cancel = self.cancel.clone();
        self.tasks
            .spawn(cancel.run_until_cancelled_owned(async { drop(work.await) }));
    }

    /// Stops every task, which closes every connection.
    pub fn cancel(&self) {
        self.cancel.cancel();
    }

    /// Gives the tasks a moment to end, and then stops them. If the program `has_succeeded`, what it sent is still
    /// passed on, as a kernel would go on sending it: for the rest of its time, or until `stop`.
    pub async fn close(&self, has_succeeded: bool, stop: impl Future) -> Traffic {
        self.tasks.close();
        self.uploads.close();
        let _ = timeout(DRAIN_TIMEOUT, self.tasks.wait()).await;
        if has_succeeded && !self.uploads.is_empty() {
            tokio::select! {
                _ = timeout(self.time_left().min(UPLOAD_TIMEOUT), self.uploads.wait()) => {}
                _ = stop => {}
            }
            if !self.uploads.is_empty() {
                let message =
                    "a server had not taken all that the program sent when the call ended";
                self.report(&Refusal::new(StatusCode::GATEWAY_TIMEOUT, message));
            }
        }
        self.cancel();
        Traffic {
            sent: self.sent.load(Ordering::Relaxed),
            received: self.received.load(Ordering::Relaxed),
            ..lock(&self.reported).clone()
        }
    }

    /// Puts a refusal in the call's result.
    pub fn report(&self, refusal: &Refusal) {
        let mut reported = lock(&self.reported);
        match &refusal.denied {
            Some(denied) => {
                let masked = Denied {
                    name: self.mask.text(&denied.name),
                    flag: denied.flag.as_deref().map(|flag| self.mask.text(flag)),
                    kind: denied.kind.clone(),
                };
                add_once(&mut reported.denied, masked);
            }
            None => add_once(&mut reported.warnings, self.mask.text(&refusal.message)),
        }
    }

    pub fn count_datagram(&self, sent: usize, received: usize) {
        self.sent.fetch_add(sent as u64, Ordering::Relaxed);
        self.received.fetch_add(received as u64, Ordering::Relaxed);
    }

    /// Wraps a connection from the program, so that its bytes are counted. What is read here, the program has sent.
    pub fn count_bytes(self: &Arc<Self>, stream: TcpStream) -> Counted {
        let _ = stream.set_nodelay(true);
        let counter = |total: fn(&Self) -> &AtomicU64| -> Counter {
            let context = Arc::clone(self);
            Box::new(move |bytes| {
                _ = total(&context).fetch_add(bytes.len() as u64, Ordering::Relaxed)
            })
        };
        let stream = InspectReader::new(stream, counter(|context| &context.sent));
        InspectWriter::new(stream, counter(|context| &context.received))
    }
}

fn add_once<T: PartialEq>(list: &mut Vec<T>, new: T) {
    if list.len() < MAX_REPORTED && !list.contains(&new) {
        list.push(new);
    }
}
