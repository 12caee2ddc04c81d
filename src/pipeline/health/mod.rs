//! Decides when a skill becomes unhealthy, and which calls are refused. These are pure functions of the stored state
//! and the time, which is in milliseconds since 1970. `docs/health.md` has the rules.

mod admit;
mod applicant;
mod observe;
mod signal;
#[cfg(test)]
mod tests;

pub use admit::{Admission, Scope, admit};
pub use applicant::Applicant;
pub use observe::observe;
pub use signal::Signal;
