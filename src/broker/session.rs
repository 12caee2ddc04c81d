//! One call's connections: their number, their bytes, what was refused, and their end.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hyper::StatusCode;
use sandbox_runner::EgressPorts;
use tokio::io::{AsyncRead, AsyncWrite, copy_bidirectional};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::timeout;
use tokio_util::io::{InspectReader, InspectWriter};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::client::HttpClient;
use super::dial::Dialer;
use super::http::{self, Refusal};
use super::{api, lock, proxy};
use crate::base::limits::Limit;
use crate::base::mask::Mask;
use crate::manifest::hosts::Target;
use crate::policy::granted::Granted;
use crate::result::Denied;

/// A program that closes one connection and opens the next can be ahead of us, so one that is over
/// the limit waits this long. Only so many do.
const ROOM_WAIT: Duration = Duration::from_millis(250);
const MAX_WAITING: usize = 32;
/// How long what a program sent just before it exited is given to arrive.
const DRAIN_WAIT: Duration = Duration::from_millis(200);
const MAX_NOTES: usize = 32;
const MAX_BODY: u64 = 16 << 20;

/// What is behind a door.
pub enum Service {
    Proxy,
    Tcp(Target),
    Http(Arc<HttpClient>),
    Api(mpsc::Sender<api::ApiRequest>),
}

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for T {}

/// Dropping it closes every connection.
pub struct Session(Arc<Shared>);

pub struct Shared {
    pub services: Vec<Service>,
    pub dialer: Dialer,
    pub owner: String,
    pub mask: Mask,
    /// The largest body of a request to a client. Those of all its connections fit its memory limit.
    pub most_body: usize,
    deadline: Mutex<Option<Instant>>,
    timeout: Option<Duration>,
    most: u64,
    room: Semaphore,
    waiting: Semaphore,
    tasks: TaskTracker,
    over: CancellationToken,
    moved: [AtomicU64; 2],
    notes: Mutex<Traffic>,
}

#[derive(Clone, Default)]
pub struct Traffic {
    pub sent: u64,
    pub received: u64,
    pub denied: Vec<Denied>,
    pub warnings: Vec<String>,
}

impl Session {
    pub(super) fn new(services: Vec<Service>, granted: &Granted, owner: &str, mask: Mask) -> Self {
        let most = granted.limits.amount(Limit::Connections);
        Self(Arc::new(Shared {
            services,
            dialer: Dialer::new(granted.hosts.clone()),
            owner: owner.into(),
            mask,
            most_body: MAX_BODY.min(granted.limits.amount(Limit::Memory) / most.max(1)) as usize,
            deadline: Mutex::default(),
            timeout: granted.limits.time(Limit::Timeout),
            most,
            room: Semaphore::new(most as usize),
            waiting: Semaphore::new(MAX_WAITING),
            tasks: TaskTracker::new(),
            over: CancellationToken::new(),
            moved: Default::default(),
            notes: Mutex::default(),
        }))
    }

    /// Serves the doors of a program that has just started.
    pub fn open(&self, mut egress_ports: EgressPorts) {
        let shared = Arc::clone(&self.0);
        *lock(&shared.deadline) = shared.timeout.map(|timeout| Instant::now() + timeout);
        self.0.spawn(async move {
            while let Some((door, stream)) = egress_ports.accept().await {
                shared.spawn(Arc::clone(&shared).admit(door, stream));
                // A flood of connections must not keep other work from this thread.
                tokio::task::yield_now().await;
            }
        });
    }

    pub async fn close(&self) -> Traffic {
        self.0.tasks.close();
        let _ = timeout(DRAIN_WAIT, self.0.tasks.wait()).await;
        self.0.over.cancel();
        let [sent, received] = self
            .0
            .moved
            .each_ref()
            .map(|bytes| bytes.load(Ordering::Relaxed));
        Traffic {
            sent,
            received,
            ..lock(&self.0.notes).clone()
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.0.over.cancel();
    }
}

impl Shared {
    /// Runs `work` for as long as the call lasts.
    pub fn spawn(&self, work: impl Future<Output: Send> + Send + 'static) {
        self.tasks.spawn(
            self.over
                .clone()
                .run_until_cancelled_owned(async { drop(work.await) }),
        );
    }

