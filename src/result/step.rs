//! What a flow's result says of each step.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How one step of a flow went.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct StepResult {
    /// As the flow's file has it.
    pub id: String,
    /// A result's status, or `skipped`.
    pub status: String,
    /// How often its program was started.
    pub attempts: u32,
    /// Wall time.
    pub duration_ms: f64,
    /// Its error's, if it failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<String>,
    /// That of its call, for `sandbox logs`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub execution_id: Option<String>,
    /// Whether it had finished in an earlier run, and did not run again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub deduplicated: bool,
    /// How the call that undoes it went, if that was made.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub undo: Option<Box<StepResult>>,
}
