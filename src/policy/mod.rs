//! What the operator allows: policies, grants, and callers' permissions.

pub mod access;
pub mod file;
pub mod granted;
pub mod grants;
mod runtime;

pub use grants::{Grants, Terms};
