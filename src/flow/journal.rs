//! What a flow must remember to go on after a crash. A step that succeeded needs no entry: its own
//! claim gives its result again.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::failure::Failure;
use crate::json;

/// Larger details are not remembered.
const MAX_DETAILS: usize = 16 << 10;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Journal {
    /// By step. Without this, one that failed could succeed the next time, after its handler has run.
    pub failures: BTreeMap<String, Failure>,
    /// From when it begins to undo its steps.
    pub ending: Option<Ending>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Ending {
    pub failure: Failure,
    /// The steps that had begun.
    pub begun: Vec<String>,
}

pub fn brief(failure: &Failure) -> Failure {
    let mut failure = failure.clone();
    let is_unknown = failure.is_outcome_unknown();
    if failure
        .details
        .take_if(|details| json::to_string(details).len() > MAX_DETAILS)
        .is_some()
        && is_unknown
    {
        return failure.unknown();
    }
    failure
}
