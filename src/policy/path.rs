//! A host path that a program is given.

use std::path::{Path, PathBuf};
use std::{fs, io};

use sandbox_runner::Access;

#[derive(Clone, Debug, PartialEq)]
pub struct GrantedPath {
    /// The path as it was named, made absolute.
    pub named: PathBuf,
    pub canonical: PathBuf,
    pub access: Access,
    /// Whether it is a part of a `--runtime`.
    pub is_runtime: bool,
}

impl GrantedPath {
    pub fn new(path: &Path, access: Access) -> io::Result<Self> {
        let named = std::path::absolute(path)?.components().collect();
        Ok(Self {
            named,
            canonical: fs::canonicalize(path)?,
            access,
            is_runtime: false,
        })
    }

    /// Whether `folders` hold this path under both of its names.
    pub fn is_in(&self, folders: &[PathBuf]) -> bool {
        [&self.named, &self.canonical]
            .iter()
            .all(|path| folders.iter().any(|folder| path.starts_with(folder)))
    }
}
