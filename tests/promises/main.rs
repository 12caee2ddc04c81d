//! The promises of docs/security.md and the interface, each tried through the `sandbox` command.

mod contract;
mod files;
mod grants;
mod health;
mod lifetime;
mod limits;
mod manifests;
mod programs;
mod run;
#[path = "../support/mod.rs"]
mod support;
mod syscalls;
mod world;
