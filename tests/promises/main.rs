//! The promises of docs/security.md and the interface, each tried through the `sandbox` command.

mod authors;
mod contract;
mod examples;
mod explanations;
mod files;
mod grants;
mod health;
mod import;
mod inputs;
mod lifetime;
mod limits;
mod manifests;
mod outputs;
mod programs;
mod run;
mod runtimes;
#[path = "../support/mod.rs"]
mod support;
mod syscalls;
mod templates;
mod world;
