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
    #[serde(rename = "outage")]
    pub outage: Option<Outage>,
    /// The callers whose calls made the skill unhealthy, the most recent last.
    #[serde(rename = "suspects")]
    pub suspects: Vec<Suspect>,
}

/// A caller whose call made the skill unhealthy, and an outage that applies to that caller alone.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Suspect {
    #[serde(rename = "caller")]
    pub caller: String,
    #[serde(rename = "outage")]
    pub outage: Outage,
}

/// A period in which a skill is unhealthy. Times are in milliseconds.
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
    #[serde(rename = "next_trial")]
    pub next_trial: i64,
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
