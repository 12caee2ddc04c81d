//! What a flow must remember to go on after a crash. A step's payload is not here: its own claim gives
//! that again.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::base::json;
use crate::result::Failure;

/// Larger details are not remembered.
const MAX_DETAILS: usize = 16 << 10;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Journal {
    /// A later run asks how each of these went, whatever else has failed.
    pub begun: BTreeSet<String>,
    /// By step. Without this, one that failed could succeed the next time, after its handler has run.
    pub failures: BTreeMap<String, Failure>,
    /// The flow's failure, from when it begins to undo its steps.
    pub ending: Option<Failure>,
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
