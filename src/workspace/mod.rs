//! The folder in which programs work, as a transaction.

#![allow(dead_code)]

mod handle;

pub use handle::Workspace;
