//! Checks that npm installed a whole lock. It leaves out an optional package that it could not get, and succeeds.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::lock::{NodeLock, NodePackage, installed_name};

/// In npm's words.
pub struct Platform {
    cpu: &'static str,
    libc: &'static str,
}

impl Platform {
    /// That of the program `node`, whose first page names its loader.
    pub fn of(node: &Path) -> io::Result<Self> {
        let mut head = Vec::new();
        File::open(node)?.take(4096).read_to_end(&mut head)?;
        let is_musl = String::from_utf8_lossy(&head).contains("ld-musl");
        Ok(Self {
            cpu: if cfg!(target_arch = "aarch64") {
                "arm64"
            } else {
                "x64"
            },
            libc: if is_musl { "musl" } else { "glibc" },
        })
    }

    fn fits(&self, package: &NodePackage) -> bool {
        let allows = |list: &[String], own: &str| {
            let is_named = |word: &String| word == own || word == "any";
            !list.contains(&format!("!{own}"))
                && (list.iter().any(is_named) || list.iter().all(|word| word.starts_with('!')))
        };
        allows(&package.os, "linux")
            && allows(&package.cpu, self.cpu)
            && allows(&package.libc, self.libc)
    }
}

/// A package of `lock` that should be installed and is not. It need not be if it is for another platform, if it needs
/// such a package, or if such a package brings it.
pub fn missing(
    lock: &NodeLock,
    platform: &Platform,
    is_installed: impl Fn(&str) -> bool,
) -> Option<String> {
    let mut absent = Vec::from_iter(
        lock.packages
            .iter()
            .filter(|(path, package)| !package.in_bundle && !is_installed(path)),
    );
    let (mut skipped, mut brought) = (BTreeSet::new(), BTreeSet::new());
    loop {
        let before = absent.len();
        absent.retain(|&(path, package)| {
            let name = installed_name(path);
            let needs = || {
                package
                    .dependencies
                    .keys()
                    .chain(package.peer_dependencies.keys())
            };
            let is_excused = !platform.fits(package)
                || brought.contains(name)
                || needs().any(|needed| skipped.contains(needed.as_str()));
            if is_excused {
                skipped.insert(name);
                brought.extend(
                    needs()
                        .chain(package.optional_dependencies.keys())
                        .map(String::as_str),
                );
            }
            !is_excused
        });
        if absent.len() == before {
            let (path, package) = absent.first()?;
            return Some(format!(
                "{}@{}",
                package.registry_name(path),
                package.version
            ));
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_goes_with_another_platform_may_be_absent() {
        let lock = json!({"dependencies": {}, "packages": {
            "node_modules/wrapper": {"version": "1", "optionalDependencies": {"mac": "1", "own": "1"}},
            "node_modules/own": {"version": "1", "os": ["!win32"], "cpu": ["x64"], "libc": ["glibc"]},
            "node_modules/mac": {"version": "1", "os": ["darwin"], "dependencies": {"brought": "1"}},
            "node_modules/musl": {"version": "1", "libc": ["musl"]},
            "node_modules/arm": {"version": "1", "cpu": ["!x64"]},
            "node_modules/brought": {"version": "1"},
            "node_modules/a-dependent": {"version": "1", "dependencies": {"mac": "1"}},
        }});
        let lock: NodeLock = serde_json::from_value(lock).unwrap();
        let platform = Platform {
            cpu: "x64",
            libc: "glibc",
        };
        let with = |names: &[&str]| {
            missing(&lock, &platform, |path| {
                names.iter().any(|name| path.ends_with(name))
            })
        };
        assert_eq!(with(&["wrapper", "own"]), None);
        assert_eq!(with(&["wrapper"]).unwrap(), "own@1");
        assert_eq!(with(&["own"]).unwrap(), "wrapper@1");
    }
}
