//! Follows a path as the kernel would, one symlink at a time.

use std::fs;
use std::path::{Component, Path, PathBuf};

/// As many symlinks as the kernel follows in one path.
pub const MAX_LINKS: usize = 40;

pub struct Followed {
    /// Where the path leads, even if nothing is there yet. After too many links, it is how far it got.
    pub end: PathBuf,
    /// Each symlink on the way, whose folder is canonical. Whoever can change one decides where the path leads.
    pub links: Vec<PathBuf>,
}

pub fn follow(path: &Path) -> Followed {
    let mut rest = std::path::absolute(path).unwrap_or_default();
    let mut end = PathBuf::new();
    let mut links = Vec::new();
    while links.len() <= MAX_LINKS
        && let Some(part) = rest.components().next()
    {
        let mut after: PathBuf = rest.components().skip(1).collect();
        if part == Component::ParentDir {
            end.pop();
        } else if let Ok(target) = fs::read_link(end.join(part)) {
            links.push(end.join(part));
            after = target.join(after);
        } else if part != Component::CurDir {
            end.push(part);
        }
        rest = after;
    }
    Followed { end, links }
}
