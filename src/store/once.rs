//! Tasks that only one of the processes that share the store should do, such as sending a webhook.

use std::time::Duration;

use super::Tx;
use crate::base::clock;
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
