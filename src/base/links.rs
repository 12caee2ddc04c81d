//! Follows a path as the kernel would, one symlink at a time.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

/// As many symlinks as the kernel follows in one path.
pub const MAX_LINKS: usize = 40;

pub struct Followed {
    /// Where the path leads, even if nothing is there yet. After too many links, it is how far it got.
    pub end: PathBuf,
    /// Each symlink on the way, whose folder is canonical. Whoever can change one decides where the path leads.
    pub links: Vec<PathBuf>,
}

pub fn follow(path: &Path) -> Followed {
    walk(path, usize::MAX).0
}

/// Where `path` leads, unless the way there has too many links, or more than `max_parts` parts with those of the links'
/// targets. Each part costs a lookup from the root, and 40 links can hold 80,000 parts.
pub fn end_within(path: &Path, max_parts: usize) -> Option<PathBuf> {
    let (Followed { end, .. }, has_arrived) = walk(path, max_parts);
    has_arrived.then_some(end)
}

/// Also returns whether it reached the end.
fn walk(path: &Path, mut parts_left: usize) -> (Followed, bool) {
    let last_to_first = |path: &Path| Vec::from_iter(path.iter().rev().map(OsString::from));
    let mut rest = last_to_first(&std::path::absolute(path).unwrap_or_default());
    let mut end = PathBuf::new();
    let mut links = Vec::new();
    while links.len() <= MAX_LINKS
        && parts_left > 0
        && let Some(part) = rest.pop()
    {
        parts_left -= 1;
        if part == ".." {
            end.pop();
        } else if part != "." {
            end.push(part);
            if !is_too_long(&end)
                && let Ok(target) = fs::read_link(&end)
            {
                links.push(end.clone());
                end.pop();
                rest.extend(last_to_first(&target));
            }
        }
    }
    let has_arrived = rest.is_empty() && links.len() <= MAX_LINKS;
    (Followed { end, links }, has_arrived)
}

/// Whether the kernel would refuse `path` for its length.
pub fn is_too_long(path: &Path) -> bool {
    path.as_os_str().len() >= nix::libc::PATH_MAX as usize
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_path_leads_where_the_kernel_would_go(path in r"((a|up|far|\.|\.\.)/){0,5}") {
            let folder = tempfile::tempdir().unwrap();
            let top = folder.path().canonicalize().unwrap();
            fs::create_dir_all(top.join("a/a/a")).unwrap();
            symlink("./a/../..", top.join("a/up")).unwrap();
            symlink(top.join("a/up/a/a"), top.join("a/far")).unwrap();
            let path = top.join("a").join(path);
            if let Ok(real) = path.canonicalize() {
                prop_assert_eq!(follow(&path.join("new")).end, real.join("new"));
            }
        }
    }

    #[test]
    fn each_link_on_the_way_is_named_and_a_loop_ends() {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path().canonicalize().unwrap();
        for (name, target) in [("first", "second/a"), ("second", "none"), ("loop", "loop")] {
            symlink(target, top.join(name)).unwrap();
        }
        let Followed { end, links } = follow(&top.join("first/b"));
        assert_eq!(end, top.join("none/a/b"));
        assert_eq!(links, [top.join("first"), top.join("second")]);
        assert_eq!(follow(&top.join("loop")).links.len(), MAX_LINKS + 1);
        assert_eq!(end_within(&top.join("loop"), usize::MAX), None);

        let parts = top.join("first/b").iter().count() + ["second", "a", "none"].len();
        assert_eq!(end_within(&top.join("first/b"), parts), Some(end));
        assert_eq!(end_within(&top.join("first/b"), parts - 1), None);
    }
}
