//! The workspace that the operator named.

use std::fs;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;

use crate::result::{Code, Failure};

/// A folder in which skills start and work. A call's changes reach it only if the call succeeds.
#[derive(Clone, Debug)]
pub struct Workspace {
    /// The path as it was named, made absolute.
    pub(crate) named: PathBuf,
    path: PathBuf,
    is_dry_run: bool,
    /// The canonical paths from which a server loads skills. A skill that could change one would gain its grants.
    pub(crate) served: Arc<[PathBuf]>,
}

impl Workspace {
    /// Finds the folder. This is a grant, so `folder` must not come from an untrusted caller.
    pub fn new(folder: impl AsRef<Path>) -> Result<Self, Failure> {
        let folder = folder.as_ref();
        let refusal = |reason: &dyn std::fmt::Display| {
            Code::INVALID_CONFIG.because(format!(
                "cannot use {} as the workspace: {reason}",
                folder.display()
            ))
        };
        let path = fs::canonicalize(folder).map_err(|error| refusal(&error))?;
        fs::read_dir(&path).map_err(|error| refusal(&error))?;
        let named = path::absolute(folder).map_err(|error| refusal(&error))?;
        Ok(Self {
            named: named.components().collect(),
            path,
            is_dry_run: false,
            served: Arc::default(),
        })
    }

    /// Keeps each call's changes aside, even if the call succeeds.
    pub fn dry_run(mut self) -> Self {
        self.is_dry_run = true;
        self
    }

    /// The folder's canonical path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn is_dry_run(&self) -> bool {
        self.is_dry_run
    }
}
