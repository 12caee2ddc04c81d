//! Which names a call's input and output files may have.

use crate::base::text;

pub const MAX_NAME: usize = 255;

/// Whether `name` is one path component that is safe to show.
pub fn is_valid_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..")
        && name.len() <= MAX_NAME
        && !name.contains(|character| character == '/' || text::is_control(character))
}
