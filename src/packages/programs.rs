//! Finds uv, npm and the Pythons on this machine, without running any of them.

use std::cmp::{Ordering, Reverse};
use std::io::{self, Read};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs};

use sandbox_runner::Access;

use crate::exec::process::environment::PATH;
use crate::policy::path::GrantedPath;
use crate::result::{Code, Failure};

/// The minor version of the oldest Python that uv supports.
const OLDEST_PYTHON: u32 = 8;

pub struct Npm {
    pub node: PathBuf,
    /// The script that is npm.
    pub script: PathBuf,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Python {
    /// The canonical path.
    pub path: PathBuf,
    /// 12 for Python 3.12.
    pub minor: u32,
}

/// The folders on `PATH`, and then the system's. A relative one would be taken from the current folder.
fn folders() -> Vec<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let all = env::split_paths(&path).chain(env::split_paths(PATH));
    all.filter(|folder| folder.is_absolute()).collect()
}

fn in_home(path: &str) -> Option<PathBuf> {
    Some(
        env::home_dir()
            .filter(|home| home.is_absolute())?
            .join(path),
    )
}

/// The canonical path of `file`, unless it is a script such as a version manager's shim.
fn binary(file: &Path) -> Option<PathBuf> {
    let path = file.canonicalize().ok().filter(|path| path.is_file())?;
    let mut magic = [0; 4];
    fs::File::open(&path).ok()?.read_exact(&mut magic).ok()?;
    (magic == *b"\x7fELF").then_some(path)
}

pub fn uv() -> Result<PathBuf, Failure> {
    let usual = [".local/bin", ".cargo/bin"].into_iter().filter_map(in_home);
    let found = folders()
        .into_iter()
        .chain(usual)
        .find_map(|folder| binary(&folder.join("uv")));
    found.ok_or_else(|| {
        Code::START_FAILED
            .because("Python packages are installed with uv, which is not on PATH, in ~/.local/bin or in ~/.cargo/bin")
            .suggest("Get it with `pipx install uv`, or see https://docs.astral.sh/uv/. A version manager's shim will not do.")
    })
}

pub fn npm() -> Result<Npm, Failure> {
    let folders = folders();
    let node = folders
        .iter()
        .find_map(|folder| binary(&folder.join("node")));
    let mut scripts = folders
        .iter()
        .filter_map(|folder| folder.join("npm").canonicalize().ok());
    match node.zip(scripts.find(|script| script.ends_with("bin/npm-cli.js"))) {
        Some((node, script)) => Ok(Npm { node, script }),
        None => Err(Code::START_FAILED
            .because("Node packages are installed with npm, and node and npm are not both on PATH")
            .suggest("Get them with `apt install npm`, or from https://nodejs.org. A version manager's shim will not do.")),
    }
}

/// The folder that a program at `PREFIX/bin/NAME` is installed in.
pub fn prefix(program: &Path) -> &Path {
    program.ancestors().nth(2).unwrap_or(program)
}

/// Those of `paths` that exist, to be read.
pub fn readable<const N: usize>(paths: [&Path; N]) -> Vec<GrantedPath> {
    paths
        .into_iter()
        .flat_map(|path| GrantedPath::new(path, Access::Read))
        .collect()
}

/// What the Node at `node` needs to run.
pub fn node_paths(node: &Path) -> Vec<GrantedPath> {
    readable([node, &prefix(node).join("lib")])
}

/// The Python that a skill without packages gets.
pub fn system_python() -> Option<Python> {
    env::split_paths(PATH).find_map(|folder| Python::at(&folder.join("python3")))
}

