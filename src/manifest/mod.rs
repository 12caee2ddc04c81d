//! What a skill says about itself, as plain data: manifests, templates, flows' files, and the folder that holds them.
//! All of it is hostile. Reading it runs none of the skill's code, and opens nothing outside its folder.

pub mod client_address;
pub mod command;
pub mod exit_codes;
pub mod folder;
pub mod grant;
pub mod hosts;
pub mod json_template;
pub mod needed_clients;
pub mod needs;
pub mod plan;
pub mod recovery;
pub mod search_metadata;
pub mod skill_toml;
mod source;
pub mod template;

pub use source::{SkillLabel, Source};
