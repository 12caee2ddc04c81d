//! An output that is a topic on an MQTT broker.

use std::sync::Arc;

use rumqttc::{AsyncClient, ConnectionError, PublishOptions};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::delivery::{Sent, TIMEOUT, Undelivered};
use crate::config::Config;
use crate::config::outputs::Topic;
use crate::config::remote::MqttBroker;
use crate::serve::mqtt::{self, Connected, Session};
use crate::store::Message;

#[derive(Default)]
pub struct Publisher(Option<Connection>);

struct Connection {
    client: AsyncClient,
    /// Keeps the connection going, and ends with it.
    driver: AbortOnDropHandle<ConnectionError>,
}

impl Publisher {
    /// Publishes all of `messages` without a wait between them. Each is delivered once the broker has acknowledged it.
    pub async fn publish(
        &mut self,
        broker: &MqttBroker,
        topic: &Topic,
        config: Arc<Config>,
        messages: Vec<Message>,
    ) -> Sent {
        let mut connection = match self.0.take() {
            Some(open) if !open.driver.is_finished() => open,
            _ => Connection::open(broker, config)
                .await
                .map_err(|reason| (0, Undelivered::Failed(reason)))?,
        };
        let count = messages.len();
        let mut delivered = 0;
        let reason = tokio::select! {
            biased;
            () = publish_all(&connection.client, topic, messages, &mut delivered) => {
                format!("{} did not acknowledge a message", broker.url)
            }
            Ok(error) = &mut connection.driver => mqtt::lost(&broker.url, &error),
        };
        if delivered < count {
            return Err((delivered, Undelivered::Failed(reason)));
        }
        self.0 = Some(connection);
        Ok(())
    }
}

impl Connection {
    async fn open(broker: &MqttBroker, config: Arc<Config>) -> Result<Self, String> {
        let id = broker
            .client_id
            .clone()
            .unwrap_or_else(mqtt::random_client_id);
        let Connected {
            client, mut events, ..
        } = mqtt::connect(broker, config, &id, Session::Clean).await?;
        let driver = tokio::spawn(async move {
            loop {
                if let Err(error) = events.poll().await {
                    return error;
                }
            }
        });
        Ok(Self {
            client,
            driver: AbortOnDropHandle::new(driver),
        })
    }
}

/// Counts the acknowledged messages in `delivered`, and stops at the first that is not.
async fn publish_all(
    client: &AsyncClient,
    topic: &Topic,
    messages: Vec<Message>,
    delivered: &mut usize,
) {
    let mut notices = Vec::new();
    for message in messages {
        let options = PublishOptions::at_least_once();
        let queued = client.publish_tracked(topic.of(&message.name), message.body, options);
        match timeout(TIMEOUT, queued).await {
            Ok(Ok(notice)) => notices.push(notice),
            _ => break,
        }
    }
    for notice in notices {
        if !matches!(
            timeout(TIMEOUT, notice.wait_completion_async()).await,
            Ok(Ok(()))
        ) {
            return;
        }
        *delivered += 1;
    }
}
