//! Keeps one trigger subscribed, and takes its messages one at a time. A message is acknowledged after its call, and the
//! broker keeps the session, so none is lost while the server is away. Of the servers that share a store, the one that
//! holds the trigger's lock is subscribed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rumqttc::{
    AsyncClient, ConnectionError, Event, EventLoop, Packet, Publish, QoS, StateError,
    SubscribeReasonCode,
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::info;

use super::{Context, command};
use crate::base::names::Label;
use crate::config::triggers::Trigger;
use crate::result::Failure;
use crate::serve::error_log::ErrorLog;
use crate::serve::mqtt::{self, MAX_INCOMING_BYTES, Session};
use crate::store::ExclusiveLock;

/// How often a server asks for the lock, or looks whether it still has it.
const LOCK_INTERVAL: Duration = Duration::from_secs(1);
/// What a waiting message counts beside its payload and its topic.
const MESSAGE_OVERHEAD: usize = 1024;
/// How long the last acknowledgement has to go out.
const DISCONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// A connection that ends sooner than this does not shorten the wait before the next.
const STEADY_AFTER: Duration = Duration::from_secs(2);

/// A message, and its share of the memory for those that wait.
type Received = (Publish, OwnedSemaphorePermit);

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
        let Some((client, events)) = self.connect(&id, Session::Persistent).await? else {
            return Ok(());
        };
        let opened = Instant::now();
        let (sender, mut messages) = mpsc::unbounded_channel();
        let reader = read(events, self.context.name.clone(), sender);
        let reader = AbortOnDropHandle::new(tokio::spawn(reader));
        // If the connection has ended already, the reader says why.
        let _ = client
            .subscribe(self.trigger.filter.as_str(), QoS::AtLeastOnce)
            .await;

        while !self.context.stop.is_cancelled() && !lock.is_lost() {
            if opened.elapsed() > STEADY_AFTER {
                self.errors.succeeded();
            }
            let next = timeout(LOCK_INTERVAL, messages.recv());
            match self.context.stop.run_until_cancelled(next).await {
                Some(Ok(Some((message, _memory)))) => {
                    if command::handle(&self.context, &self.trigger, &message)
                        .await
                        .is_none()
                    {
                        break;
                    }
                    let _ = client.ack(&message).await;
                }
                Some(Ok(None)) => return Err(self.why_ended(reader, &id).await),
                Some(Err(_)) | None => {}
            }
        }
        // The broker sends the unacknowledged messages again.
        drop(messages);
        let _ = timeout(DISCONNECT_TIMEOUT, async {
            (client.disconnect().await, reader.await)
        })
        .await;
        Ok(())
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
    async fn connect(
        &self,
        id: &str,
        session: Session,
    ) -> Result<Option<(AsyncClient, EventLoop)>, String> {
        let config = self
            .context
            .server
            .config()
            .map_err(|failure| failure.message)?;
        let connect = mqtt::connect(&self.trigger.broker, config, id, session);
        self.context
            .stop
            .run_until_cancelled(connect)
            .await
            .transpose()
    }

    async fn why_ended(&self, reader: AbortOnDropHandle<End>, id: &str) -> String {
        let url = &self.trigger.broker.url;
        match reader.await {
            Ok(End::Refused) => {
                format!("{url} refuses the subscription to {}", self.trigger.filter)
            }
            Ok(End::Lost(error)) if is_too_large(&error) => {
                // It cannot be acknowledged without being read, and the broker would send it on every connection.
                if let Err(reason) = self.connect(id, Session::Clean).await {
                    return reason;
                }
                "a message is larger than an input can be; it was dropped, with any that waited behind it".into()
            }
            Ok(End::Lost(error)) => mqtt::lost(url, &error),
            Err(error) => error.to_string(),
        }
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
    loop {
        match events.poll().await {
            Ok(Event::Incoming(Packet::Publish(message))) => {
                let bytes = message.topic.len() + message.payload.len() + MESSAGE_OVERHEAD;
                if let Ok(share) = Arc::clone(&memory).acquire_many_owned(bytes as u32).await {
                    let _ = messages.send((message, share));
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

fn is_too_large(error: &ConnectionError) -> bool {
    use rumqttc::Error::PayloadSizeLimitExceeded;
    matches!(
        error,
        ConnectionError::MqttState(StateError::Deserialization(PayloadSizeLimitExceeded(_)))
    )
}
