//! Redis Streams: the bus for events, and the queue for jobs. The store has the truth about both, so whatever Redis
//! loses or has missed can be sent again.

mod events;
mod jobs;
pub mod worker;

use std::sync::Mutex;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, Cmd, FromRedisValue, RedisError};

use crate::base::sync::lock;
use crate::config::Config;
use crate::result::{Code, Failure};
pub use events::{Follower, relay};
pub use jobs::{JobState, Ticket};

const CONNECT_WAIT: Duration = Duration::from_secs(2);
const ANSWER_WAIT: Duration = Duration::from_secs(5);
/// How long a read waits for something new, in milliseconds.
const BLOCK: u32 = 1000;

/// A connection, which is made on first use and again after an error.
pub struct Redis {
    client: Client,
    connection: Mutex<Option<MultiplexedConnection>>,
}

impl Redis {
    /// `None` if none is configured. No error quotes the URL.
    pub fn new(config: &Config) -> Result<Option<Self>, Failure> {
        let Some(url) = config.setting("SANDBOX_REDIS", config.redis.as_ref())? else {
            return Ok(None);
        };
        let _ = crate::base::tls::provider().install_default();
        let client = Client::open(url).map_err(|_| {
            Code::INVALID_CONFIG.because(
                "the URL of Redis must be such as redis://HOST:6379 or rediss://:PASSWORD@HOST",
            )
        })?;
        Ok(Some(Self {
            client,
            connection: Mutex::default(),
        }))
    }

    /// Another, for commands that would hold up those on this one.
    fn apart(&self) -> Self {
        Self {
            client: self.client.clone(),
            connection: Mutex::default(),
        }
    }

    async fn ask<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, Failure> {
        let is_old = lock(&self.connection).is_some();
        match command.query_async(&mut self.connect().await?).await {
            // Redis may have been started again since its last use. Each of our commands can be sent twice.
            Err(error) if is_old && error.is_connection_dropped() => {
                self.failed(&error);
                command.query_async(&mut self.connect().await?).await
            }
            answer => answer,
        }
        .map_err(|error| self.failed(&error))
    }

    async fn connect(&self) -> Result<MultiplexedConnection, Failure> {
        if let Some(connection) = lock(&self.connection).clone() {
            return Ok(connection);
        }
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(CONNECT_WAIT))
            .set_response_timeout(Some(ANSWER_WAIT));
        let connection = self
            .client
            .get_multiplexed_async_connection_with_config(&config)
            .await
            .map_err(|error| self.failed(&error))?;
        Ok(lock(&self.connection).insert(connection).clone())
    }

    fn failed(&self, error: &RedisError) -> Failure {
        *lock(&self.connection) = None;
        let failure = Code::STORE_UNAVAILABLE.because(format!(
            "cannot use Redis at {}: {error}",
            self.client.get_connection_info().addr()
        ));
        failure.suggest("Try again once Redis is back.")
    }
}

impl super::Gateway {
    fn redis(&self) -> Result<&Redis, Failure> {
        self.redis.as_ref().ok_or_else(|| {
            Code::INVALID_CONFIG
                .because("jobs need Redis")
                .suggest("Set SANDBOX_REDIS, or `redis` in config.toml.")
        })
    }
}

/// Logs a failure that goes on only when it begins, and when it ends.
#[derive(Default)]
struct Trouble(Option<String>);

impl Trouble {
    fn note(&mut self, log: &super::Log, event: &str, done: Result<(), Failure>) {
        let now = done.err().map(|failure| failure.message);
        match (&self.0, &now) {
            (None, Some(message)) => log.warn(event, message, serde_json::json!({})),
            (Some(_), None) => log.info(event, "it works again", serde_json::json!({})),
            _ => {}
        }
        self.0 = now;
    }
}
