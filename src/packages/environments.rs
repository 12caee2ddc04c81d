//! The environments on disk, under `packages` in the state folder.
//!
//! Everything is made in `work`, and renamed into `wheels` or `environments` once it is whole and on the disk. It leaves
//! them by a rename too. An installer holds a shared lock on `lock`, and a loaded skill one on its environment's record.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::confined::internal;
use super::programs;
use crate::base::folders;
use crate::exec::Host;
use crate::policy::packages::{PYTHON, Packages, python_paths};
use crate::result::{Code, Failure};

const RECORD: &str = "environment.json";

/// What an environment was built from.
#[derive(Default, Deserialize, Serialize)]
pub struct Record {
    /// The interpreters' paths.
    #[serde(rename = "python")]
    pub python: Option<PathBuf>,
    #[serde(rename = "node")]
    pub node: Option<PathBuf>,
    /// The keys of its wheels.
    #[serde(rename = "wheels")]
    pub wheels: Vec<String>,
}

pub struct Environments {
    root: PathBuf,
    _lock: File,
}

fn root(host: &Host) -> Result<PathBuf, Failure> {
    let home = host.home.as_ref().ok_or_else(|| {
        Code::INVALID_CONFIG.because("packages need a state folder; set SANDBOX_HOME")
    })?;
    Ok(crate::exec::resolve(&home.state).join("packages"))
}

fn open_lock(root: &Path) -> io::Result<File> {
    for part in ["environments", "wheels", "work"] {
        folders::create_private(root.join(part))?;
    }
    File::options()
        .create(true)
        .append(true)
        .read(true)
        .open(root.join("lock"))
}

impl Environments {
    /// Nothing is removed until this is dropped.
    pub fn open(host: &Host) -> Result<Self, Failure> {
        let root = root(host)?;
        let lock = open_lock(&root).map_err(internal)?;
        lock.lock_shared().map_err(internal)?;
        Ok(Self { root, _lock: lock })
    }

    pub fn work_folder(&self) -> Result<TempDir, Failure> {
        TempDir::with_prefix_in("", self.root.join("work")).map_err(internal)
    }

    pub fn wheel(&self, key: &str) -> PathBuf {
        self.root.join("wheels").join(key)
    }

    pub fn keep_wheel(&self, installed: &Path, key: &str) -> io::Result<()> {
        commit(installed, &self.wheel(key))
    }

    /// Makes `built` the environment `id`, in place of one whose interpreter has gone.
    pub fn keep(&self, built: &Path, record: &Record, id: &str) -> io::Result<()> {
        fs::write(built.join(RECORD), serde_json::to_vec(record)?)?;
        let folder = self.root.join("environments").join(id);
        if folder.exists() && open(&folder).is_err() {
            discard(&self.root, &folder)?;
        }
        commit(built, &folder)
    }
}

/// Renames `from` once its files are on the disk. Another process may have made the same meanwhile.
fn commit(from: &Path, to: &Path) -> io::Result<()> {
    rustix::fs::syncfs(File::open(from)?)?;
    match fs::rename(from, to) {
        Err(_) if to.is_dir() => Ok(()),
        other => other,
    }
}

fn discard(root: &Path, folder: &Path) -> io::Result<()> {
    let trash = TempDir::new_in(root.join("work"))?;
    fs::rename(folder, trash.path().join("old"))?;
    trash.close()
}

fn read_record(file: &File) -> io::Result<Record> {
    Ok(serde_json::from_reader(io::BufReader::new(file))?)
}

