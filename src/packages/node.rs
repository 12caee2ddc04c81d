//! Runs npm, to resolve requirements and to install a lock.

use std::fs;
use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};

use super::confined::{Answer, Confined, INSTALL_TIMEOUT, RESOLVE_TIMEOUT, internal};
use super::gateway::{Index, NodeIndex, base_url};
use super::lock::{NodeLock, NodePackage, Ranges};
use super::node_tree::{self, Platform};
use super::programs;
use super::requirement::NodeRequirement;
use super::selection::Resolved;
use crate::exec::Host;
use crate::manifest::folder::Folder;
use crate::policy::packages::NODE_HOOKS;
use crate::result::{Code, Failure};

const LOCK_FILE: &str = "package-lock.json";
/// The fields of an entry of [`LOCK_FILE`] that [`NodePackage`] has.
const LOCKED_FIELDS: [&str; 14] = [
    "name",
    "version",
    "integrity",
    "inBundle",
    "optional",
    "os",
    "cpu",
    "libc",
    "bundleDependencies",
    "bin",
    "dependencies",
    "optionalDependencies",
    "peerDependencies",
    "peerDependenciesMeta",
];

pub struct Npm {
    pub programs: programs::Npm,
    index: NodeIndex,
}

pub struct NodeResolution {
    pub lock: NodeLock,
    /// The packages that have an install script.
    pub with_scripts: Vec<String>,
}

impl Npm {
    pub fn new(min_age: Duration) -> Result<Self, Failure> {
        let programs = programs::npm()?;
        Ok(Self {
            index: NodeIndex::new(programs::prefix(&programs.node), min_age)?,
            programs,
        })
    }

    /// `work` is an empty folder.
    pub fn resolve(
        &self,
        host: &Host,
        work: &Path,
        requirements: &[NodeRequirement],
    ) -> Result<Resolved<NodeResolution>, Failure> {
        let ranges = requirements
            .iter()
            .map(|each| (each.name().into(), each.range().into()));
        let dependencies: Ranges = ranges.collect();
        write(work, "package.json", &json!({"dependencies": dependencies}))?;
        if let Err(reason) = self.run(host, work, "install --package-lock-only", RESOLVE_TIMEOUT)? {
            return Ok(Err(reason));
        }
        let file = Folder::open(work).and_then(|folder| folder.file(Path::new(LOCK_FILE)));
        let written = serde_json::from_reader(std::io::BufReader::new(file.map_err(internal)?));
        Ok(read_lock(
            &written.map_err(|error| internal(error.into()))?,
            dependencies,
        ))
    }

    /// Makes the empty folder `work` a project with the packages of `lock`.
    pub fn install(&self, host: &Host, work: &Path, lock: &NodeLock) -> Result<(), Failure> {
        let project = json!({"dependencies": lock.dependencies});
        let mut packages = json!({"": project});
        for (path, package) in &lock.packages {
            packages[path] = json!(package);
            if !package.in_bundle {
                packages[path]["resolved"] =
                    NodeIndex::tarball(package.registry_name(path), &package.version).into();
            }
        }
        write(work, "package.json", &project)?;
        write(
            work,
            LOCK_FILE,
            &json!({"lockfileVersion": 3, "packages": packages}),
        )?;
        fs::write(work.join(NODE_HOOKS), include_str!("register.mjs")).map_err(internal)?;
        fs::write(work.join("hooks.mjs"), include_str!("hooks.mjs")).map_err(internal)?;
        let answer = self.run(host, work, "ci", INSTALL_TIMEOUT)?;
        // npm makes no cache if it had nothing to fetch.
        let _ = fs::remove_dir_all(work.join("cache"));
        let platform = Platform::of(&self.programs.node).map_err(internal)?;
        let is_installed = |path: &str| work.join(path).join("package.json").exists();
        let reason = match (answer, node_tree::missing(lock, &platform, is_installed)) {
            (Ok(_), None) => return Ok(()),
            (Ok(_), Some(package)) => self.index.explain(&format!(
                "npm could not get the optional {package}, or it has another hash"
            )),
            (Err(reason), _) => reason,
        };
        Err(Code::CHANGE_REFUSED.because(format!("cannot install the Node packages: {reason}")))
    }

    fn run(
        &self,
        host: &Host,
        work: &Path,
        arguments: &str,
        timeout: Duration,
    ) -> Result<Answer, Failure> {
        // A git dependency is built even under --ignore-scripts. The gateway lists none, and there is no git for one.
        let arguments = format!(
            "{arguments} --ignore-scripts --git=/bin/false --no-audit --no-fund --no-update-notifier --loglevel=error \
             --logs-max=0 --fetch-retry-mintimeout=200 --fetch-retry-maxtimeout=2000 \
             --prefix=. --cache=cache --globalconfig=/dev/null --registry={}/",
            base_url()
        );
        let programs::Npm { node, script } = &self.programs;
        let mut argv = vec![node.into(), script.into()];
        argv.extend(arguments.split(' ').map(Into::into));
        let confined = Confined {
            argv,
            paths: [
                programs::node_paths(node),
                programs::readable([programs::prefix(script)]),
            ]
            .concat(),
            work,
            stdin: String::new(),
            timeout,
        };
        Ok(confined
            .run(host, &self.index)?
            .map_err(|stderr| self.index.explain(&summary(&stderr))))
    }
}

fn write(folder: &Path, name: &str, content: &Value) -> Result<(), Failure> {
    fs::write(folder.join(name), content.to_string()).map_err(internal)
}

/// The first lines of npm's error, without the gateway's address.
fn summary(stderr: &str) -> String {
    let lines = stderr.lines().map(|line| {
        line.trim_start_matches("npm error")
            .trim_start_matches("npm ERR!")
            .trim()
    });
    let lines: Vec<_> = lines.filter(|line| !line.is_empty()).take(2).collect();
    let text = lines.join(": ").replace(&format!("{}/", base_url()), "");
    format!(
        "npm: {}",
        text.replace("/-/", "@")
            .replace(".tgz", "")
            .replace("%2f", "/")
    )
}

fn read_lock(written: &Value, dependencies: Ranges) -> Resolved<NodeResolution> {
    let mut lock = NodeLock {
        dependencies,
        packages: Default::default(),
    };
    let mut with_scripts = Vec::new();
    let entries = written["packages"].as_object().into_iter().flatten();
    for (path, entry) in entries.filter(|(path, _)| !path.is_empty()) {
        let fields = LOCKED_FIELDS
            .iter()
            .filter_map(|key| Some((*key, entry.get(key)?.clone())));
        let package: NodePackage = serde_json::from_value(fields.collect())
            .map_err(|error| format!("the manifest of {path} is not valid: {error}"))?;
        let name = package.registry_name(path);
        // esbuild's script only checks the program that its optional dependency brings.
        if entry["hasInstallScript"] == true && !package.optional && name != "esbuild" {
            with_scripts.push(name.to_owned());
        }
        lock.packages.insert(path.clone(), package);
    }
    lock.check()?;
    Ok(NodeResolution { lock, with_scripts })
}
