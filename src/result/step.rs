//! What a flow's result says of each step.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How one step of a flow went.
// Stored, so its JSON names must not change.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct StepResult {
    /// The step's id in the flow's file.
    pub id: String,
    /// A result's status, or `skipped`.
    pub status: String,
    /// How many times the step's program was started.
    pub attempts: u32,
    /// Wall time.
    pub duration_ms: f64,
    /// The error's code, if the step failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<String>,
    /// The id of the step's call, for `sandbox logs`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub execution_id: Option<String>,
    /// Whether the step had finished in an earlier run, and did not run again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub deduplicated: bool,
    /// The result of the call that undoes the step, if that call was made.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub undo: Option<Box<StepResult>>,
    /// Whether the step's undo, or one within the step, has failed and is tried again if the same call is made again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unfinished: bool,
}
