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

/// The work grows only with the number of parts, as a skill can choose them.
pub fn follow(path: &Path) -> Followed {
    let last_to_first = |path: &Path| Vec::from_iter(path.iter().rev().map(OsString::from));
    let mut rest = last_to_first(&std::path::absolute(path).unwrap_or_default());
    let mut end = PathBuf::new();
    let mut links = Vec::new();
    while links.len() <= MAX_LINKS
        && let Some(part) = rest.pop()
    {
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
    Followed { end, links }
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
    }
}
