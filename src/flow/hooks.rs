//! What a flow needs from the code that runs it.

use crate::base::json::Json;
use crate::manifest::plan::{Action, Step};
use crate::result::CallResult;

/// A call that the flow asks for, to run a step or to undo it.
pub struct StepCall<'a> {
    pub step: &'a Step,
    pub action: &'a Action,
    pub input: Json,
    pub is_undo: bool,
}

/// The outcome of one such call.
pub struct StepOutcome {
    pub result: CallResult,
    /// Whether the call did, or may have done, work that must not be done twice.
    pub must_not_repeat: bool,
    /// Whether a later run of the flow could finish an undo that this call left undone: the call is that undo, or a
    /// flow with such an undo.
    pub is_unfinished: bool,
}

pub struct Hooks<Call, Save, Stop> {
    /// Calls a step's skill.
    pub call: Call,
    /// Saves the journal.
    pub save_journal: Save,
    /// Returns a failure if no further step may begin.
    pub stop_reason: Stop,
}
