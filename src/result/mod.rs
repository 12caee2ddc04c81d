//! What a call gives back, whatever its front end.
//!
//! The serialized types here are public API, and are stored: whole results for duplicates and jobs, and their parts in
//! the audit log. Their JSON names must not change. Their doc comments are also the descriptions in the OpenAPI
//! document, so a note for maintainers goes in a plain comment.

mod call_result;
mod changes;
mod effect;
mod failure;
mod step;

pub use call_result::{CallResult, Denied, Fallback, Health, Isolation, OutputFile, Status, Usage};
pub use changes::{Change, ChangedFile, Changes};
pub use effect::Effect;
pub(crate) use failure::Code;
pub use failure::{Failure, Level, Source};
pub use step::StepResult;
