//! From requirements to a lock, and from a lock to an environment.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;
use std::{fs, thread};

use super::confined::internal;
use super::environments::{Environments, Record, is_built};
use super::lock::{Contents, Lock, NodeLock, PythonLock, PythonPackage};
use super::node::Npm;
use super::programs::{self, Python};
use super::python::{INSTALLED, Uv};
use super::requirement::{NodeRequirement, Requirements};
use super::selection::select;
use super::wheels;
use crate::base::sync::lock;
use crate::base::text;
use crate::exec::Host;
use crate::policy::packages::{NODE, PYTHON};
use crate::result::{Code, Failure};

/// How many wheels one build installs at a time.
const PARALLEL_WHEELS: usize = 3;
/// How many Pythons are tried for a skill whose packages refuse the first.
const MAX_PYTHONS: usize = 3;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// A release that is newer is not installed.
    pub min_age: Duration,
    /// The most bytes of wheels that one skill's requirements may resolve to.
    pub max_size: u64,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            min_age: Duration::from_secs(7 * 24 * 60 * 60),
            max_size: 500_000_000,
        }
    }
}

/// Its methods block, and several threads may call them. No environment is removed while it lives.
pub struct Installer<'a> {
    host: &'a Host,
    options: Options,
    pythons: OnceLock<Vec<Python>>,
    uvs: Once<u32, Arc<Uv>>,
    npm: OnceLock<Result<Npm, Failure>>,
    resolved: Once<Requirements, (Lock, Vec<String>)>,
    wheels: Once<String, ()>,
    built: Once<String, ()>,
    /// It is dropped last, because its lock protects the others' work folders.
    environments: Environments,
}

/// Work that is done once for each key, however many threads ask for it.
struct Once<K, V>(Mutex<BTreeMap<K, Arc<Mutex<Option<V>>>>>);

impl<K: Ord, V: Clone> Once<K, V> {
    fn new() -> Self {
        Self(Mutex::default())
    }

    /// After a failure, the next caller tries again.
    fn get(&self, key: K, work: impl FnOnce() -> Result<V, Failure>) -> Result<V, Failure> {
        let cell = Arc::clone(lock(&self.0).entry(key).or_default());
        let mut value = lock(&cell);
        match &*value {
            Some(value) => Ok(value.clone()),
            None => Ok(value.insert(work()?).clone()),
        }
    }
}

impl<'a> Installer<'a> {
    pub fn new(host: &'a Host, options: Options) -> Result<Self, Failure> {
        Ok(Self {
            host,
            options,
            pythons: OnceLock::new(),
            uvs: Once::new(),
            npm: OnceLock::new(),
            resolved: Once::new(),
            wheels: Once::new(),
            built: Once::new(),
            environments: Environments::open(host)?,
        })
    }

    /// The lock of as many of `requirements` as can be had, and notes that name the others.
    pub fn resolve(&self, requirements: &Requirements) -> Result<(Lock, Vec<String>), Failure> {
        self.resolved.get(requirements.clone(), || {
            let mut notes = Vec::new();
            let contents = Contents {
                python: self.resolve_python(requirements, &mut notes)?,
                node: self.resolve_node(&requirements.node, &mut notes)?,
            };
            let lock = Lock::try_from(contents).map_err(|reason| Code::INTERNAL.because(reason))?;
            Ok((
                lock,
                notes.iter().map(|note| text::printable(note)).collect(),
            ))
        })
    }

    fn resolve_python(
        &self,
        requirements: &Requirements,
        notes: &mut Vec<String>,
    ) -> Result<Option<PythonLock>, Failure> {
        let wanted = &requirements.requires_python;
        if requirements.python.is_empty() {
            if let Some(system) = programs::system_python().filter(|python| !python.meets(wanted)) {
                notes.push(format!(
                    "it asks for Python {}, and gets the system's {}; `grant --runtime` gives it another",
                    text::shorten(wanted, 40),
                    system.version()
                ));
            }
            return Ok(None);
        }
        let mut pythons: Vec<_> = self
            .pythons()
            .iter()
            .filter(|python| python.meets(wanted))
            .collect();
        if pythons.is_empty() {
            let first = self
                .pythons()
                .first()
                .ok_or_else(|| no_python("3.8 or later", "3"))?;
            notes.push(format!(
                "it asks for Python {}, and gets {}; `uv python install` gets others",
                text::shorten(wanted, 40),
                first.version()
            ));
            pythons.push(first);
        }
        let select_for = |python| {
            let uv = self.uv(python)?;
            select(&requirements.python, |some| {
                uv.resolve(self.host, some, self.options.max_size)
            })
        };
        let mut chosen = pythons[0];
        let mut best = select_for(chosen)?;
        for python in pythons.iter().take(MAX_PYTHONS).skip(1) {
            if best
                .left_out
                .iter()
                .any(|(_, reason)| reason.contains("Python"))
            {
                let other = select_for(python)?;
                if other.left_out.len() < best.left_out.len() {
                    best = other;
                    chosen = python;
                }
            }
        }
        notes.extend(
            best.left_out
                .iter()
                .map(|(each, reason)| format!("{} was left out: {reason}", each.as_str())),
        );
        if let Some(lock) = &best.resolved {
            notes.extend(
                self.uv(chosen)?
                    .note_old_versions(&requirements.python, lock),
            );
        }
        Ok(best.resolved.filter(|lock| !lock.packages.is_empty()))
    }

