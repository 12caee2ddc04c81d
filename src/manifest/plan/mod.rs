//! A flow's file, parsed into a manifest and a [`Plan`] of steps. Like any manifest it is hostile, and grants nothing.
//!
//! `yaml` parses the text into the structs of `syntax`, `reader` turns those into the plan, and `graph` orders its steps.

mod graph;
pub(super) mod own_skills;
mod reader;
mod syntax;
mod types;
mod yaml;

pub use reader::read;
pub use types::{
    ANY, Action, Callee, Condition, Index, Link, Located, MAX_MISTAKES, Origin, Plan, Step, Test,
    UNDO_WITH_DEDUPE,
};
