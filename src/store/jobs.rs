//! Jobs: who asked for which call. The queue only says when to run each job, so it can neither forge nor lose one.

use serde::{Deserialize, Serialize};

use super::Tx;
use super::row::{body, first};
use crate::base::{clock, json};
use crate::policy::access::Caller;
use crate::result::Failure;

/// A call's request, without its input.
#[derive(Deserialize, Serialize)]
pub struct Job {
    #[serde(rename = "skill")]
    pub skill: String,
    #[serde(rename = "caller")]
    pub caller: Caller,
    #[serde(rename = "user")]
    pub user: Option<String>,
    #[serde(rename = "confirm")]
    pub confirm: bool,
    #[serde(rename = "canary")]
    pub canary: bool,
    #[serde(rename = "key")]
    pub key: Option<String>,
    #[serde(rename = "session_id")]
    pub session_id: Option<String>,
    #[serde(rename = "parent")]
    pub parent: Option<(String, String)>,
}

impl Tx<'_> {
    pub fn add_job(&self, id: &str, job: &Job, input: &[u8]) -> Result<(), Failure> {
        let body = json::to_string(job);
        self.run(
            "INSERT INTO jobs VALUES (?, ?, NULL, ?, ?, ?)",
            &[
                &id,
                &clock::now(),
                &((body.len() + input.len()) as i64),
                &body,
                &input,
            ],
        )?;
        self.sweep("jobs", "id", "expires <= ?", &[&self.now()?.earliest])
    }

    /// The job, and whether it has ended.
    pub fn job(&self, id: &str) -> Result<Option<(Job, bool)>, Failure> {
        self.one(
            "SELECT body, expires IS NOT NULL FROM jobs WHERE id = ?",
            &[&id],
            |row| Ok((body(row)?, row.get(1)?)),
        )
    }

    /// The job and its input, unless the job has ended.
    pub fn open_job(&self, id: &str) -> Result<Option<(Job, Vec<u8>)>, Failure> {
        self.one(
            "SELECT body, input FROM jobs WHERE id = ? AND expires IS NULL",
            &[&id],
            |row| Ok((body(row)?, row.get(1)?)),
        )
    }

    /// Ends the job, and drops its input. Returns false if there was no such job still open.
    pub fn end_job(&self, id: &str, expires: i64) -> Result<bool, Failure> {
        Ok(self.run(
            "UPDATE jobs SET expires = ?, input = NULL WHERE id = ? AND expires IS NULL",
            &[&expires, &id],
        )? > 0)
    }

    /// The total size in bytes of the jobs that have not ended.
    pub fn backlog(&self) -> Result<u64, Failure> {
        let sum = self.one(
            "SELECT CAST(sum(size) AS BIGINT) FROM jobs WHERE expires IS NULL",
            &[],
            first::<Option<i64>>,
        )?;
        Ok(sum.flatten().unwrap_or_default() as u64)
    }

    /// The ids of the open jobs that were added before `time`, oldest first. If a job seems to have been added
    /// after the present, the wall clock has gone back, and that job counts too.
    pub fn open_jobs(&self, time: i64) -> Result<Vec<String>, Failure> {
        self.all(
            "SELECT id FROM jobs WHERE expires IS NULL AND (time < ? OR time > ?) ORDER BY time",
            &[&time, &clock::now()],
            first,
        )
    }
}
