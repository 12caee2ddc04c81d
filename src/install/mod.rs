//! Adding skills from a source, and keeping them up to date. None of a skill's code runs.
//!
//! `add`, `update` and `sync` take the same steps. They fetch the source, find its skills, read each as a candidate, and
//! compare that with the registry. That gives a [`Plan`], which the operator may see before it is applied.

pub mod address;
mod apply;
mod candidate;
mod changes;
mod fetch;
mod find;
mod listed;
pub mod lock_file;
mod names;
pub mod needs;
mod plan;
pub mod requirements;
mod stored;
mod sync;

pub use apply::{Applied, apply, remove_unused_packages};
pub use plan::{Plan, Planner, Selection, Step};
pub use stored::Stored;
