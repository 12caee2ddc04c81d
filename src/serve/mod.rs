//! The long-running commands: `sandbox serve`, `sandbox mcp` and `sandbox worker`.
//!
//! Each calls [`start()`] to get a [`Server`], and then runs one front end on it: [`listen::serve`] for HTTP,
//! [`mcp::over_stdio`], or `fleet::worker::work` for jobs.
//!
//! `POST /dispatch` goes this way:
//!
//! 1. [`listen::serve`] accepts the connection, and hands each of its requests to [`http::router`].
//! 2. `http/middleware.rs` checks the origin, authenticates the caller through `auth.rs`, and has `http/body.rs` read
//!    the body once the memory budget has room for it.
//! 3. `http/dispatch.rs` parses the body into a `pipeline::Request`.
//! 4. [`Server::call`], where the calls of all front ends meet, passes that to `pipeline::run_until`, which is
//!    `pipeline::run` with a way to cancel it.
//! 5. The pipeline reports the ended call to [`telemetry`], and its result is the response.
//!
//! `sandbox serve` also makes calls by itself: [`triggers`] runs the schedules and the MQTT triggers, and [`outputs`]
//! delivers their results.
//!
//! Between calls, [`maintenance`] reloads edited skills and configuration, runs probes and sends alerts.
//!
//! Nothing here may block an async thread. Code that reads the store or a skill's files runs in
//! [`Server::with_session`], or on the maintenance thread.

mod auth;
mod connections;
mod error_log;
mod event;
#[cfg(feature = "redis")]
pub mod fleet;
mod folders;
mod http;
mod jobs;
mod jwt;
pub mod listen;
pub mod log;
mod maintenance;
pub mod mcp;
mod memory;
mod mqtt;
mod outputs;
mod search;
mod server;
mod slow_readers;
mod start;
mod suggestions;
mod systemd;
mod telemetry;
mod tls;
mod triggers;

pub use folders::{manifests_under, skill_places};
pub use server::Server;
pub use start::start;