    fn resolve_node(
        &self,
        requirements: &[NodeRequirement],
        notes: &mut Vec<String>,
    ) -> Result<Option<NodeLock>, Failure> {
        if requirements.is_empty() {
            return Ok(None);
        }
        let npm = self.npm()?;
        let selection = select(requirements, |some| {
            npm.resolve(self.host, self.environments.work_folder()?.path(), some)
        })?;
        notes.extend(
            selection
                .left_out
                .iter()
                .map(|(each, reason)| format!("npm:{} was left out: {reason}", each.as_str())),
        );
        Ok(selection.resolved.map(|resolution| {
            let scripts = resolution.with_scripts.iter();
            notes.extend(scripts.map(|name| {
                format!(
                    "npm:{name} has an install script, which is not run; the package may need it"
                )
            }));
            resolution.lock
        }))
    }

    /// Builds the environment of `lock`, unless it is there.
    pub fn build(&self, lock: &Lock) -> Result<(), Failure> {
        let id = lock.id();
        self.built.get(id.clone(), || {
            if is_built(self.host, &id) {
                return Ok(());
            }
            let work = self.environments.work_folder()?;
            let folder = work.path().join("environment");
            fs::create_dir(&folder).map_err(internal)?;
            let mut record = Record::default();
            if let Some(python) = lock.python() {
                self.build_venv(python, &folder.join(PYTHON), &mut record)?;
            }
            if let Some(node) = lock.node() {
                let npm = self.npm()?;
                fs::create_dir(folder.join(NODE)).map_err(internal)?;
                npm.install(self.host, &folder.join(NODE), node)?;
                record.node = Some(npm.programs.node.clone());
            }
            self.environments
                .keep(&folder, &record, &id)
                .map_err(internal)
        })
    }

    fn build_venv(
        &self,
        locked: &PythonLock,
        venv: &Path,
        record: &mut Record,
    ) -> Result<(), Failure> {
        let version = &locked.version;
        let python = self
            .pythons()
            .iter()
            .find(|python| python.version() == *version);
        let python = python.ok_or_else(|| no_python(version, version))?;
        let pending = Mutex::new(locked.packages.iter());
        let next = || lock(&pending).next();
        let install = || {
            std::iter::from_fn(next)
                .try_for_each(|(name, package)| self.install_wheel(python, name, package))
        };
        thread::scope(|scope| {
            let threads: Vec<_> = (0..PARALLEL_WHEELS).map(|_| scope.spawn(install)).collect();
            threads.into_iter().try_for_each(|thread| {
                thread
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
        })?;

        python.make_venv(venv).map_err(internal)?;
        record.python = Some(python.path.clone());
        for (name, package) in &locked.packages {
            let key = wheels::key(version, name, package);
            wheels::link(&self.environments.wheel(&key), venv).map_err(internal)?;
            record.wheels.push(key);
        }
        Ok(())
    }

    fn install_wheel(
        &self,
        python: &Python,
        name: &str,
        package: &PythonPackage,
    ) -> Result<(), Failure> {
        let key = wheels::key(&python.version(), name, package);
        self.wheels.get(key.clone(), || {
            if self.environments.wheel(&key).exists() {
                return Ok(());
            }
            let work = self.environments.work_folder()?;
            self.uv(python)?
                .install(self.host, work.path(), name, package)?;
            let installed = work.path().join(INSTALLED);
            // Without the cache, less has to be written to the disk.
            fs::remove_dir_all(work.path().join("cache")).map_err(internal)?;
            wheels::relocate_commands(&installed).map_err(internal)?;
            self.environments
                .keep_wheel(&installed, &key)
                .map_err(internal)
        })
    }

    fn pythons(&self) -> &[Python] {
        self.pythons.get_or_init(programs::pythons)
    }

    fn uv(&self, python: &Python) -> Result<Arc<Uv>, Failure> {
        self.uvs.get(python.minor, || {
            Uv::new(
                python.clone(),
                self.options.min_age,
                self.environments.work_folder()?,
            )
            .map(Arc::new)
        })
    }

    fn npm(&self) -> Result<&Npm, Failure> {
        let npm = self.npm.get_or_init(|| Npm::new(self.options.min_age));
        npm.as_ref().map_err(Failure::clone)
    }
}

fn no_python(wanted: &str, version: &str) -> Failure {
    Code::START_FAILED
        .because(format!(
            "the packages need Python {wanted}, which is not on PATH or among those of uv and pyenv"
        ))
        .suggest(format!("To get it: uv python install {version}"))
}
