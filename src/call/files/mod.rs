//! Files into a call, and out of it.

mod digest;
mod inline;
pub mod inputs;
pub mod out_folder;
pub mod outputs;
pub mod state;

use crate::text;

const MAX_NAME: usize = 255;

/// Whether `name` is one path component that is safe to show.
fn is_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..")
        && name.len() <= MAX_NAME
        && !name.contains(|character| character == '/' || text::is_control(character))
}
