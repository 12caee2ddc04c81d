//! Results that are kept for duplicate calls, fallbacks and jobs.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Tx;
use super::row::{body, first};
use crate::base::{clock, json};
use crate::result::Failure;

/// Roughly how many bytes a row takes beside its body, with its indexes.
const OVERHEAD: i64 = 250;
/// The rows are measured each time that this fraction of their room has been written.
const MEASUREMENTS_PER_ROOM: i64 = 16;

impl Tx<'_> {
    /// Keeps `value` until `expires` on the store's clock, unless it is evicted to keep all values within `max_bytes`.
    pub fn keep(
        &self,
        key: &str,
        value: &impl Serialize,
        expires: i64,
        max_bytes: u64,
    ) -> Result<(), Failure> {
        let body = json::to_string(value);
        let now = self.now()?;
        let last = self
            .one("SELECT max(position) FROM kept", &[], first::<Option<i64>>)?
            .flatten()
            .unwrap_or(0);
        let position = last + body.len() as i64 + OVERHEAD;
        let sql = "INSERT INTO kept VALUES (?, ?, ?, ?, ?) ON CONFLICT (key) \
            DO UPDATE SET position = excluded.position, time = excluded.time, expires = excluded.expires, body = excluded.body";
        self.run(sql, &[&key, &position, &now.wall, &expires, &body])?;
        self.sweep("kept", "key", "expires <= ?", &[&now.earliest])?;
        let step = (max_bytes as i64 / MEASUREMENTS_PER_ROOM).max(1);
        if position / step > last / step {
            self.evict(position, max_bytes as i64 - step)?;
        }
        Ok(())
    }

    /// Drops rows until the rest fit in `room`. A row goes sooner the larger and the older it is, so a few large results
    /// do not push out many small ones. The row at the position `newest` stays, even if it is too large by itself.
    fn evict(&self, newest: i64, room: i64) -> Result<(), Failure> {
        let size = format!("(octet_length(body) + {OVERHEAD})");
        let total = format!("SELECT CAST(sum({size}) AS BIGINT) FROM kept");
        if self.one(&total, &[], first::<Option<i64>>)?.flatten() <= Some(room) {
            return Ok(());
        }
        let excess = format!(
            "position < ? AND key IN (SELECT key FROM (SELECT key, \
            sum({size}) OVER (ORDER BY {size} * 1.0 * (? - position), key) AS taken FROM kept) AS ranked WHERE taken > CAST(? AS BIGINT))"
        );
        self.sweep("kept", "key", &excess, &[&newest, &newest, &room])
    }

    pub fn keep_longer(&self, key: &str, expires: i64) -> Result<(), Failure> {
        self.run(
            "UPDATE kept SET expires = ? WHERE key = ? AND expires < ?",
            &[&expires, &key, &expires],
        )
        .map(drop)
    }

    /// The value under `key`, unless it has certainly expired.
    pub fn kept<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, Failure> {
        self.one(
            "SELECT body FROM kept WHERE key = ? AND expires > ?",
            &[&key, &self.now()?.earliest],
            body,
        )
    }

    /// The value under `key` and the wall clock's time when it was kept, unless it may have expired or be older than
    /// `max_age`.
    pub fn kept_if_fresh<T: DeserializeOwned>(
        &self,
        key: &str,
        max_age: Duration,
    ) -> Result<Option<(T, i64)>, Failure> {
        let now = self.now()?;
        let sql = "SELECT body, time, expires FROM kept WHERE key = ?";
        let row: Option<(T, i64, i64)> = self.one(sql, &[&key], |row| {
            Ok((body(row)?, row.get(1)?, row.get(2)?))
        })?;
        Ok(row
            .filter(|(_, time, expires)| {
                now.is_within(*time..time + clock::millis(max_age), *expires)
            })
            .map(|(value, time, _)| (value, time)))
    }
}
