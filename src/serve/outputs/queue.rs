//! One output's messages, in order: first those in the store, then those that are being sent, then the fresh ones.
//!
//! A message stays in memory for [`MAX_UNSTORED`] at most, and not at all while the output is failing. So an output that
//! works costs the disk nothing.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::delivery::Undelivered;
use super::sink::Sink;
use crate::base::clock;
use crate::base::names::Label;
use crate::config::outputs::Output;
use crate::result::Failure;
use crate::serve::error_log::ErrorLog;
use crate::serve::server::Server;
use crate::store::{ExclusiveLock, Kind, Message, Position, Record, Tx};

const MAX_UNSTORED: Duration = Duration::from_secs(1);
/// About how much is read from the store and sent at a time.
const BATCH_BYTES: u32 = 64 << 10;
/// How much stays in memory when neither the output nor the store takes it.
const MAX_MEMORY_BYTES: usize = 4 << 20;
/// How often to look for messages that another server has stored.
const POLL_INTERVAL: Duration = Duration::from_secs(2);

pub struct Entry {
    message: Message,
    place: Place,
}

enum Place {
    /// It is to be stored at `deadline`. The sender is dropped when that has happened, or the message has gone.
    Memory {
        deadline: Instant,
        _settled: oneshot::Sender<()>,
    },
    Store(Position),
}

pub struct Queue {
    server: Arc<Server>,
    name: Label,
    output: Arc<Output>,
    arrivals: mpsc::UnboundedReceiver<Entry>,
    /// The entries in memory, oldest first.
    entries: VecDeque<Entry>,
    /// How many of the first entries are being sent. Only those can be in the store too.
    sending: usize,
    errors: ErrorLog,
    store_errors: ErrorLog,
}

/// What is to be sent next.
enum Batch {
    /// Nothing waits in the store.
    Fresh,
    Stored(Vec<(Position, Message)>, ExclusiveLock),
    /// Another server is sending what waits in the store.
    Elsewhere,
}

/// The output has been closed, and nothing is left that could be saved.
struct Closed;

impl Entry {
    /// The receiver completes when the message has been delivered or stored.
    pub fn new(message: Message) -> (Self, oneshot::Receiver<()>) {
        let (_settled, receiver) = oneshot::channel();
        let deadline = Instant::now() + MAX_UNSTORED;
        let place = Place::Memory { deadline, _settled };
        (Self { message, place }, receiver)
    }

    fn deadline(&self) -> Option<Instant> {
        match self.place {
            Place::Memory { deadline, .. } => Some(deadline),
            Place::Store(_) => None,
        }
    }
}

impl Queue {
    pub fn new(
        server: Arc<Server>,
        name: Label,
        output: Arc<Output>,
        arrivals: mpsc::UnboundedReceiver<Entry>,
    ) -> Self {
        Self {
            errors: ErrorLog::new("output", Some(name.as_str())),
            store_errors: ErrorLog::new("outbox", Some(name.as_str())),
            server,
            name,
            output,
            arrivals,
            entries: VecDeque::new(),
            sending: 0,
        }
    }

    pub async fn run(mut self) {
        let mut sink = Sink::default();
        loop {
            let wait = match self.send_next(&mut sink).await {
                Ok(Ok(wait)) => wait,
                Ok(Err(Closed)) => return,
                Err(failure) => self.store_errors.failed(failure.message),
            };
            if !wait.is_zero() && self.meanwhile(sleep(wait), true).await.is_err() {
                return;
            }
        }
    }

    /// Sends one batch, or waits for one. Returns how long to wait before the next.
    async fn send_next(&mut self, sink: &mut Sink) -> Result<Result<Duration, Closed>, Failure> {
        let lock = match self.next_batch().await? {
            Batch::Elsewhere => return Ok(Ok(POLL_INTERVAL)),
            Batch::Fresh if self.entries.is_empty() => return Ok(self.wait_for_message().await),
            Batch::Fresh => {
                self.sending = self.entries.len();
                None
            }
            Batch::Stored(stored, lock) => {
                self.sending = stored.len();
                for (position, message) in stored.into_iter().rev() {
                    let place = Place::Store(position);
                    self.entries.push_front(Entry { message, place });
                }
                Some(lock)
            }
        };
        let batch = self.entries.range(..self.sending);
        let messages = batch.map(|entry| entry.message.clone()).collect();
        let output = Arc::clone(&self.output);
        let config = self.server.config().unwrap_or_default();
        let sending = sink.send(&output.destination, config, messages, lock.is_some());
        let Ok(sent) = self.meanwhile(sending, self.errors.is_failing()).await else {
            return Ok(Err(Closed));
        };
        let (done, rejection, wait) = match sent {
            Ok(()) => (self.sending, None, Duration::ZERO),
            Err((index, Undelivered::Rejected(reason))) => {
                (index + 1, Some(reason), Duration::ZERO)
            }
            Err((index, Undelivered::Failed(reason))) => (index, None, self.errors.failed(reason)),
        };
        if wait.is_zero() {
            self.errors.succeeded();
        }
        self.remove_first(done, rejection).await?;
        Ok(Ok(wait))
    }

    async fn next_batch(&mut self) -> Result<Batch, Failure> {
        let store = self.server.supervisor.required_store()?;
        let name = self.name.clone();
        let size = store.read(move |tx| tx.outbox_size(name.as_str())).await?;
        self.server
            .telemetry
            .metrics
            .set_outbox_size(&self.name, size);
        while let Ok(entry) = self.arrivals.try_recv() {
            self.entries.push_back(entry);
        }
        if size == 0 {
            return Ok(Batch::Fresh);
        }
        let name = self.name.clone();
        let batch = store.on_writer(move |database| {
            let Some(lock) = database.try_lock(&format!("output {name}"))? else {
                return Ok(Batch::Elsewhere);
            };
            let stored = database.read(|tx| tx.oldest_messages(name.as_str(), BATCH_BYTES))?;
            Ok(if stored.is_empty() {
                Batch::Fresh
            } else {
                Batch::Stored(stored, lock)
            })
        });
        batch.await
    }

