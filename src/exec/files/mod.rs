//! A call's input and output files, for every kind of skill.

mod digest;
mod inline;
pub mod inputs;
pub mod name;
pub mod out_folder;
pub mod paths;
pub mod recover;
mod side_files;
