//! What a flow needs from the code that runs it.

use crate::base::json::Json;
use crate::manifest::plan::{Action, Step};
use crate::result::CallResult;

/// A call that the flow asks for, to run a step or to undo it.
pub struct Order<'a> {
    pub step: &'a Step,
    pub action: &'a Action,
    pub input: Json,
    pub undoes: bool,
}

/// The outcome of one such call.
pub struct Answer {
    pub result: CallResult,
    /// Whether the call did, or may have done, work that must not be done twice.
    pub lasts: bool,
}

pub struct Means<Call, Save, Stop> {
    /// Calls a step's skill.
    pub call: Call,
    /// Saves the journal.
    pub keep: Save,
    /// Returns a failure if no further step may begin.
    pub stop: Stop,
}
