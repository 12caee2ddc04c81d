//! Changing a settings file that a person also edits. What a change does not concern stays as it was, byte for byte.

mod file;
pub mod json;
pub mod toml;

pub use file::SettingsFile;
