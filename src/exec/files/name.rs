//! The names that files into and out of a call may have.

use crate::base::text;

pub const MAX_NAME: usize = 255;

/// Whether `name` is one path component that is safe to show.
pub fn is_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..")
        && name.len() <= MAX_NAME
        && !name.contains(|character| character == '/' || text::is_control(character))
}
