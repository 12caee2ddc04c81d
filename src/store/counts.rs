//! Counts of the successful calls that have no audit record of their own.

use serde_json::json;

use super::{Kind, Record, Tx};
use crate::base::clock;
use crate::config::retention::Audit;
use crate::result::Failure;

impl Tx<'_> {
    /// Adds to a version's count of successes. `since` is stored only if this begins a new count.
    pub fn add_successes(
        &self,
        skill_id: &str,
        version: &str,
        since: i64,
        count: u32,
    ) -> Result<(), Failure> {
        self.lock("tallies", "")?;
        let sql = "INSERT INTO tallies VALUES (?, ?, ?, ?) ON CONFLICT (skill_id, version) DO UPDATE SET count = tallies.count + excluded.count";
        self.run(sql, &[&skill_id, &version, &since, &count])
            .map(drop)
    }

    /// Turns each count that is at least `count_every` old into an audit record. So does a jump of the wall clock
    /// either way, which loses nothing.
    pub fn record_counts(&self, bounds: &Audit) -> Result<(), Failure> {
        self.lock("tallies", "")?;
        let sql = "DELETE FROM tallies WHERE since <= ? OR since > ? RETURNING *";
        let now = clock::now();
        let period = clock::millis(bounds.count_every);
        let counts: Vec<(String, String, i64, i64)> =
            self.all(sql, &[&(now - period), &(now + period)], |row| {
                Ok((row.get(0)?, row.get(1)?, row.get(2)?, row.get(3)?))
            })?;
        counts
            .into_iter()
            .try_for_each(|(skill_id, version, since, count)| {
                let record = Record::new(Kind::Count, Record::OURSELVES).about(&skill_id, version);
                self.append(
                    record.with(json!({"successes": count, "since": clock::timestamp(since)})),
                )
            })
    }
}
