//! Protected paths: the parts of a granted folder that a program still cannot read, or cannot change.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::Deserialize;

/// What is withheld from one program.
#[derive(Clone, Debug, Default)]
pub struct Protected {
    /// What it cannot read, change or rename.
    pub hidden: Patterns,
    /// What it can read, and cannot change or create.
    pub frozen: Patterns,
    /// The canonical paths of `--deny`.
    pub denied: Vec<PathBuf>,
    /// The canonical paths of the read grants that lie inside a write grant, and of the policy's files.
    pub read_only: Vec<PathBuf>,
}

/// One of a policy's lists. The last pattern that matches a path decides.
#[derive(Clone, Debug, Default)]
pub struct Patterns(pub Vec<Pattern>);

/// The last components of a path, as in `.git/hooks`. One `*` in a component stands for any text. After a `!`, it makes
/// an exception to the patterns before it.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern {
    components: Vec<Name>,
    is_exception: bool,
}

/// One component of a pattern: what comes before its `*`, and what comes after that if it has one.
#[derive(Clone, Debug)]
struct Name {
    start: String,
    end: Option<String>,
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let path = text.strip_prefix('!').unwrap_or(&text);
        let names = path.trim_end_matches('/').split('/');
        let is_plain =
            |name: &str| !["", ".", "..", "~"].contains(&name) && name.matches('*').count() <= 1;
        if !names.clone().all(is_plain) {
            return Err(format!(
                "{text:?} must be a relative path such as \".git/hooks\", with at most one * in each name"
            ));
        }
        let components = names.map(|name| {
            let mut parts = name.split('*').map(String::from);
            Name {
                start: parts.next().unwrap_or_default(),
                end: parts.next(),
            }
        });
        Ok(Self {
            components: components.collect(),
            is_exception: text.starts_with('!'),
        })
    }
}

impl Patterns {
    pub fn matches(&self, path: &Path) -> bool {
        let name = last_name(path);
        let mut patterns = self.0.iter().rev();
        patterns
            .find(|pattern| ends_with(path, name, &pattern.components))
            .is_some_and(|pattern| !pattern.is_exception)
    }

    /// Whether `path` is on the way to a match, as `.git` is to `.git/hooks`.
    pub fn leads_on(&self, path: &Path) -> bool {
        let name = last_name(path);
        self.0.iter().any(|Pattern { components, .. }| {
            (1..components.len()).any(|length| ends_with(path, name, &components[..length]))
        })
    }
}

impl Protected {
    /// Whether a grant of the folder `top` leaves `path`, which lies in it, hidden.
    pub fn hides(&self, top: &Path, path: &Path) -> bool {
        let is_between = |denied: &PathBuf| denied.starts_with(top) && path.starts_with(denied);
        self.denied.iter().any(is_between) || below(top, path).any(|path| self.hidden.matches(path))
    }

    /// Whether a write grant of the folder `top` leaves `path`, which lies in it, read-only.
    pub fn freezes(&self, top: &Path, path: &Path) -> bool {
        below(top, path).any(|path| {
            self.frozen.matches(path)
                || self.is_frozen_in_submodule(path)
                || self.read_only.iter().any(|part| part == path)
        })
    }

    /// Whether `name` is frozen in any git folder, as it is in `.git`.
    pub fn is_frozen_in_git_folder(&self, name: &OsStr) -> bool {
        self.frozen.matches(&Path::new("/.git").join(name))
    }

    fn is_frozen_in_submodule(&self, path: &Path) -> bool {
        let is_nested =
            |folder: &Path| folder.ends_with(".git/modules") || folder.ends_with(".git/worktrees");
        path.ancestors().skip(2).any(is_nested)
            && path
                .file_name()
                .is_some_and(|name| self.is_frozen_in_git_folder(name))
    }
}

/// `path`, and its ancestors that lie strictly inside `top`.
fn below<'a>(top: &'a Path, path: &'a Path) -> impl Iterator<Item = &'a Path> {
    path.ancestors().take_while(move |path| *path != top)
}

fn last_name(path: &Path) -> &[u8] {
    let bytes = path.as_os_str().as_bytes();
    &bytes[memchr::memrchr(b'/', bytes).map_or(0, |slash| slash + 1)..]
}

/// This is called for each pattern and each file in a granted folder, so it works on bytes, and tries the path's
/// `last_name` first.
fn ends_with(path: &Path, last_name: &[u8], components: &[Name]) -> bool {
    if components.last().is_some_and(|last| !last.fits(last_name)) {
        return false;
    }
    let mut rest = path.as_os_str().as_bytes();
    components.iter().rev().all(|component| {
        let Some(slash) = memchr::memrchr(b'/', rest) else {
            return false;
        };
        let name = &rest[slash + 1..];
        rest = &rest[..slash];
        component.fits(name)
    })
}

impl Name {
    /// Case is ignored, as some file systems ignore it.
    fn fits(&self, name: &[u8]) -> bool {
        let start = self.start.as_bytes();
        match self.end.as_ref().map(String::as_bytes) {
            None => name.eq_ignore_ascii_case(start),
            Some(end) => {
                name.len() >= start.len() + end.len()
                    && name[..start.len()].eq_ignore_ascii_case(start)
                    && name[name.len() - end.len()..].eq_ignore_ascii_case(end)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::policy::Grants;

    #[test]
    fn the_default_lists_match_whole_names_at_the_end_of_a_path() {
        let protected = Grants::new().decide_without_manifest().unwrap().protected;
        let is_hidden = |path: &str| protected.hidden.matches(Path::new(path));
        let hidden = [
            "/a/.env",
            "/a/.ENV",
            "/a/.env.local",
            "/a/.config/gh",
            "/.ssh",
        ];
        let shown = [
            "/a/.env.example",
            "/a/.env.local.sample",
            "/a/.envoy",
            "/a/gh",
            "/a/x.env",
            "/a/.config",
        ];
        assert_eq!(hidden.map(is_hidden), [true; 5]);
        assert_eq!(shown.map(is_hidden), [false; 6]);
        assert!(protected.hides(Path::new("/a"), Path::new("/a/.ssh/key")));
        assert!(!protected.hides(Path::new("/a/.ssh"), Path::new("/a/.ssh/key")));
        assert!(protected.freezes(Path::new("/a/.git"), Path::new("/a/.git/hooks/pre-push")));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_pattern_matches_as_its_regex_does(
            text in "([ab]{1,2}|[ab]?\\*[ab]?)(/([ab]{1,2}|[ab]?\\*[ab]?)){0,2}",
            path in "(/[ab]{1,3}){3,5}",
        ) {
            let regex = regex::Regex::new(&format!("/{}$", text.replace('*', "[ab]*"))).unwrap();
            let patterns = Patterns(vec![text.try_into().unwrap()]);
            let matches = patterns.matches(Path::new(&path));
            prop_assert_eq!(matches, regex.is_match(&path));
        }
    }
}
