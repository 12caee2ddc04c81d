//! Run a skill that nobody vouches for: one call, one confined process, one JSON result.
//!
//! ```
//! use sandbox::{Grants, Sandbox, Status};
//! use serde_json::json;
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), sandbox::Failure> {
//! let sandbox = Sandbox::stateless();
//! let grants = Grants::new().limit("memory", "64MiB");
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

mod access;
mod admin;
mod author;
mod broker;
mod call;
#[doc(hidden)]
pub mod cli;
mod clock;
mod config;
mod failure;
mod flow;
mod home;
mod host;
mod json;
mod mask;
#[cfg(feature = "oci")]
mod oci;
mod pace;
mod progress;
mod search;
mod serve;
mod skill;
mod stats;
mod store;
mod sync;
mod text;
mod tls;

pub use call::{
    CallResult, Denied, Fallback, Health, Isolation, OutputFile, Request, Sandbox, Status, Usage,
};
pub use failure::{Failure, Level, Source};
pub use flow::StepResult;
pub use json::Json;
pub use skill::{Grants, Skill};
