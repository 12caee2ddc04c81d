//! Tasks that only one of the processes that share the store should do, such as sending a webhook.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Tx;
use super::row::body;
use crate::base::{clock, json};
use crate::result::Failure;

impl Tx<'_> {
    /// Reserves the task `key` for a time. Returns false if an earlier reservation has not yet expired.
    pub fn reserve_task(&self, key: &str, lifetime: Duration) -> Result<bool, Failure> {
        let now = self.now()?.earliest;
        let sql = "INSERT INTO done VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET expires = excluded.expires WHERE done.expires <= ?";
        let is_reserved = self.run(sql, &[&key, &(now + clock::millis(lifetime)), &now])? > 0;
        self.sweep("done", "key", "expires <= ?", &[&now])?;
        Ok(is_reserved)
    }

    /// The value that was chosen for `key`. If none has been, that is `proposed` from now on.
    pub fn choose_once<T: Serialize + DeserializeOwned>(
        &self,
        key: &str,
        proposed: T,
    ) -> Result<T, Failure> {
        let sql = "INSERT INTO choices VALUES (?, ?) ON CONFLICT (key) DO NOTHING";
        self.run(sql, &[&key, &json::to_string(&proposed)])?;
        let chosen = self.one("SELECT body FROM choices WHERE key = ?", &[&key], body)?;
        Ok(chosen.unwrap_or(proposed))
    }

    /// Ends a reservation after `delay`, so that the task can be tried again.
    #[cfg(feature = "snapshots")]
    pub fn retry_task_after(&self, key: &str, delay: Duration) -> Result<(), Failure> {
        let expires = self.now()?.earliest + clock::millis(delay);
        self.run(
            "UPDATE done SET expires = ? WHERE key = ?",
            &[&expires, &key],
        )
        .map(drop)
    }
}
