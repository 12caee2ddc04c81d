//! What the audit log says of one event. docs/audit.md describes each key.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::base::clock;
use crate::policy::access;

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema, clap::ValueEnum,
)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Kind {
    #[default]
    Call,
    Probe,
    Count,
    Publish,
    Promote,
    Rollback,
    Canary,
    CanaryRamped,
    CanaryWithdrawn,
    Deprecate,
    Remove,
    SlaBreach,
    SlaRestored,
    Rule,
    HealthReset,
    TokenCreate,
    TokenRevoke,
    Refusal,
    Prune,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct Record {
    pub seq: i64,
    /// Whose chain it is in, where there are several.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub node: String,
    pub time: String,
    pub kind: Kind,
    pub caller: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub skill_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub execution_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trace_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<String>,
    /// Whose code it is, as a skill may use any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<crate::result::Source>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attempts: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input_hash: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_hash: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub fields: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duplicate_of: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fallback: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub standby_for: Option<String>,
    /// The id of the flow's step that it is, or undoes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alert: Option<Alert>,
    #[serde(skip_serializing_if = "Value::is_null")]
    pub details: Value,
    /// The hash of the record before it.
    pub prev: String,
}

/// Something for the operator to look into.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Alert {
    pub trace_id: String,
    /// Of the skill's last three calls, this one last.
    pub input_hashes: Vec<String>,
}

/// One try of a call, for `sandbox logs`.
#[derive(Debug, Deserialize, Serialize, JsonSchema)]
pub struct Attempt {
    pub attempt: u32,
    pub time: String,
    pub backoff_delay_ms: u64,
    pub duration_ms: f64,
    pub status: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<String>,
    /// Each as its kind and its name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub denied: Vec<String>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub stderr: String,
}

impl Kind {
    pub fn name(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().into()
    }
}

impl Record {
    /// The `caller` of what nobody asked for.
    pub const OURSELVES: &str = access::OURSELVES;

    /// A record of this moment. The log gives it its place.
    pub fn new(kind: Kind, caller: &str) -> Self {
        Self {
            time: clock::timestamp(clock::now()),
            kind,
            caller: caller.into(),
            ..Self::default()
        }
    }

    pub fn about(self, skill_id: &str, version: impl ToString) -> Self {
        Self {
            skill_id: Some(skill_id.into()),
            version: Some(version.to_string()),
            ..self
        }
    }

    pub fn with(self, details: Value) -> Self {
        Self { details, ..self }
    }
}
