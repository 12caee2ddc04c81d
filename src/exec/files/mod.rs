//! A call's input and output files, for every kind of skill.

pub mod databases;
mod digest;
mod inline;
pub mod inputs;
pub mod name;
pub mod out_folder;
pub mod paths;
pub mod recover;
