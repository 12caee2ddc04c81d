//! The promises that do not depend on how a skill is confined, each tried through the `sandbox` command. A test whose
//! result could differ with the isolation level or the user belongs in `tests/isolation`.

mod adding;
mod audit;
mod authors;
mod callers;
mod canaries;
mod catalog;
mod clients;
mod connect;
mod duplicates;
mod durability;
mod exit_codes;
mod explanations;
mod fallbacks;
mod flow_files;
mod flow_recovery;
mod flows;
mod health;
mod jobs;
mod locked_store;
mod mcp;
#[cfg(feature = "model")]
mod models;
mod outputs;
mod peers;
mod permissions;
mod publishing;
mod retries;
mod rules;
mod schedules;
mod search;
mod security_page;
mod served_folders;
mod serving;
mod signals;
mod signatures;
#[path = "../support/mod.rs"]
mod support;
mod tool_schemas;
mod trials;
mod triggers;
mod versions;
mod watching;
