//! Run a skill that nobody vouches for: one call, one confined process, one JSON result.
//!
//! ```
//! use sandbox::{Grants, Sandbox, Status};
//! use serde_json::json;
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), sandbox::Failure> {
//! let sandbox = Sandbox::stateless();
//! let grants = Grants::new().policy("default").limit("memory", "64MiB");
//! # let grants = grants.allow_weak_isolation();
//! let skill = sandbox.load("skills/system-load", &grants)?;
//! let result = sandbox.call(&skill, json!({})).await;
//!
//! assert_eq!(result.status, Status::Success);
//! assert!(result.payload.unwrap()["uptime_seconds"].is_number());
//! # Ok(())
//! # }
//! ```
//!
//! Calls need a Tokio runtime with I/O and time enabled. The first one executes the current program
//! again, to get a small process to fork from; that copy never reaches `main`.

mod admin;
mod author;
mod base;
mod broker;
mod bundle;
#[doc(hidden)]
pub mod cli;
mod config;
mod exec;
mod flow;
mod install;
mod manifest;
#[cfg(feature = "oci")]
mod oci;
mod packages;
mod pipeline;
mod policy;
mod registry;
mod result;
mod schema;
mod search;
mod serve;
mod store;
mod workspace;

pub use base::json::Json;
pub use pipeline::{Request, Sandbox};
pub use policy::Grants;
pub use registry::Skill;
pub use result::{
    CallResult, Change, ChangedFile, Changes, Denied, Failure, Fallback, Health, Isolation, Level,
    OutputFile, Source, Status, StepResult, Usage,
};
pub use workspace::Workspace;
