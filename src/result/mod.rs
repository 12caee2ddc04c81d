//! What a call gives back, whatever its front end.

mod call_result;
mod effect;
mod failure;
mod step;

pub use call_result::{CallResult, Denied, Fallback, Health, Isolation, OutputFile, Status, Usage};
pub use effect::Effect;
pub(crate) use failure::Code;
pub use failure::{Failure, Level, Source};
pub use step::StepResult;
