//! Keeps the store's clock in the table `clock`.

use std::time::UNIX_EPOCH;

use super::steady::{Now, SETTLE_TIME, SteadyClock};
use crate::base::{clock, json};
use crate::result::{Code, Failure};
use crate::store::row::first;
use crate::store::tx::{Mode, Tx};

impl Tx<'_> {
    /// The present. It is the same throughout a transaction.
    pub fn now(&self) -> Result<Now, Failure> {
        if let Some(now) = self.now.get() {
            return Ok(*now);
        }
        let now = self.advance_clock()?;
        Ok(*self.now.get_or_init(|| now))
    }

    fn advance_clock(&self) -> Result<Now, Failure> {
        let sql = self.by_backend(
            "SELECT body, NULL FROM clock",
            "SELECT body, CAST(extract(epoch FROM clock_timestamp()) * 1000 AS BIGINT) FROM clock",
        );
        let row: Option<(String, Option<i64>)> =
            self.one(sql, &[], |row| Ok((row.get(0)?, row.get(1)?)))?;
        let (body, servers_wall) =
            row.ok_or_else(|| Code::STORE_UNAVAILABLE.because("the store has lost its clock"))?;
        let mut reading = (self.clocks)();
        if let Some(wall) = servers_wall {
            // All nodes go by one wall clock. The last reading may be that of a node which is still running, so this
            // node's uptime proves nothing.
            reading.wall = wall;
            reading.since_other_boot = SETTLE_TIME;
        }
        let stored = serde_json::from_str::<SteadyClock>(&body).ok();
        let clock = match &stored {
            Some(stored) => stored.advance(&reading),
            None => SteadyClock::start(self.last_used(reading.wall)?, &reading),
        };
        if self.mode != Mode::Read && stored.is_none_or(|stored| clock.is_worth_saving(&stored)) {
            // If another node is saving the clock, its reading is as good as this one.
            let sql = self.by_backend(
                "UPDATE clock SET body = ? WHERE body = ?",
                "UPDATE clock SET body = ? WHERE body IN (SELECT body FROM clock WHERE body = ? FOR UPDATE SKIP LOCKED)",
            );
            self.run(sql, &[&json::to_string(&clock), &body])?;
        }
        Ok(clock.now())
    }

    /// When a store with no clock was last written, or `wall` if it is new. Format 1 took its expiries from the wall
    /// clock, so the store's clock goes on from that time. Either that time or `wall` may be wrong.
    fn last_used(&self, wall: i64) -> Result<i64, Failure> {
        let record_time = |sql: &str, params| {
            let text = self.one(sql, params, first::<Option<String>>)?.flatten();
            let time = text.and_then(|text| humantime::parse_rfc3339(&text).ok());
            Ok::<_, Failure>(time.and_then(|time| time.duration_since(UNIX_EPOCH).ok()))
        };
        let row = self.by_backend("seq", "id");
        let last = format!("SELECT time FROM audit ORDER BY {row} DESC LIMIT 1");
        let newest = "SELECT max(time) FROM audit WHERE time <= ?";
        let until = clock::timestamp(wall);
        let record = record_time(&last, &[])?.max(record_time(newest, &[&until])?);
        let result = self.one(
            "SELECT max(time) FROM kept WHERE time <= ?",
            &[&wall],
            first,
        )?;
        Ok(record
            .map(clock::millis)
            .max(result.flatten())
            .unwrap_or(wall))
    }
}