/// The error completes "its packages ...".
fn open(folder: &Path) -> Result<Packages, String> {
    let missing = |_| "are not installed".to_owned();
    let file = File::open(folder.join(RECORD)).map_err(missing)?;
    file.lock_shared().map_err(missing)?;
    // It may have been removed while we waited for the lock.
    fs::metadata(folder).map_err(missing)?;
    let record = read_record(&file).map_err(missing)?;
    if let Some(gone) = record
        .python
        .iter()
        .chain(&record.node)
        .find(|path| !path.is_file())
    {
        return Err(format!(
            "were installed for {}, which is gone",
            gone.display()
        ));
    }
    let mut interpreters = record
        .node
        .as_deref()
        .map(programs::node_paths)
        .unwrap_or_default();
    if record.python.is_some() {
        let paths = python_paths(&folder.join(PYTHON));
        interpreters.extend(paths.map_err(|_| "are damaged")?);
    }
    Ok(Packages {
        folder: folder.into(),
        has_python: record.python.is_some(),
        node: record.node,
        interpreters,
        _lock: Arc::new(file),
    })
}

/// The environment `id`, which stays for as long as the result does.
pub fn find(host: &Host, id: &str) -> Result<Packages, Failure> {
    let found = if id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        open(&root(host)?.join("environments").join(id))
    } else {
        Err("have no valid id".into())
    };
    found.map_err(|reason| {
        let failure = Code::START_FAILED.because(format!("the skill's packages {reason}"));
        failure.suggest("To install them again: sandbox update")
    })
}

pub fn is_built(host: &Host, id: &str) -> bool {
    find(host, id).is_ok()
}

/// Removes each environment that is neither `in_use` nor loaded, each wheel that no other has, and whatever is half
/// built. While an installer is at work it does nothing, because that may have built what it has not yet recorded.
pub fn remove_unused(
    host: &Host,
    in_use: impl FnOnce() -> Result<BTreeSet<String>, Failure>,
) -> Result<(), Failure> {
    let root = root(host)?;
    if !root.exists() {
        return Ok(());
    }
    let fail = |error| {
        Code::INTERNAL.because(format!(
            "cannot remove unused packages from {}: {error}",
            root.display()
        ))
    };
    let lock = open_lock(&root).map_err(fail)?;
    if lock.try_lock().is_err() {
        return Ok(());
    }
    sweep(&root, &in_use()?).map_err(fail)
}

fn sweep(root: &Path, in_use: &BTreeSet<String>) -> io::Result<()> {
    let list = |part| fs::read_dir(root.join(part))?.collect::<io::Result<Vec<_>>>();
    let is_in = |names: &BTreeSet<String>, entry: &fs::DirEntry| {
        names.contains(&*entry.file_name().to_string_lossy())
    };
    let mut wheels = BTreeSet::new();
    for entry in list("environments")? {
        match File::open(entry.path().join(RECORD)) {
            Ok(file) if is_in(in_use, &entry) || file.try_lock().is_err() => {
                wheels.extend(read_record(&file).unwrap_or_default().wheels);
            }
            _locked => discard(root, &entry.path())?,
        }
    }
    for entry in list("wheels")?
        .iter()
        .filter(|entry| !is_in(&wheels, entry))
    {
        discard(root, &entry.path())?;
    }
    list("work")?
        .iter()
        .try_for_each(|entry| fs::remove_dir_all(entry.path()))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use sandbox_runner::Runner;

    use super::*;
    use crate::config::home::Home;

    #[test]
    fn an_unused_environment_stays_while_an_installer_lives_or_a_skill_has_it_loaded() {
        let home = tempfile::tempdir().unwrap();
        let host = Host::new(Runner::new(), Some(Home::at(home.path().into())));
        let id = "0".repeat(64);
        let survives = || {
            remove_unused(&host, || Ok(BTreeSet::new())).unwrap();
            is_built(&host, &id)
        };
        let installing = Environments::open(&host).unwrap();
        let built = installing.work_folder().unwrap();
        installing
            .keep(built.path(), &Record::default(), &id)
            .unwrap();
        assert!(survives());

        let loaded = find(&host, &id).unwrap();
        drop(installing);
        assert!(survives());
        drop(loaded);
        // A process that another test is starting holds copies of our locks for a moment.
        let is_gone = |_| {
            std::thread::sleep(Duration::from_millis(10));
            !survives()
        };
        assert!((0..500).any(is_gone));
    }
}
