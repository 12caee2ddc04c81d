//! A call, as the rules of health see it.

use crate::store::{FailedInput, HealthState};

/// How many failures it takes to refuse a tick, and how many different inputs to refuse more than those inputs.
pub(super) const STRIKES: usize = 3;

#[derive(Clone, Debug, Default)]
pub struct Applicant {
    /// Unique to the call. A trial holds the lease with this name.
    pub lease: String,
    pub input_hash: String,
    /// Who answers for the input: a user, or a skill that calls this one. `None` for the operator, who may be calling
    /// for anyone.
    pub caller: Option<String>,
    /// Whether the call is never refused: it was forced, or it undoes a step.
    pub is_exempt: bool,
    pub is_tick: bool,
    pub is_probe: bool,
}

impl Applicant {
    /// Whether `failed` is this input's own record, for this caller.
    pub(super) fn owns(&self, failed: &FailedInput) -> bool {
        failed.input_hash == self.input_hash && failed.caller == self.caller
    }

    /// Whether the wait of `failed` applies to this call. Only the first wait that a caller causes applies to others.
    /// Otherwise a caller for whom a common input fails could keep it from them for good.
    pub(super) fn is_bound_by(&self, failed: &FailedInput) -> bool {
        let is_shared = failed.caller.is_none() || failed.waits == 1;
        self.owns(failed) || (is_shared && failed.input_hash == self.input_hash)
    }
}

/// Whether a failure on one of `caller`'s inputs is remembered. It is false for the operator.
pub(super) fn has_failed_for(state: &HealthState, caller: &Option<String>) -> bool {
    caller.is_some() && state.inputs.iter().any(|failed| failed.caller == *caller)
}
