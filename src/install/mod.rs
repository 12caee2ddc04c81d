//! Adding skills from a source, and keeping them up to date.

pub mod requirements;