/// One Python of each version, the preferred first: that of `$UV_PYTHON`, then the system's, and then the others from
/// new to old.
pub fn pythons() -> Vec<Python> {
    let set = |name| {
        env::var_os(name)
            .map(PathBuf::from)
            .filter(|path| path.is_absolute())
    };
    let managers = [
        set("UV_PYTHON_INSTALL_DIR").or(in_home(".local/share/uv/python")),
        set("PYENV_ROOT")
            .or(in_home(".pyenv"))
            .map(|root| root.join("versions")),
    ];
    let list = |folder: PathBuf| {
        let mut paths: Vec<_> = fs::read_dir(folder)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path())
            .collect();
        paths.sort();
        paths
    };
    let managed = managers
        .into_iter()
        .flatten()
        .flat_map(list)
        .map(|prefix| prefix.join("bin"));
    let files = folders().into_iter().chain(managed).flat_map(list);
    let mut others: Vec<_> = files
        .filter(|file| minor_in_name(file).is_some())
        .filter_map(|file| Python::at(&file))
        .collect();
    others.sort_by_key(|python| Reverse(python.minor));

    let wanted = env::var("UV_PYTHON").unwrap_or_default();
    let by_version = others
        .iter()
        .find(|python| format!("{wanted}.").starts_with(&format!("{}.", python.version())));
    let chosen = set("UV_PYTHON")
        .and_then(|path| Python::at(&path))
        .or(by_version.cloned());
    let mut all: Vec<Python> = Vec::new();
    for python in chosen.into_iter().chain(system_python()).chain(others) {
        if all.iter().all(|known| known.minor != python.minor) {
            all.push(python);
        }
    }
    all
}

fn minor_in_name(file: &Path) -> Option<u32> {
    file.file_name()?
        .to_str()?
        .strip_prefix("python3.")?
        .parse()
        .ok()
}

impl Python {
    fn at(file: &Path) -> Option<Self> {
        let path = binary(file)?;
        let minor = minor_in_name(&path).filter(|minor| *minor >= OLDEST_PYTHON)?;
        let has_library = |lib| {
            prefix(&path)
                .join(format!("{lib}/python3.{minor}/os.py"))
                .is_file()
        };
        (has_library("lib") || has_library("lib64")).then_some(Self { path, minor })
    }

    pub fn version(&self) -> String {
        format!("3.{}", self.minor)
    }

    /// Whether a release of this minor version meets `requires_python`. A clause that cannot be read is met.
    pub fn meets(&self, requires_python: &str) -> bool {
        requires_python.split(',').all(|clause| {
            let clause = clause.replace(' ', "");
            let (operator, version) = clause.split_at(
                clause
                    .find(|first: char| first.is_ascii_digit())
                    .unwrap_or(0),
            );
            let numbers: Vec<u32> = version
                .split('.')
                .map_while(|number| number.parse().ok())
                .collect();
            let shared = numbers.len().min(2);
            let order = [3, self.minor][..shared].cmp(&numbers[..shared]);
            let has_patch = numbers.get(2).is_some_and(|patch| *patch > 0);
            match (operator, order) {
                ("==" | "===", _) => order.is_eq(),
                ("~=", _) if numbers.len() > 2 => order.is_eq(),
                (">=" | ">" | "~=", _) => order.is_ge(),
                ("<", Ordering::Equal) => has_patch,
                ("<" | "<=", _) => order.is_le(),
                ("!=", Ordering::Equal) => !version.ends_with('*'),
                _ => true,
            }
        })
    }

    /// Makes an empty venv, which works at any path.
    pub fn make_venv(&self, venv: &Path) -> io::Result<()> {
        let bin = venv.join("bin");
        fs::create_dir_all(&bin)?;
        for name in ["python", "python3", &format!("python{}", self.version())] {
            symlink(&self.path, bin.join(name))?;
        }
        let home = self.path.parent().unwrap_or(&self.path).display();
        fs::write(
            venv.join("pyvenv.cfg"),
            format!("home = {home}\ninclude-system-site-packages = false\n"),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requires_python_picks_minor_versions() {
        let meeting = |wanted| -> Vec<u32> {
            let meets = |minor: &u32| {
                Python {
                    path: PathBuf::new(),
                    minor: *minor,
                }
                .meets(wanted)
            };
            (9..14).filter(meets).collect()
        };
        assert_eq!(meeting(""), [9, 10, 11, 12, 13]);
        assert_eq!(meeting(">=3.10, <3.13, !=3.11.*"), [10, 12]);
        assert_eq!(meeting(">=3.11.4,<3.12.2,<4"), [11, 12]);
        assert_eq!(meeting("~=3.12"), [12, 13]);
        assert_eq!(meeting("~=3.12.1"), [12]);
        assert_eq!(meeting("==3.9.*"), [9]);
    }
}
