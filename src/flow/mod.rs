//! Runs a flow's plan. The pipeline supplies the functions that call a skill and save the journal.

mod held;
mod hooks;
mod journal;
pub mod mermaid;
mod report;
mod routing;
mod run;
mod running;
mod state;
mod undo;
mod values;

pub use held::result_size;
pub use hooks::{Hooks, StepCall, StepOutcome};
pub use journal::Journal;
pub use report::Report;
pub use run::run;
pub use state::MAX_HELD_BYTES;
