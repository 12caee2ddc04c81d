//! The Python and Node packages of added skills.
//!
//! An [`Installer`] resolves a skill's [`Requirements`] to a [`Lock`], and builds an environment from that. It runs uv
//! and npm in a sandbox (`confined`), whose only peer is an index that we serve (`gateway`).

mod confined;
mod environments;
mod gateway;
mod installer;
mod lock;
mod node;
mod node_tree;
pub mod programs;
mod python;
pub mod requirement;
mod selection;
mod settings;
mod wheels;

pub use environments::{find, is_built, remove_unused};
pub use installer::{Installer, Options};
pub use lock::Lock;
pub use requirement::Requirements;
