//! Hands messages to an output's destination.

use std::sync::Arc;

use super::delivery::Sent;
use super::file;
use super::http::Poster;
use super::mqtt::Publisher;
use crate::base::sync::offload;
use crate::config::Config;
use crate::config::outputs::Destination;
use crate::store::Message;

/// What is kept open from one message to the next.
#[derive(Default)]
pub struct Sink {
    publisher: Publisher,
    poster: Poster,
}

impl Sink {
    /// `were_stored` says that the store has the messages, and will drop them once they are delivered.
    pub async fn send(
        &mut self,
        destination: &Destination,
        config: Arc<Config>,
        messages: Vec<Message>,
        were_stored: bool,
    ) -> Sent {
        match destination {
            Destination::Mqtt { broker, topic } => {
                self.publisher
                    .publish(broker, topic, config, messages)
                    .await
            }
            Destination::Http(endpoint) => self.poster.post(endpoint, config, messages).await,
            Destination::File(path) => {
                let path = path.0.clone();
                offload(move || file::append(&path, &messages, were_stored)).await
            }
        }
    }
}
