//! `[audit]` and `[results]`: which calls are recorded, and how long records and results are kept.

use std::time::Duration;

use serde::Deserialize;

use crate::base::units::{size, time};

const HOUR: Duration = Duration::from_secs(3600);

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Audit {
    pub record: Recorded,
    #[serde(deserialize_with = "time")]
    pub count_every: Duration,
    #[serde(deserialize_with = "time")]
    pub max_age: Duration,
    #[serde(deserialize_with = "size")]
    pub max_size: u64,
    pub snapshots: Option<Snapshots>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(
    not(feature = "snapshots"),
    expect(dead_code, reason = "it is read so that it can be refused")
)]
pub struct Snapshots {
    /// An absolute path, or `s3://BUCKET/PREFIX`.
    pub to: String,
    #[serde(default = "hour", deserialize_with = "time")]
    pub every: Duration,
    /// The URL of an S3-compatible server that is not Amazon's.
    pub endpoint: Option<url::Url>,
}

fn hour() -> Duration {
    HOUR
}

/// Which calls get a record of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Recorded {
    All,
    Failures,
}

impl Default for Audit {
    fn default() -> Self {
        Self {
            record: Recorded::All,
            count_every: HOUR,
            max_age: 365 * 24 * HOUR,
            max_size: 2 << 30,
            snapshots: None,
        }
    }
}

/// The results that are kept for duplicates and fallbacks.
#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Results {
    /// How long an idempotency key is remembered.
    #[serde(deserialize_with = "time")]
    pub key_age: Duration,
    #[serde(deserialize_with = "size")]
    pub max_size: u64,
}

impl Default for Results {
    fn default() -> Self {
        Self {
            key_age: 24 * HOUR,
            max_size: 256 << 20,
        }
    }
}
