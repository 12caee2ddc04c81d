//! The paths that every sandbox has for itself, and how a word that names one is written without namespaces.

use std::iter::zip;
use std::path::Path;

use crate::exec::files::paths::IN;
use crate::policy::packages;

pub const FOLDER: &str = "/skill";
pub const OUT: &str = "/out";
/// Landlock would let a read-only grant inside a writable folder inherit the right to write, and with it the grant's
/// FIFOs. So such a grant is mounted under here, and a symlink leads to it.
pub const RELOCATED: &str = "/host";

/// A granted path may neither be inside one of these nor contain one.
const RESERVED: [&str; 8] = [
    FOLDER,
    OUT,
    IN,
    packages::MOUNT,
    "/run/skill",
    "/proc",
    "/dev",
    RELOCATED,
];

/// The reserved path that `path` is in, or contains.
pub fn overlapped_by(path: &Path) -> Option<&'static str> {
    RESERVED
        .into_iter()
        .find(|reserved| zip(path, Path::new(reserved)).all(|(left, right)| left == right))
}

/// Refuses a path that overlaps a reserved one.
pub fn check_not_reserved(path: &Path) -> Result<(), String> {
    let shown = path.display();
    match overlapped_by(path) {
        None => Ok(()),
        Some(reserved) if path.starts_with(reserved) => Err(format!(
            "cannot grant {shown}: the sandbox has its own {reserved}"
        )),
        Some(_) => Err(format!(
            "cannot grant all of {shown}; name the folders in it that are needed"
        )),
    }
}

/// Like [`rebase`], for a variable's value, which may be a list of paths such as `PYTHONPATH`.
pub fn rebase_list(root: &str, value: &str) -> String {
    let parts = value.split(':').map(|part| rebase(root, part));
    Vec::from_iter(parts).join(":")
}

/// Rewrites `word` for a sandbox whose private folders are under `root`. `/in`, `/out` and `/skill` can be named at
/// every isolation level, so `root` is put before one of them at the start of the word or after its first `=`.
pub fn rebase(root: &str, word: &str) -> String {
    let needs_root = |path: &str| {
        !path.starts_with(root)
            && [IN, OUT, FOLDER]
                .iter()
                .any(|folder| Path::new(path).starts_with(folder))
    };
    match word.split_once('=') {
        _ if needs_root(word) => [root, word].concat(),
        Some((option, path)) if needs_root(path) => format!("{option}={root}{path}"),
        _ => word.into(),
    }
}
