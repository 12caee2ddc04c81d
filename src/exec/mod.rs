//! Runs one attempt of a skill. [`Executor`] is the seam between the pipeline and each kind of skill.

mod activity;
mod api;
mod attempt;
mod definition;
mod executor;
mod files;
mod footprint;
mod host;
mod input;
mod interrupt;
mod names;
mod output_advice;
pub mod process;
mod protect;
mod transcript;

pub use activity::Activity;
pub use api::NestedCall;
pub use attempt::{Attempt, Attempted, Context, Observed, Output, Prestart, Warmup};
pub use definition::{Definition, Published};
pub use executor::Executor;
pub use files::out_folder::{Delivered, OutFolder};
pub use files::paths::resolve;
pub use files::recover::recover;
pub use footprint::Footprint;
pub use host::Host;
pub use input::Input;
pub use interrupt::{Interrupt, cancelled_early};
pub use names::Names;
pub use output_advice::output_advice;
pub use transcript::{Streams, Transcript};
