//! Tools for someone who is writing a skill or has just downloaded one. Nothing here runs a skill's code.

pub mod asks;
pub mod cases;
pub mod check;
mod check_flow;
pub mod generate;
pub mod id;
pub mod import;
pub mod init;
