//! Keeps one trigger subscribed, and takes its messages one at a time. A message is acknowledged after its call, and the
//! broker keeps the session, so none is lost while the server is away. Of the servers that share a store, the one that
//! holds the trigger's lock is subscribed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rumqttc::{
    AsyncClient, ConnectionError, Event, EventLoop, Outgoing, Packet, Publish, QoS,
    SubscribeReasonCode,
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::info;

use super::context::Context;
use super::{command, deliveries};
use crate::base::names::Label;
use crate::config::triggers::Trigger;
use crate::result::Failure;
use crate::serve::error_log::ErrorLog;
use crate::serve::mqtt::{self, Connected, MAX_INCOMING_BYTES, Session};
use crate::store::ExclusiveLock;

/// How often a server asks for the lock, or looks whether it still has it.
const LOCK_INTERVAL: Duration = Duration::from_secs(1);
/// What a waiting message counts beside its payload and its topic.
const MESSAGE_OVERHEAD: usize = 1024;
/// How long an acknowledgement has to go out.
const SEND_TIME: Duration = Duration::from_secs(1);
/// A connection that ends sooner than this does not shorten the wait before the next.
const STEADY_AFTER: Duration = Duration::from_secs(2);

/// What the reader of a connection passes on.
enum Received {
    /// With its share of the memory for those that wait.
    Message(Publish, OwnedSemaphorePermit),
    /// The broker has answered a ping that was sent at this time, so it has all that was sent before.
    Pong(Instant),
}

struct Subscriber {
    context: Context,
    trigger: Arc<Trigger>,
    errors: ErrorLog,
}

pub(super) async fn run(context: Context, trigger: Arc<Trigger>) {
    let stop = context.stop.clone();
    let mut subscriber = Subscriber {
        errors: ErrorLog::new("trigger", Some(context.name.as_str())),
        context,
        trigger,
    };
    // It is kept from one connection to the next, so that the other servers stay out.
    let mut lock = None;
    while !stop.is_cancelled() {
        let wait = match subscriber.serve(&mut lock).await {
            Ok(()) => LOCK_INTERVAL,
            Err(reason) => subscriber.errors.failed(reason),
        };
        stop.run_until_cancelled(sleep(wait)).await;
    }
}

impl Subscriber {
    /// Serves one connection, if this server has the lock or can get it.
    async fn serve(&mut self, lock: &mut Option<ExclusiveLock>) -> Result<(), String> {
        lock.take_if(|lock| lock.is_lost());
        if lock.is_none() {
            *lock = self.try_lock().await.map_err(|failure| failure.message)?;
        }
        let Some(lock) = lock else { return Ok(()) };
        let id = self.client_id().await.map_err(|failure| failure.message)?;
        let Some(Connected {
            client,
            events,
            is_resumed,
        }) = self.connect(&id).await?
        else {
            return Ok(());
        };
        if !is_resumed {
            deliveries::forget_all_but(&self.context, 0)
                .await
                .map_err(|failure| failure.message)?;
        }
        let (sender, mut messages) = mpsc::unbounded_channel();
        let reader = read(events, self.context.name.clone(), sender);
        let reader = AbortOnDropHandle::new(tokio::spawn(reader));
        // If the connection has ended already, the reader says why.
        let _ = client
            .subscribe(self.trigger.filter.as_str(), QoS::AtLeastOnce)
            .await;
        if self
            .take_messages(&client, &mut messages, lock)
            .await
            .is_none()
        {
            let url = &self.trigger.broker.url;
            return Err(match reader.await {
                Ok(End::Refused) => {
                    format!("{url} refuses the subscription to {}", self.trigger.filter)
                }
                Ok(End::Lost(error)) => mqtt::lost(url, &error),
                Err(error) => error.to_string(),
            });
        }
        // The broker sends the unacknowledged messages again.
        drop(messages);
        let _ = timeout(SEND_TIME, async {
            (client.disconnect().await, reader.await)
        })
        .await;
        Ok(())
    }

