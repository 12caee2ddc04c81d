//! A skill's JSON Schemas. The `jsonschema` crate validates. It runs in the supervisor, on a schema and often a
//! document that the skill wrote, so its work is bounded first: `graph` refuses a schema that is dangerous by itself,
//! and `cost` refuses a document that would take too long to validate.

pub mod change;
mod compiled;
mod cost;
mod defaults;
mod equality;
mod graph;
mod instance;
pub mod listed;
mod pattern;
mod problems;
mod shape;
#[cfg(test)]
mod tests;

pub use compiled::{Schema, Written};
pub use pattern::Pattern;
pub use problems::{Problem, mismatch};
pub use shape::Shape;
