//! A skill's folder in the forms in which it is stored and sent: a copy with a digest, and an archive.

pub mod archive;
pub mod snapshot;
