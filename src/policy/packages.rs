//! An added skill's packages, as a program is given them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::path::GrantedPath;
use super::runtime::Runtime;

/// Where a program that has namespaces finds its packages. Without them it uses the host's path.
pub const MOUNT: &str = "/packages";
/// The venv in an environment.
pub const PYTHON: &str = "python";
/// The npm project in an environment.
pub const NODE: &str = "node";
/// The module in [`NODE`] that lets code in any folder import the packages.
pub const NODE_HOOKS: &str = "register.mjs";

/// An environment that has been built.
#[derive(Clone, Debug)]
pub struct Packages {
    /// The canonical path.
    pub folder: PathBuf,
    pub has_python: bool,
    /// The Node that the packages were installed for, if there are any for Node.
    pub node: Option<PathBuf>,
    /// The interpreters' own files.
    pub interpreters: Vec<GrantedPath>,
    /// A shared lock, which keeps the environment from being removed.
    pub _lock: Arc<File>,
}

impl PartialEq for Packages {
    fn eq(&self, other: &Self) -> bool {
        self.folder == other.folder
    }
}

impl Packages {
    /// What the interpreters need, beyond the `system` folders that every program sees.
    pub fn paths_outside<'a>(
        &'a self,
        system: &'a [PathBuf],
    ) -> impl Iterator<Item = GrantedPath> + 'a {
        let paths = self.interpreters.iter();
        paths.filter(|path| !path.is_in(system)).cloned()
    }

    /// Makes `python3`, `node` and the shell find the packages, in a sandbox whose private folders are under `root`.
    pub fn activate(&self, env: &mut BTreeMap<OsString, OsString>, root: &str) {
        let folder = if root.is_empty() {
            Path::new(MOUNT)
        } else {
            &self.folder
        };
        let mut prepend = |name: &str, value: OsString, separator: &str| {
            let old = env.remove(&OsString::from(name));
            let values = Vec::from_iter([value].into_iter().chain(old));
            env.insert(name.into(), values.join(separator.as_ref()));
        };
        if self.node.is_some() {
            let modules = folder.join(NODE).join("node_modules");
            prepend("PATH", modules.join(".bin").into(), ":");
            prepend("NODE_PATH", modules.into(), ":");
            if let Ok(hooks) = url::Url::from_file_path(folder.join(NODE).join(NODE_HOOKS)) {
                prepend("NODE_OPTIONS", format!("--import={hooks}").into(), " ");
            }
        }
        if self.has_python {
            prepend("PATH", folder.join(PYTHON).join("bin").into(), ":");
            env.insert("VIRTUAL_ENV".into(), folder.join(PYTHON).into());
        }
        // Its folder goes before the system's, and after that of a Node that the operator granted.
        if let Some(bin) = self.node.as_deref().and_then(Path::parent) {
            let path = env.entry("PATH".into()).or_default();
            let mut folders: Vec<_> = std::env::split_paths(path).collect();
            if !folders.iter().any(|folder| folder == bin) {
                let system = folders.iter().position(|folder| folder.starts_with("/usr"));
                folders.insert(system.unwrap_or(folders.len()), bin.into());
                *path = std::env::join_paths(folders).unwrap_or(path.clone());
            }
        }
    }
}

/// What the interpreter of `venv` needs outside it.
pub fn python_paths(venv: &Path) -> Result<Vec<GrantedPath>, String> {
    let (_, mut paths) = Runtime::find(venv)?;
    paths.retain(|path| !path.canonical.starts_with(venv));
    Ok(paths)
}
