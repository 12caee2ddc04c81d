//! The connection to Redis.

use std::sync::Mutex;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, Cmd, FromRedisValue, RedisError};

use crate::base::sync::lock;
use crate::config::Config;
use crate::result::{Code, Failure};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a blocking read of a stream waits for a new entry.
pub(super) const BLOCK_MS: u32 = 1000;

/// A connection, which is made on first use and again after an error.
pub struct Redis {
    client: Client,
    connection: Mutex<Option<MultiplexedConnection>>,
}

impl Redis {
    /// `None` if Redis is not configured. No error quotes the URL, which may hold a password.
    pub fn new(config: &Config) -> Result<Option<Self>, Failure> {
        let Some(url) = config.env_or("SANDBOX_REDIS", config.redis.as_ref())? else {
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

    /// For blocking reads and `WATCH`, which must not share a connection with other commands.
    pub(super) fn separate_connection(&self) -> Self {
        Self {
            client: self.client.clone(),
            connection: Mutex::default(),
        }
    }

    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, Failure> {
        let is_reused = lock(&self.connection).is_some();
        match command.query_async(&mut self.connect().await?).await {
            // Redis may have restarted since the connection was last used. All our commands are safe to send twice.
            Err(error) if is_reused && error.is_connection_dropped() => {
                self.disconnect(&error);
                command.query_async(&mut self.connect().await?).await
            }
            answer => answer,
        }
        .map_err(|error| self.disconnect(&error))
    }

    pub(super) async fn connect(&self) -> Result<MultiplexedConnection, Failure> {
        if let Some(connection) = lock(&self.connection).clone() {
            return Ok(connection);
        }
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(CONNECT_TIMEOUT))
            .set_response_timeout(Some(RESPONSE_TIMEOUT));
        let connection = self
            .client
            .get_multiplexed_async_connection_with_config(&config)
            .await
            .map_err(|error| self.disconnect(&error))?;
        Ok(lock(&self.connection).insert(connection).clone())
    }

    /// Drops the connection, so that the next command makes a new one, and describes `error`.
    pub(super) fn disconnect(&self, error: &RedisError) -> Failure {
        *lock(&self.connection) = None;
        let failure = Code::STORE_UNAVAILABLE.because(format!(
            "cannot use Redis at {}: {error}",
            self.client.get_connection_info().addr()
        ));
        failure.suggest("Try again once Redis is back.")
    }
}
