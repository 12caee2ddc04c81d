//! Jobs: who asked for what. The queue only says when each is to be run, so it can neither forge one nor lose one.

use serde::{Deserialize, Serialize};

use super::tx::first;
use super::{Tx, body};
use crate::base::{clock, json};
use crate::policy::access::Caller;
use crate::result::Failure;

/// A request, but for its input.
#[derive(Deserialize, Serialize)]
pub struct Job {
    pub skill: String,
    pub caller: Caller,
    pub user: Option<String>,
    pub confirm: bool,
    pub canary: bool,
    pub key: Option<String>,
    pub session_id: Option<String>,
    pub parent: Option<(String, String)>,
}

impl Tx<'_> {
    pub fn add_job(&self, id: &str, job: &Job, input: &[u8]) -> Result<(), Failure> {
        let body = json::to_string(job);
        let now = clock::now();
        self.run(
            "INSERT INTO jobs VALUES (?, ?, NULL, ?, ?, ?)",
            &[
                &id,
                &now,
                &((body.len() + input.len()) as i64),
                &body,
                &input,
            ],
        )?;
        self.sweep("jobs", "id", "expires <= ?", &[&now])
    }

    /// With whether it has ended.
    pub fn job(&self, id: &str) -> Result<Option<(Job, bool)>, Failure> {
        self.one(
            "SELECT body, expires IS NOT NULL FROM jobs WHERE id = ?",
            &[&id],
            |row| Ok((body(row)?, row.get(1)?)),
        )
    }

    /// With its input, unless it has ended.
    pub fn open_job(&self, id: &str) -> Result<Option<(Job, Vec<u8>)>, Failure> {
        self.one(
            "SELECT body, input FROM jobs WHERE id = ? AND expires IS NULL",
            &[&id],
            |row| Ok((body(row)?, row.get(1)?)),
        )
    }

    /// Returns whether it had not ended already.
    pub fn end_job(&self, id: &str, expires: i64) -> Result<bool, Failure> {
        Ok(self.run(
            "UPDATE jobs SET expires = ?, input = NULL WHERE id = ? AND expires IS NULL",
            &[&expires, &id],
        )? > 0)
    }

    /// The bytes of the jobs that have not ended.
    pub fn backlog(&self) -> Result<u64, Failure> {
        let sum = self.one(
            "SELECT CAST(sum(size) AS BIGINT) FROM jobs WHERE expires IS NULL",
            &[],
            first::<Option<i64>>,
        )?;
        Ok(sum.flatten().unwrap_or_default() as u64)
    }

    /// The ids of those that were added before `time`, the oldest first.
    pub fn open_jobs(&self, time: i64) -> Result<Vec<String>, Failure> {
        self.all(
            "SELECT id FROM jobs WHERE expires IS NULL AND time < ? ORDER BY time",
            &[&time],
            first,
        )
    }
}