    /// Returns when the trigger is stopped or has lost its lock, or with `None` when the connection has ended.
    async fn take_messages(
        &mut self,
        client: &AsyncClient,
        messages: &mut mpsc::UnboundedReceiver<Received>,
        lock: &ExclusiveLock,
    ) -> Option<()> {
        let opened = Instant::now();
        // When each acknowledgement was sent that the broker may not have yet.
        let mut unconfirmed = Vec::new();
        while !self.context.stop.is_cancelled() && !lock.is_lost() {
            if opened.elapsed() > STEADY_AFTER {
                self.errors.succeeded();
            }
            let next = timeout(LOCK_INTERVAL, messages.recv());
            let Some(Ok(received)) = self.context.stop.run_until_cancelled(next).await else {
                continue;
            };
            match received? {
                Received::Message(message, _memory) => {
                    if command::handle(&self.context, &self.trigger, &message)
                        .await
                        .is_none()
                    {
                        break;
                    }
                    let _ = client.ack(&message).await;
                    unconfirmed.push(Instant::now() + SEND_TIME);
                }
                Received::Pong(pinged) => {
                    unconfirmed.retain(|sent| *sent > pinged);
                    // If the store fails, the next pong does it.
                    let _ = deliveries::forget_all_but(&self.context, unconfirmed.len()).await;
                }
            }
        }
        Some(())
    }

    async fn try_lock(&self) -> Result<Option<ExclusiveLock>, Failure> {
        let key = format!("trigger {}", self.context.name);
        let store = self.context.server.supervisor.required_store()?;
        store
            .on_writer(move |database| database.try_lock(&key))
            .await
    }

    /// The default is in the store, so that the broker finds the session again after a restart, and on any server.
    async fn client_id(&self) -> Result<String, Failure> {
        if let Some(id) = &self.trigger.broker.client_id {
            return Ok(id.clone());
        }
        let key = format!("client {}", self.context.name);
        let store = self.context.server.supervisor.required_store()?;
        let chosen = store.on_writer(move |database| {
            database.write_durably(|tx| tx.choose_once(&key, mqtt::random_client_id()))
        });
        chosen.await
    }

    /// `None` if the trigger was stopped first.
    async fn connect(&self, id: &str) -> Result<Option<Connected>, String> {
        let config = self
            .context
            .server
            .config()
            .map_err(|failure| failure.message)?;
        let connect = mqtt::connect(&self.trigger.broker, config, id, Session::Persistent);
        self.context
            .stop
            .run_until_cancelled(connect)
            .await
            .transpose()
    }
}

/// Why a connection has ended.
enum End {
    Refused,
    Lost(ConnectionError),
}

/// Keeps the connection going, also during a call. It stops reading while the waiting messages fill their memory.
async fn read(
    mut events: EventLoop,
    name: Label,
    messages: mpsc::UnboundedSender<Received>,
) -> End {
    let memory = Arc::new(Semaphore::new(MAX_INCOMING_BYTES + MESSAGE_OVERHEAD));
    let mut pinged = Instant::now();
    loop {
        match events.poll().await {
            Ok(Event::Outgoing(Outgoing::PingReq)) => pinged = Instant::now(),
            Ok(Event::Incoming(Packet::PingResp)) => _ = messages.send(Received::Pong(pinged)),
            Ok(Event::Incoming(Packet::Publish(message))) => {
                let bytes = message.topic.len() + message.payload.len() + MESSAGE_OVERHEAD;
                if let Ok(share) = Arc::clone(&memory).acquire_many_owned(bytes as u32).await {
                    let _ = messages.send(Received::Message(message, share));
                }
            }
            Ok(Event::Incoming(Packet::SubAck(answer))) => {
                if answer.return_codes.contains(&SubscribeReasonCode::Failure) {
                    return End::Refused;
                }
                info!(
                    event = "subscribed",
                    name = name.as_str(),
                    "{name}: it is subscribed"
                );
            }
            Ok(_) => {}
            Err(error) => return End::Lost(error),
        }
    }
}
