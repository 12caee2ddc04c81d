//! Where a skill finds its files, and how a host path is made comparable.

use std::fs;
use std::path::{Path, PathBuf};

pub const IN: &str = "/in";

/// The canonical form of a path whose end may not exist yet.
pub fn resolve(path: &Path) -> PathBuf {
    let through = |ancestor: &Path| {
        let real = fs::canonicalize(ancestor).ok()?;
        let rest = path.strip_prefix(ancestor).ok()?;
        Some(real.join(rest).components().collect())
    };
    // A skill can name a path with thousands of parts, so the search for what exists of it is binary.
    let through_what_exists = || {
        let ancestors = path.ancestors().skip(1);
        let ancestors = Vec::from_iter(ancestors.filter(|ancestor| *ancestor != ""));
        let missing = ancestors.partition_point(|ancestor| through(ancestor).is_none());
        through(ancestors.get(missing)?)
    };
    through(path)
        .or_else(through_what_exists)
        .unwrap_or_else(|| path.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_that_exists_of_a_path_is_made_canonical() {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path().canonicalize().unwrap();
        fs::create_dir(top.join("real")).unwrap();
        std::os::unix::fs::symlink("real", top.join("link")).unwrap();
        for missing in 0..9 {
            let rest = "none/".repeat(missing);
            let path = top.join("real/../link").join(&rest);
            assert_eq!(resolve(&path), top.join("real").join(&rest));
        }
        assert_eq!(resolve("none/a".as_ref()), Path::new("none/a"));
    }
}
