//! From a name to a loaded skill: published versions and their canaries, a server's folders, and standbys.

mod cache;
pub mod canary;
pub mod card;
mod release;
pub mod reload;
mod resolve;
mod served;
mod skill;
pub mod tool;
pub mod trial;

pub use release::{open_release, read_release, with_packages};
pub use resolve::{Choice, Comparison, Lookup, Registry, Resolution};
pub use skill::{Flow, Origin, Skill, Work};
