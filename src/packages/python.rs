//! Runs uv, to resolve requirements and to install one wheel.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::TempDir;

use super::confined::{Answer, Confined, INSTALL_TIMEOUT, RESOLVE_TIMEOUT, internal};
use super::gateway::{Index, PythonIndex, base_url};
use super::lock::{PythonLock, PythonPackage};
use super::programs::{self, Python};
use super::requirement::{PythonRequirement, normalize};
use super::selection::Resolved;
use crate::exec::Host;
use crate::policy::packages::python_paths;
use crate::result::{Code, Failure};

/// The folder in a work folder that a wheel is installed in.
pub const INSTALLED: &str = "installed";
/// uv only ever runs the Python of this empty venv, so no package's `.pth` file or `sitecustomize` runs.
const VENV: &str = "venv";
const MAX_YEARS_BEHIND: i64 = 2;

/// uv, for one Python.
pub struct Uv {
    program: PathBuf,
    pub python: Python,
    index: PythonIndex,
    /// The work folder of every resolution, with uv's cache of metadata. Nothing is installed from it.
    resolving: TempDir,
}

impl Uv {
    pub fn new(python: Python, min_age: Duration, resolving: TempDir) -> Result<Self, Failure> {
        python
            .make_venv(&resolving.path().join(VENV))
            .map_err(internal)?;
        Ok(Self {
            program: programs::uv()?,
            index: PythonIndex::new(&python.version(), min_age)?,
            python,
            resolving,
        })
    }

    pub fn resolve(
        &self,
        host: &Host,
        requirements: &[PythonRequirement],
        max_size: u64,
    ) -> Result<Resolved<PythonLock>, Failure> {
        let lines: Vec<_> = requirements.iter().map(PythonRequirement::as_str).collect();
        let arguments = "compile - --generate-hashes --no-header --no-annotate";
        let answer = self.run(
            host,
            self.resolving.path(),
            arguments,
            lines.join("\n"),
            RESOLVE_TIMEOUT,
        )?;
        Ok(answer.and_then(|pinned| {
            let lock = PythonLock {
                version: self.python.version(),
                packages: read_pinned(&pinned)?,
            };
            lock.check()?;
            self.check_size(&lock, max_size)?;
            Ok(lock)
        }))
    }

    /// uv goes back as far as it must to find wheels that fit together, and says nothing. This names each package
    /// that was asked for without a version, and got a very old one.
    pub fn note_old_versions(
        &self,
        requirements: &[PythonRequirement],
        lock: &PythonLock,
    ) -> Vec<String> {
        let note = |requirement: &PythonRequirement| {
            let name = requirement.name();
            let version = &lock.packages.get(&name)?.version;
            let years = self.index.years_behind(&name, version)?;
            (years >= MAX_YEARS_BEHIND).then(|| {
                format!(
                    "{name} {version} is {years} years older than its last release; to see what keeps a newer one \
                     out: --with '{name}>{version}'"
                )
            })
        };
        let unpinned = requirements
            .iter()
            .filter(|each| !each.as_str().contains(['=', '<']));
        unpinned.filter_map(note).collect()
    }

    fn check_size(&self, lock: &PythonLock, max_size: u64) -> Result<(), String> {
        let sizes = lock
            .packages
            .iter()
            .map(|(name, package)| (self.index.size(name, &package.version), name));
        let total = sizes
            .clone()
            .fold(0_u64, |total, (size, _)| total.saturating_add(size));
        match sizes.max() {
            Some((size, name)) if total > max_size => {
                let [total, size, max_size] =
                    [total, size, max_size].map(|bytes| bytes.div_ceil(1_000_000));
                Err(format!(
                    "with it the skill's wheels are {total} MB ({name} is {size} MB), and the limit is {max_size} MB; \
                     see --max-size"
                ))
            }
            _ => Ok(()),
        }
    }

    /// Installs one package, without its dependencies, in [`INSTALLED`] in the empty folder `work`.
    pub fn install(
        &self,
        host: &Host,
        work: &Path,
        name: &str,
        package: &PythonPackage,
    ) -> Result<(), Failure> {
        self.python.make_venv(&work.join(VENV)).map_err(internal)?;
        let hashes: String = package
            .sha256
            .iter()
            .map(|hash| format!(" --hash=sha256:{hash}"))
            .collect();
        let pinned = format!("{name}=={}", package.version);
        let arguments = format!(
            "install -r - --prefix {INSTALLED} --no-deps --require-hashes --compile-bytecode --link-mode hardlink"
        );
        let answer = self.run(
            host,
            work,
            &arguments,
            [&*pinned, &hashes].concat(),
            INSTALL_TIMEOUT,
        )?;
        answer.map(drop).map_err(|reason| {
            Code::CHANGE_REFUSED.because(format!("cannot install {pinned}: {reason}"))
        })
    }

    fn run(
        &self,
        host: &Host,
        work: &Path,
        arguments: &str,
        stdin: String,
        timeout: Duration,
    ) -> Result<Answer, Failure> {
        let arguments = format!(
            "pip {arguments} --quiet --color never --no-config --no-python-downloads --only-binary :all: \
             --cache-dir cache --python {VENV}/bin/python --index-url {}",
            base_url()
        );
        let mut argv = vec![self.program.clone().into()];
        argv.extend(arguments.split(' ').map(Into::into));
        let mut paths =
            python_paths(&work.join(VENV)).map_err(|reason| Code::START_FAILED.because(reason))?;
        paths.extend(programs::readable([&self.program]));
        let confined = Confined {
            argv,
            paths,
            work,
            stdin,
            timeout,
        };
        Ok(confined
            .run(host, &self.index)?
            .map_err(|stderr| self.index.explain(&summary(&stderr))))
    }
}

/// uv's error on one line, without its decoration and without its hints, which name options that we do not have.
fn summary(stderr: &str) -> String {
    let error = stderr.split("hint:").next().unwrap_or_default();
    let is_decoration = |word: &&str| ["error:", "cause:", "×", "│", "╰─▶", "├─▶"].contains(word);
    let words: Vec<_> = error
        .split_whitespace()
        .filter(|word| !is_decoration(word))
        .collect();
    let line = words.join(" ");
    let cause = line.find("Because").map_or(&*line, |start| &line[start..]);
    format!("uv: {cause}")
}

/// Reads the requirements file that uv wrote.
fn read_pinned(text: &str) -> Result<BTreeMap<String, PythonPackage>, String> {
    let mut packages = BTreeMap::new();
    for line in text.replace("\\\n", " ").lines() {
        let mut words = line.split_whitespace();
        let Some(first) = words.next().filter(|first| !first.starts_with('#')) else {
            continue;
        };
        let Some((name, version)) = first.split_once("==") else {
            return Err(format!(
                "its dependency {first} comes from git, a URL or a path"
            ));
        };
        let mut sha256: Vec<String> = words
            .filter_map(|word| word.strip_prefix("--hash=sha256:"))
            .map(String::from)
            .collect();
        sha256.sort();
        let package = PythonPackage {
            version: version.into(),
            sha256,
        };
        packages.insert(normalize(name), package);
    }
    Ok(packages)
}
