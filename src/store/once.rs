//! Tasks that only one of the processes that share the store should do, such as sending a webhook.

use super::Tx;
use crate::base::clock;
use crate::result::Failure;

impl Tx<'_> {
    /// Reserves the task `key` until `expires`. Returns false if an earlier reservation has not yet expired.
    pub fn reserve_task(&self, key: &str, expires: i64) -> Result<bool, Failure> {
        let sql = "INSERT INTO done VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET expires = excluded.expires WHERE done.expires <= ?";
        let is_reserved = self.run(sql, &[&key, &expires, &clock::now()])? > 0;
        self.sweep("done", "key", "expires <= ?", &[&clock::now()])?;
        Ok(is_reserved)
    }

    /// Changes when a reservation expires, so that the task can be tried again sooner.
    #[cfg(feature = "snapshots")]
    pub fn set_task_expiry(&self, key: &str, expires: i64) -> Result<(), Failure> {
        self.run(
            "UPDATE done SET expires = ? WHERE key = ?",
            &[&expires, &key],
        )
        .map(drop)
    }
}
