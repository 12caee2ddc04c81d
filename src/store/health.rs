//! Each skill's health, as it is stored. `pipeline::health` decides how it changes. A key is a manifest's absolute
//! path, or `ID@VERSION`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Tx;
use super::row::body;
use crate::base::json;
use crate::result::Failure;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct HealthRecord {
    #[serde(rename = "skill_id")]
    pub skill_id: String,
    #[serde(rename = "version")]
    pub version: String,
    /// The digests of the files and the grants that `state` applies to. Both are empty while `state` is the default.
    #[serde(rename = "content_digest")]
    pub content_digest: String,
    #[serde(rename = "grants_digest")]
    pub grants_digest: String,
    #[serde(rename = "standing")]
    pub state: HealthState,
}

/// A skill's recent failures. The default is a healthy skill that has had none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct HealthState {
    /// Timeouts in a row.
    #[serde(rename = "timeouts")]
    pub timeouts: u32,
    /// Failed probes in a row.
    #[serde(rename = "probes")]
    pub probes: u32,
    /// Present while the skill is unhealthy. Its wait, if it has one, applies to every call.
    #[serde(rename = "outage")]
    pub outage: Option<Outage>,
    /// The callers who have had a wait of their own, the most recent last.
    #[serde(rename = "suspects")]
    pub suspects: Vec<Suspect>,
    /// The inputs that the skill has failed on, the most recent last.
    #[serde(rename = "inputs", default, skip_serializing_if = "Vec::is_empty")]
    pub inputs: Vec<FailedInput>,
    /// The latest trial. It is running only while its lease is held.
    #[serde(rename = "trial", default, skip_serializing_if = "Option::is_none")]
    pub trial: Option<Trial>,
}

/// A caller whose calls failed, and a wait that applies to that caller alone.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Suspect {
    #[serde(rename = "caller")]
    pub caller: String,
    #[serde(rename = "outage")]
    pub outage: Outage,
}

/// An input that the skill failed on for one caller, and that input's wait.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct FailedInput {
    #[serde(rename = "input_hash")]
    pub input_hash: String,
    /// `None` for the operator.
    #[serde(rename = "caller")]
    pub caller: Option<String>,
    /// Whether a probe sent it.
    #[serde(rename = "probe")]
    pub is_probe: bool,
    /// How often in a row it has failed.
    #[serde(rename = "failures")]
    pub failures: u32,
    /// How many waits it has been given.
    #[serde(rename = "waits")]
    pub waits: u32,
    /// Whether it has failed since the skill's last good answer to any input.
    #[serde(rename = "in_streak")]
    pub is_in_streak: bool,
    /// Whether it counts towards refusing every call. It does not if the skill had already failed for its caller.
    #[serde(rename = "evidence")]
    pub counts_for_everyone: bool,
    #[serde(rename = "outage")]
    pub outage: Outage,
}

/// A call of an unhealthy skill that other calls wait for.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Trial {
    /// The name of the lease that the call holds.
    #[serde(rename = "lease")]
    pub lease: String,
    /// `None` for the operator.
    #[serde(rename = "caller")]
    pub caller: Option<String>,
}

/// A run of failures, and the wait that follows it. Times are in milliseconds.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Outage {
    /// The code of the last failure.
    #[serde(rename = "cause")]
    pub cause: String,
    #[serde(rename = "since")]
    pub since: i64,
    /// When `next_trial` was set.
    #[serde(rename = "decided")]
    pub decided: i64,
    /// The backoff after the last failure.
    #[serde(rename = "wait")]
    pub wait: i64,
    /// When the wait ends. It equals `decided` if no wait was imposed.
    #[serde(rename = "next_trial")]
    pub next_trial: i64,
}

impl Outage {
    /// The clock may go back this far without ending a wait, so that a small correction does not.
    const CLOCK_SLACK_MS: i64 = 60_000;

    /// Whether a wait was imposed. It may be over.
    pub fn has_wait(&self) -> bool {
        self.next_trial > self.decided
    }

    /// Whether the wait refuses calls at `now`.
    pub fn is_in_force(&self, now: i64) -> bool {
        self.has_wait() && self.is_recent(0, now)
    }

    /// Whether the wait is not over, or has been over for less than `margin`. An edge device's clock may go back by
    /// years when it boots, so a time long before the wait was decided counts as long after it.
    pub fn is_recent(&self, margin: i64, now: i64) -> bool {
        (self.decided - Self::CLOCK_SLACK_MS..self.next_trial.saturating_add(margin)).contains(&now)
    }
}

impl Tx<'_> {
    pub fn health(&self, key: &Path) -> Result<Option<HealthRecord>, Failure> {
        self.lock("health", &key.to_string_lossy())?;
        self.one(
            "SELECT body FROM health WHERE skill = ?",
            &[&bytes(key)],
            body,
        )
    }

    /// Every record with its key, ordered by skill id.
    pub fn all_health(&self) -> Result<Vec<(PathBuf, HealthRecord)>, Failure> {
        self.all(
            "SELECT body, skill FROM health ORDER BY body ->> 'skill_id', skill",
            &[],
            |row| {
                Ok((
                    OsStr::from_bytes(&row.get::<Vec<u8>>(1)?).into(),
                    body(row)?,
                ))
            },
        )
    }

    pub fn remove_health(&self, key: &Path) -> Result<(), Failure> {
        self.run("DELETE FROM health WHERE skill = ?", &[&bytes(key)])
            .map(drop)
    }

    pub fn set_health(&self, key: &Path, record: &HealthRecord) -> Result<(), Failure> {
        self.run(
            "INSERT INTO health VALUES (?, ?) ON CONFLICT (skill) DO UPDATE SET body = excluded.body",
            &[&bytes(key), &json::to_string(record)],
        )
        .map(drop)
    }
}

fn bytes(key: &Path) -> &[u8] {
    key.as_os_str().as_bytes()
}
