//! Each skill's health, as it is stored. `call::health` decides what it becomes. A key is a
//! manifest's absolute path, or `ID@VERSION`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Tx, body};
use crate::base::json;
use crate::result::Failure;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct HealthRecord {
    pub skill_id: String,
    pub version: String,
    /// What `state` is about. Both are empty while there is nothing against the skill.
    pub content_digest: String,
    pub grants_digest: String,
    #[serde(rename = "standing")]
    pub state: HealthState,
}

/// What there is against a skill. The default is nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct HealthState {
    /// Timeouts in a row.
    pub timeouts: u32,
    /// Failed probes in a row.
    pub probes: u32,
    pub outage: Option<Outage>,
    /// The most recent last.
    pub suspects: Vec<Suspect>,
}

/// A caller whose call made it unhealthy, with an outage of their own.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Suspect {
    pub caller: String,
    pub outage: Outage,
}

/// A time of being unhealthy.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Outage {
    /// The code of the last failure.
    pub cause: String,
    pub since: i64,
    /// When `next_trial` was set.
    pub decided: i64,
    /// The wait that the last failure earned.
    pub wait: i64,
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

    /// Every record with its key, by id.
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

    pub fn forget_health(&self, key: &Path) -> Result<(), Failure> {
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
