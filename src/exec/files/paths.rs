//! Where a skill finds its files, and how a host path is made comparable.

use std::fs;
use std::path::{Path, PathBuf};

pub const IN: &str = "/in";

/// The canonical form of a path whose end may not exist yet.
pub fn resolve(path: &Path) -> PathBuf {
    let existing = path.ancestors().find_map(|ancestor| {
        Some((
            fs::canonicalize(ancestor).ok()?,
            path.strip_prefix(ancestor).ok()?,
        ))
    });
    existing.map_or_else(
        || path.into(),
        |(real, rest)| real.join(rest).components().collect(),
    )
}
