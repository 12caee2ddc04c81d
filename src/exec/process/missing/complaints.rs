//! Finds the paths that a program complains of in its log.

use std::path::PathBuf;
use std::sync::LazyLock;

use regex::Regex;

/// In lower case: what programs say of a path that they could not write, and of one that they could not use at all.
const NOT_WRITTEN: [&str; 5] = [
    "read-only",
    "erofs",
    "permission denied",
    "eacces",
    "errno == 13",
];
const NOT_USED: [&str; 13] = [
    "cannot read",
    "no such file",
    "enoent",
    "not found",
    "not exist",
    "not a git repository",
    "cannot open",
    "can't open",
    "could not open",
    "couldn't open",
    "unable to open",
    "failed to open",
    "could not be loaded",
];

/// A path as the program wrote it.
pub struct Wanted {
    pub path: PathBuf,
    pub may_be_for_writing: bool,
}

/// The paths in `line`, if it is a complaint about one.
pub fn complaints(line: &str) -> Vec<Wanted> {
    static PATH: LazyLock<Regex> = LazyLock::new(|| {
        // Quoted, or between a colon and the reason, or a word.
        Regex::new(r#"'([^']+)'|"([^"]+)"|‘([^’]+)’|: (/[^:'"]+):|([^\s:'"`,;()]+)"#)
            .expect("it is constant")
    });
    let lower_case = line.to_lowercase();
    let says = |all: &[&str]| all.iter().any(|words| lower_case.contains(words));
    if !says(&NOT_WRITTEN) && !says(&NOT_USED) {
        return Vec::new();
    }
    let line = line.replace("n't ", "nt ");
    let found = PATH
        .captures_iter(&line)
        .filter_map(|found| found.iter().skip(1).flatten().next());
    let paths = found.map(|path| path.as_str().trim_end_matches('.'));
    let wanted = paths
        .filter(|path| path.contains(['/', '.']))
        .map(|path| Wanted {
            path: path.into(),
            may_be_for_writing: says(&NOT_WRITTEN),
        });
    wanted.collect()
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[test]
    fn a_path_is_taken_from_a_complaint_as_programs_word_it() {
        for (line, path) in [
            ("cat: /a/my file: No such file or directory", "/a/my file"),
            (
                "python3: can't open file '/a/b c.py': [Errno 2] No such file or directory",
                "/a/b c.py",
            ),
            (
                "Error: ENOENT: no such file or directory, open '/a/b'",
                "/a/b",
            ),
            ("open /a/b: permission denied", "/a/b"),
            (
                "java.io.FileNotFoundException: /a/b (No such file or directory)",
                "/a/b",
            ),
            (
                "ls: cannot access ‘/a/b’: No such file or directory",
                "/a/b",
            ),
            (
                "fatal: not a git repository: /a/.git/worktrees/b",
                "/a/.git/worktrees/b",
            ),
            ("sh: 0: cannot open run.sh: No such file", "run.sh"),
        ] {
            assert!(
                complaints(line)
                    .iter()
                    .any(|wanted| wanted.path == Path::new(path)),
                "{line}"
            );
        }
        assert!(complaints("  File \"/a/b.py\", line 1, in <module>").is_empty());
    }
}
