//! The pipeline that every call goes through, whatever its front end. `run.rs` has all of it from top to bottom, and
//! most other files are one of its stages.

mod admission;
mod api;
mod authenticate;
mod authorize;
mod call;
mod capacity;
mod claim;
pub mod contract;
mod counts;
pub mod dispatch;
mod fallback;
mod flow_run;
mod health;
mod health_record;
pub mod job;
mod limiter;
pub mod memory;
mod nesting;
mod permit;
mod pins;
mod record;
mod repeats;
mod report;
mod request;
mod resolve;
mod retry;
mod rules;
mod run;
mod sandbox;
mod steps;
mod supervisor;
mod trial;
mod undo_time;
mod unsaved_health;

pub use api::without_admin_details;
pub use authenticate::{Authenticated, authenticate, authenticate_blocking};
pub use capacity::Capacity;
pub use contract::parse_input;
pub use repeats::Repeats;
pub use report::Report;
pub(crate) use request::Purpose;
pub use request::{Request, Target};
pub use run::run_until;
pub use sandbox::Sandbox;
pub use supervisor::{ServerContext, Storage, Supervisor};
