//! `--runtime`: an installed prefix, and the base interpreter that a venv depends on.
//!
//! The operator names the folder, but it may have come with a skill. So its links and its
//! `pyvenv.cfg` can only ever add a Python interpreter and that interpreter's libraries.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use sandbox_runner::Access;

use super::path::GrantedPath;
use crate::base::links::MAX_LINKS;
use crate::manifest::folder::Folder;

/// What Python reads under its prefix. The prefix itself may be `~/.local`.
const BASE_PARTS: [&str; 5] = [
    "lib",
    "lib64",
    "share/terminfo",
    "share/zoneinfo",
    "ssl/cacert.pem",
];

#[derive(Debug)]
pub struct Runtime {
    /// The folder of its programs.
    pub bin: PathBuf,
    /// What activating it would set.
    pub env: Vec<(&'static str, OsString)>,
}

impl Runtime {
    /// The runtime at `folder`, and the paths that it needs.
    pub fn find(folder: &Path) -> Result<(Self, Vec<GrantedPath>), String> {
        let refuse = |reason: String| format!("--runtime {}: {reason}", folder.display());
        let granted =
            GrantedPath::new(folder, Access::Read).map_err(|error| refuse(error.to_string()))?;
        let prefix = granted.canonical.clone();
        check_prefix(&prefix).map_err(refuse)?;

        let markers = [
            ("VIRTUAL_ENV", "pyvenv.cfg", prefix.clone()),
            ("CONDA_PREFIX", "conda-meta", prefix.clone()),
            (
                "NODE_PATH",
                "lib/node_modules",
                prefix.join("lib/node_modules"),
            ),
        ];
        let present = markers
            .into_iter()
            .filter(|(_, marker, _)| prefix.join(marker).exists());
        let env = present
            .map(|(name, _, value)| (name, value.into()))
            .collect();
        let mut paths = vec![granted];
        paths.extend(base_python(&prefix).map_err(refuse)?);
        Ok((
            Self {
                bin: prefix.join("bin"),
                env,
            },
            paths,
        ))
    }
}

fn check_prefix(prefix: &Path) -> Result<(), String> {
    let has = |name| prefix.join(name).is_dir();
    if prefix.as_os_str().as_bytes().contains(&b':') {
        Err("a folder on PATH cannot have a colon in its path".into())
    } else if has("versions") && !prefix.join("pyvenv.cfg").exists() {
        Err("that is a version manager's own folder; name one version, under versions/".into())
    } else if has("bin") {
        Ok(())
    } else if let Some(venv) = [".venv", "venv"].into_iter().find(|name| has(name)) {
        Err(format!(
            "it has no bin folder; did you mean the {venv} in it?"
        ))
    } else {
        Err("it has no bin folder; name the prefix, as .venv is for .venv/bin/python".into())
    }
}

/// What a venv needs outside itself, under each name by which Python may look for it.
fn base_python(venv: &Path) -> Result<Vec<GrantedPath>, String> {
    let config = Folder::open(venv).and_then(|folder| folder.read(Path::new("pyvenv.cfg")));
    let Ok(config) = config else {
        return Ok(Vec::new());
    };
    let config = String::from_utf8_lossy(&config);
    let mut settings = config.lines().filter_map(|line| line.split_once('='));
    let home = settings
        .find(|(key, _)| key.trim() == "home")
        .map(|(_, home)| Path::new(home.trim()));

    let mut names = links_from(&venv.join("bin/python"));
    if let [_, .., last] = &names[..]
        && !last.exists()
    {
        return Err(format!(
            "its base interpreter, {}, is gone; make the venv again",
            last.display()
        ));
    }
    // With `--copies`, only `home` leads to the base.
    let in_home = home.filter(|home| home.is_absolute()).and_then(|home| {
        ["python3", "python"]
            .map(|name| home.join(name))
            .into_iter()
            .find(|path| path.exists())
    });
    names.extend(in_home.iter().flat_map(|path| links_from(path)));

    let read = |path: &Path| GrantedPath::new(path, Access::Read).ok();
    let mut paths = Vec::new();
    for interpreter in names
        .iter()
        .filter(|name| !name.starts_with(venv))
        .filter_map(|name| read(name))
    {
        let Some(base) = prefix_of(&interpreter.canonical) else {
            continue;
        };
        if has_standard_library(base) {
            for prefix in [Some(base), interpreter.named.ancestors().nth(2)]
                .into_iter()
                .flatten()
            {
                let parts = BASE_PARTS
                    .iter()
                    .filter_map(|part| read(&prefix.join(part)));
                let is_part = |path: &GrantedPath| {
                    BASE_PARTS
                        .iter()
                        .any(|part| path.canonical == base.join(part))
                };
                paths.extend(parts.filter(is_part));
            }
        }
        paths.push(interpreter);
    }
    Ok(paths)
}

/// `path`, and each name that its chain of symlinks goes through.
fn links_from(path: &Path) -> Vec<PathBuf> {
    let follow = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    std::iter::successors(Some(path.into()), follow)
        .take(MAX_LINKS)
        .collect()
}

/// The prefix of `file`, if that is an installed Python interpreter.
fn prefix_of(file: &Path) -> Option<&Path> {
    let bin = file.parent()?;
    let status = fs::metadata(file).ok()?;
    let is_program = status.is_file() && status.permissions().mode() & 0o111 != 0;
    if !(is_program && bin.ends_with("bin") && is_named_python(file)) {
        return None;
    }
    bin.parent()
}

fn has_standard_library(prefix: &Path) -> bool {
    let folders = ["lib", "lib64"]
        .into_iter()
        .flat_map(|lib| fs::read_dir(prefix.join(lib)))
        .flatten()
        .flatten();
    folders
        .map(|entry| entry.path())
        .any(|path| is_named_python(&path) && path.join("os.py").is_file())
}

/// Such as `python3.13t` or `pypy3`.
fn is_named_python(path: &Path) -> bool {
    let name = path
        .file_name()
        .and_then(|name| name.to_str())
        .unwrap_or_default();
    let version = name.strip_prefix("python").or(name.strip_prefix("pypy"));
    version.is_some_and(|version| {
        version
            .chars()
            .all(|character| character.is_ascii_digit() || ".dmt".contains(character))
    })
}
