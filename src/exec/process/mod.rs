//! The executor for a local program: each attempt is a new confined process, which the runner starts.

mod addresses;
mod attempt;
pub mod command;
pub mod environment;
mod executor;
pub mod hints;
mod invocation;
pub mod missing;
mod outputs;
mod own_files;
pub mod packaged;
mod prestart;
pub mod program;
mod reserved;
pub mod sandboxes;
pub mod script;
mod state;
mod system_files;
pub mod verdict;
pub mod view;
mod warm;
mod workspace;

pub use executor::Process;
