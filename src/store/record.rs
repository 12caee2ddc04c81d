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
#[value(rename_all = "snake_case")]
pub enum Kind {
    #[default]
    #[serde(rename = "call")]
    Call,
    #[serde(rename = "probe")]
    Probe,
    #[serde(rename = "count")]
    Count,
    #[serde(rename = "publish")]
    Publish,
    #[serde(rename = "grant")]
    Grant,
    #[serde(rename = "promote")]
    Promote,
    #[serde(rename = "trial_passed")]
    TrialPassed,
    #[serde(rename = "rollback")]
    Rollback,
    #[serde(rename = "canary")]
    Canary,
    #[serde(rename = "canary_ramped")]
    CanaryRamped,
    #[serde(rename = "canary_withdrawn")]
    CanaryWithdrawn,
    #[serde(rename = "deprecate")]
    Deprecate,
    #[serde(rename = "remove")]
    Remove,
    #[serde(rename = "sla_breach")]
    SlaBreach,
    #[serde(rename = "sla_restored")]
    SlaRestored,
    #[serde(rename = "rule")]
    Rule,
    #[serde(rename = "health_reset")]
    HealthReset,
    #[serde(rename = "token_create")]
    TokenCreate,
    #[serde(rename = "token_revoke")]
    TokenRevoke,
    #[serde(rename = "refusal")]
    Refusal,
    #[serde(rename = "messages_dropped")]
    MessagesDropped,
    #[serde(rename = "prune")]
    Prune,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct Record {
    #[serde(rename = "seq")]
    pub seq: i64,
    /// The node whose chain holds this record, if the store has several.
    #[serde(rename = "node", skip_serializing_if = "String::is_empty")]
    pub node: String,
    #[serde(rename = "time")]
    pub time: String,
    #[serde(rename = "kind")]
    pub kind: Kind,
    #[serde(rename = "caller")]
    pub caller: String,
    #[serde(rename = "user_id", skip_serializing_if = "Option::is_none")]
    pub user_id: Option<String>,
    #[serde(rename = "skill_id", skip_serializing_if = "Option::is_none")]
    pub skill_id: Option<String>,
    #[serde(rename = "version", skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    #[serde(rename = "digest", skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
    #[serde(rename = "path", skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    #[serde(rename = "execution_id", skip_serializing_if = "Option::is_none")]
    pub execution_id: Option<String>,
    #[serde(rename = "trace_id", skip_serializing_if = "Option::is_none")]
    pub trace_id: Option<String>,
    #[serde(rename = "status", skip_serializing_if = "Option::is_none")]
    pub status: Option<String>,
    #[serde(rename = "code", skip_serializing_if = "Option::is_none")]
    pub code: Option<String>,
    /// Who reported `code`. A skill may use any code, even one of the supervisor's.
    #[serde(rename = "source", skip_serializing_if = "Option::is_none")]
    pub source: Option<crate::result::Source>,
    #[serde(rename = "attempts", skip_serializing_if = "Option::is_none")]
    pub attempts: Option<u32>,
    #[serde(rename = "duration_ms", skip_serializing_if = "Option::is_none")]
    pub duration_ms: Option<f64>,
    #[serde(rename = "input_hash", skip_serializing_if = "Option::is_none")]
    pub input_hash: Option<String>,
    #[serde(rename = "output_hash", skip_serializing_if = "Option::is_none")]
    pub output_hash: Option<String>,
    #[serde(rename = "fields", skip_serializing_if = "BTreeMap::is_empty")]
    pub fields: BTreeMap<String, String>,
    #[serde(rename = "duplicate_of", skip_serializing_if = "Option::is_none")]
    pub duplicate_of: Option<String>,
    #[serde(rename = "fallback", skip_serializing_if = "Option::is_none")]
    pub fallback: Option<String>,
    #[serde(rename = "standby_for", skip_serializing_if = "Option::is_none")]
    pub standby_for: Option<String>,
    /// The id of the flow step that this call runs or undoes.
    #[serde(rename = "step", skip_serializing_if = "Option::is_none")]
    pub step: Option<String>,
    #[serde(rename = "alert", skip_serializing_if = "Option::is_none")]
    pub alert: Option<Alert>,
    #[serde(rename = "details", skip_serializing_if = "Value::is_null")]
    pub details: Value,
    /// The hash of the previous record in the chain.
    #[serde(rename = "prev")]
    pub prev: String,
}

/// Something for the operator to look into.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Alert {
    #[serde(rename = "trace_id")]
    pub trace_id: String,
    /// The input hashes of the skill's last three calls, this one last.
    #[serde(rename = "input_hashes")]
    pub input_hashes: Vec<String>,
}

/// One attempt of a call, for `sandbox logs`.
#[derive(Debug, Deserialize, Serialize, JsonSchema)]
pub struct Attempt {
    #[serde(rename = "attempt")]
    pub attempt: u32,
    #[serde(rename = "time")]
    pub time: String,
    #[serde(rename = "backoff_delay_ms")]
    pub backoff_delay_ms: u64,
    #[serde(rename = "duration_ms")]
    pub duration_ms: f64,
    #[serde(rename = "status")]
    pub status: String,
    #[serde(rename = "code", default, skip_serializing_if = "Option::is_none")]
    pub code: Option<String>,
    /// What the attempt was denied, each as its kind and its name.
    #[serde(rename = "denied", default, skip_serializing_if = "Vec::is_empty")]
    pub denied: Vec<String>,
    #[serde(rename = "stderr", default, skip_serializing_if = "String::is_empty")]
    pub stderr: String,
}

impl Kind {
    pub fn name(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().into()
    }
}

impl Record {
    /// The `caller` of events that the supervisor causes by itself.
    pub const OURSELVES: &str = access::OURSELVES;

    /// A record with the current time. `seq`, `node` and `prev` are set when it is appended.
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
