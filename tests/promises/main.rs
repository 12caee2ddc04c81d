//! The promises of docs/security.md and the interface, each tried through the `sandbox` command.

mod authors;
mod clients;
mod contract;
mod databases;
mod devices;
mod examples;
mod explanations;
mod files;
mod grants;
mod health;
mod hosts;
mod import;
mod inputs;
mod levels;
mod lifetime;
mod limits;
mod manifests;
mod outputs;
mod polling;
mod programs;
mod run;
mod runtimes;
mod secrets;
mod state;
#[path = "../support/mod.rs"]
mod support;
mod syscalls;
mod templates;
mod vm;
mod world;
