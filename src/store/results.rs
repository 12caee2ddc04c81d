//! Results that are kept for duplicate calls, fallbacks and jobs.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Tx;
use super::row::{body, first};
use crate::base::{clock, json};
use crate::result::Failure;

/// Roughly how many bytes a row takes beside its body, with its indexes.
const OVERHEAD: i64 = 250;

impl Tx<'_> {
    /// Keeps `value` until `expires`, or until `max_bytes` of newer values have been kept.
    pub fn keep(
        &self,
        key: &str,
        value: &impl Serialize,
        expires: i64,
        max_bytes: u64,
    ) -> Result<(), Failure> {
        let body = json::to_string(value);
        let now = clock::now();
        let last = self
            .one("SELECT max(position) FROM kept", &[], first::<Option<i64>>)?
            .flatten()
            .unwrap_or(0);
        let position = last + body.len() as i64 + OVERHEAD;
        let sql = "INSERT INTO kept VALUES (?, ?, ?, ?, ?) ON CONFLICT (key) \
            DO UPDATE SET position = excluded.position, time = excluded.time, expires = excluded.expires, body = excluded.body";
        self.run(sql, &[&key, &position, &now, &expires, &body])?;
        // The new row stays, even if it is larger than `max_bytes` by itself.
        let evict_through = position - (max_bytes as i64).max(position - last);
        self.sweep(
            "kept",
            "key",
            "position <= ? OR expires <= ?",
            &[&evict_through, &now],
        )
    }

    pub fn keep_longer(&self, key: &str, expires: i64) -> Result<(), Failure> {
        self.run(
            "UPDATE kept SET expires = ? WHERE key = ? AND expires < ?",
            &[&expires, &key, &expires],
        )
        .map(drop)
    }

    /// The value under `key`, and the time when it was kept.
    pub fn kept<T: DeserializeOwned>(&self, key: &str) -> Result<Option<(T, i64)>, Failure> {
        self.one(
            "SELECT body, time FROM kept WHERE key = ? AND expires > ?",
            &[&key, &clock::now()],
            |row| Ok((body(row)?, row.get(1)?)),
        )
    }
}
