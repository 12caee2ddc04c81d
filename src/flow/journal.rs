//! What a flow stores so that it can resume after a crash. Steps' payloads are not here: a resumed flow gets each from
//! that step's own claim.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::base::json;
use crate::result::Failure;

/// The most bytes of a failure's details that the journal holds.
const MAX_DETAILS: usize = 16 << 10;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Journal {
    /// The ids of the steps that have begun. A later run learns the outcome of each, whatever else has failed.
    #[serde(rename = "begun")]
    pub begun: BTreeSet<String>,
    /// Each failed step's failure, by id. Without this, a step could succeed in a later run after its handler has run.
    #[serde(rename = "failures")]
    pub failures: BTreeMap<String, Failure>,
    /// The flow's failure, set when the flow begins to undo its steps.
    #[serde(rename = "ending")]
    pub ending: Option<Failure>,
    /// The ids of the failed steps that are flows with an unfinished undo.
    #[serde(rename = "unfinished", skip_serializing_if = "BTreeSet::is_empty")]
    pub unfinished: BTreeSet<String>,
}

/// The failure as the journal holds it. One whose outcome is unknown still says so after its details are removed.
pub fn without_large_details(failure: &Failure) -> Failure {
    let mut failure = failure.clone();
    let is_unknown = failure.is_outcome_unknown();
    let removed = failure
        .details
        .take_if(|details| json::to_string(details).len() > MAX_DETAILS);
    if removed.is_some() && is_unknown {
        return failure.with_unknown_outcome();
    }
    failure
}
