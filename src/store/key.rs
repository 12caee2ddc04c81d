//! Keys for rows that are found by several values together.

use serde::Serialize;

use crate::base::digest::sha256;
use crate::base::json;

/// The hash of `parts` as JSON. Stored rows are found by it, so what a caller passes, and in which order, is part of
/// the store's format.
pub fn key_of(parts: &impl Serialize) -> String {
    sha256(json::to_string(parts))
}