    /// A little less than the call has, so that the skill can still say what happened.
    pub fn time_left(&self) -> Duration {
        let left = lock(&self.deadline).map_or(Duration::MAX, |deadline| {
            deadline.saturating_duration_since(Instant::now())
        });
        left - (left / 5).min(Duration::from_secs(1))
    }

    /// Puts a refusal in the call's result.
    pub fn note(&self, refusal: &Refusal) {
        let mut notes = lock(&self.notes);
        let Traffic {
            denied, warnings, ..
        } = &mut *notes;
        match &refusal.denied {
            Some(new) => add(
                denied,
                Denied {
                    name: self.mask.text(&new.name),
                    flag: new.flag.as_deref().map(|flag| self.mask.text(flag)),
                    kind: new.kind.clone(),
                },
            ),
            None => add(warnings, self.mask.text(&refusal.message)),
        }
    }

    async fn admit(self: Arc<Self>, door: u8, stream: TcpStream) {
        let room = self.room.try_acquire();
        let waiting = self.waiting.try_acquire();
        let room = match room {
            Err(_) if waiting.is_ok() => timeout(ROOM_WAIT, self.room.acquire())
                .await
                .ok()
                .and_then(Result::ok),
            room => room.ok(),
        };
        if room.is_some() {
            drop(waiting);
            let _ = stream.set_nodelay(true);
            return self.serve(door, self.counted(stream)).await;
        }
        let message = format!(
            "the skill already has its limit of {} connections open, or waiting for a server",
            self.most
        );
        let refusal = Refusal::new(StatusCode::SERVICE_UNAVAILABLE, message).denies(
            "connections",
            self.most.to_string(),
            Some(format!("--connections {}", self.most.max(1) * 2)),
        );
        self.note(&refusal);
        if waiting.is_ok() && !matches!(self.services.get(usize::from(door)), Some(Service::Tcp(_)))
        {
            let _ = timeout(
                ROOM_WAIT,
                http::serve(&self, stream, |_| async { Err(refusal.clone()) }),
            )
            .await;
        }
    }

    /// Returns when the connection is over.
    async fn serve(self: &Arc<Self>, door: u8, stream: impl Stream) {
        match self.services.get(usize::from(door)) {
            Some(Service::Proxy) => proxy::serve(self, stream).await,
            _ => self.serve_client(door, stream).await,
        }
    }

    pub async fn serve_client(self: &Arc<Self>, door: u8, mut stream: impl Stream) {
        match self.services.get(usize::from(door)) {
            Some(Service::Http(client)) => {
                http::serve(self, stream, |request| client.answer(self, request)).await
            }
            Some(Service::Api(api_requests)) => {
                http::serve(self, stream, |request| {
                    api::answer(api_requests, self, request)
                })
                .await
            }
            Some(Service::Tcp(target)) => match self.dialer.trusted(target).await {
                Ok(mut server) => drop(copy_bidirectional(&mut stream, &mut server).await),
                Err(refusal) => self.note(&refusal),
            },
            Some(Service::Proxy) | None => {}
        }
    }

    fn counted(self: &Arc<Self>, stream: TcpStream) -> impl Stream {
        let counter = |index: usize| {
            let shared = Arc::clone(self);
            move |bytes: &[u8]| {
                _ = shared.moved[index].fetch_add(bytes.len() as u64, Ordering::Relaxed)
            }
        };
        InspectWriter::new(InspectReader::new(stream, counter(0)), counter(1))
    }
}

fn add<T: PartialEq>(notes: &mut Vec<T>, new: T) {
    if notes.len() < MAX_NOTES && !notes.contains(&new) {
        notes.push(new);
    }
}