    async fn wait_for_message(&mut self) -> Result<Duration, Closed> {
        if let Ok(entry) = tokio::time::timeout(POLL_INTERVAL, self.arrivals.recv()).await {
            self.entries.push_back(entry.ok_or(Closed)?);
        }
        Ok(Duration::ZERO)
    }

    /// Awaits `work`. Meanwhile it takes new messages, and stores them when they are due, or with `is_stuck` at once.
    async fn meanwhile<T>(
        &mut self,
        work: impl Future<Output = T>,
        is_stuck: bool,
    ) -> Result<T, Closed> {
        let mut work = pin!(work);
        let mut is_open = true;
        let mut next_try = Instant::now();
        loop {
            let due = match self.entries.iter().find_map(Entry::deadline) {
                Some(_) if is_stuck => Some(next_try),
                Some(deadline) => Some(deadline.max(next_try)),
                None if is_open => None,
                None => return Err(Closed),
            };
            tokio::select! {
                biased;
                done = &mut work => return Ok(done),
                entry = self.arrivals.recv(), if is_open => match entry {
                    Some(entry) => self.entries.push_back(entry),
                    None => is_open = false,
                },
                () = clock::until(due) => match self.store_all().await {
                    Ok(()) => self.store_errors.succeeded(),
                    Err(failure) => {
                        next_try = Instant::now() + self.store_errors.failed(failure.message);
                        self.drop_from_memory(if is_open { MAX_MEMORY_BYTES } else { 0 });
                        if !is_open {
                            return Err(Closed);
                        }
                    }
                },
            }
        }
    }

    /// Writes every message that is only in memory to the store.
    async fn store_all(&mut self) -> Result<(), Failure> {
        let unstored = self
            .entries
            .iter()
            .filter(|entry| entry.deadline().is_some());
        let messages = Vec::from_iter(unstored.map(|entry| entry.message.clone()));
        let name = self.name.clone();
        let max_size = self.output.max_size;
        let store = self.server.supervisor.required_store()?;
        let written = store.on_writer(move |database| {
            database.write_durably(|tx| {
                let added = messages
                    .iter()
                    .map(|message| tx.add_message(name.as_str(), message));
                let positions = added.collect::<Result<Vec<_>, _>>()?;
                let dropped = tx.trim_outbox(name.as_str(), max_size)?;
                record_dropped(tx, &name, dropped, FULL)?;
                Ok((positions, dropped, tx.outbox_size(name.as_str())?))
            })
        });
        let (positions, dropped, size) = written.await?;
        let unstored = self
            .entries
            .iter_mut()
            .filter(|entry| entry.deadline().is_some());
        for (entry, position) in unstored.zip(positions) {
            entry.place = Place::Store(position);
        }
        self.entries.truncate(self.sending);
        self.server
            .telemetry
            .metrics
            .set_outbox_size(&self.name, size);
        self.report_dropped(dropped, FULL);
        Ok(())
    }

    /// Ends a batch, whose first `count` messages have gone. If there is a `rejection`, it is of the last of those.
    async fn remove_first(
        &mut self,
        count: usize,
        rejection: Option<String>,
    ) -> Result<(), Failure> {
        let gone = Vec::from_iter(self.entries.drain(..count));
        self.sending = 0;
        self.entries.retain(|entry| entry.deadline().is_some());
        let rejection = rejection.zip(gone.last());
        let rejection = rejection.map(|(reason, last)| format!("{reason} to {}", last.message.id));
        if let Some(reason) = &rejection {
            self.report_dropped(1, reason);
        } else if gone.iter().all(|entry| entry.deadline().is_some()) {
            return Ok(());
        }
        let name = self.name.clone();
        let store = self.server.supervisor.required_store()?;
        let removed = store.write(move |tx| {
            for entry in &gone {
                if let Place::Store(position) = entry.place {
                    tx.remove_message(name.as_str(), position, &entry.message.id)?;
                }
            }
            rejection.map_or(Ok(()), |reason| record_dropped(tx, &name, 1, &reason))
        });
        removed.await?;
        self.store_errors.succeeded();
        Ok(())
    }

    /// Drops the oldest fresh messages, until the rest fit in `max_bytes`.
    fn drop_from_memory(&mut self, max_bytes: usize) {
        let mut bytes = 0;
        let newest_first = self.entries.range(self.sending..).rev();
        let kept = newest_first.take_while(|entry| {
            bytes += entry.message.body.len();
            bytes <= max_bytes
        });
        let first_kept = self.entries.len() - kept.count();
        let dropped = self.entries.drain(self.sending..first_kept).count();
        self.report_dropped(dropped, "neither it nor the store takes them");
    }

    fn report_dropped(&self, messages: usize, reason: &str) {
        if messages > 0 {
            let name = self.name.as_str();
            warn!(
                event = "messages_dropped",
                name, messages, "{name}: dropped {messages} of its messages: {reason}"
            );
            self.server
                .telemetry
                .metrics
                .add_dropped(&self.name, messages);
        }
    }
}

const FULL: &str = "its outbox or the disk is full";

fn record_dropped(tx: &Tx, output: &Label, messages: usize, reason: &str) -> Result<(), Failure> {
    if messages == 0 {
        return Ok(());
    }
    let details = json!({"output": output.as_str(), "messages": messages, "reason": reason});
    tx.append(Record::new(Kind::MessagesDropped, Record::OURSELVES).with(details))
}
