//! The executor for a local program: each attempt is a new confined process, which the runner starts.

mod attempt;
pub mod command;
pub mod environment;
mod executor;
pub mod hints;
mod invocation;
mod outputs;
pub mod program;
pub mod sandboxes;
pub mod script;
mod state;
pub mod verdict;
pub mod view;

pub use executor::Process;
