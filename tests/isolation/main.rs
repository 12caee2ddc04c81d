//! The promises that depend on how a skill is confined, each tried through the `sandbox` command. CI runs these at
//! each isolation level, as root and as an ordinary user. `tests/promises` has the rest.

mod adding;
mod admission;
mod advice;
mod agent;
mod boards;
mod clients;
mod contract;
mod databases;
mod devices;
mod durability;
mod examples;
mod files;
mod flows;
mod gateway;
mod grants;
mod hosts;
mod import;
mod inputs;
mod levels;
mod lifetime;
mod limits;
mod manifests;
mod nesting;
mod outputs;
mod packages;
mod polling;
mod pools;
mod programs;
mod publishing;
mod run;
mod runtimes;
mod secrets;
mod serving;
mod soak;
mod sockets;
mod state;
mod stock_clients;
#[path = "../support/mod.rs"]
mod support;
mod syscalls;
mod templates;
mod vm;
mod warm_scripts;
mod workspace;
mod world;
