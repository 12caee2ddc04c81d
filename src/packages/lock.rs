//! The exact packages of an environment, with their hashes. A lock may come from anyone, so making one checks it. It
//! names no index.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::requirement::{is_node_name, is_node_range, is_python_name};
use crate::base::{digest, text};

/// The most packages in a lock, for each language.
const MAX_PACKAGES: usize = 5000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "Contents")]
pub struct Lock(Contents);

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Contents {
    #[serde(rename = "python", skip_serializing_if = "Option::is_none")]
    pub python: Option<PythonLock>,
    #[serde(rename = "node", skip_serializing_if = "Option::is_none")]
    pub node: Option<NodeLock>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct PythonLock {
    /// The interpreter's, as in `3.12`.
    #[serde(rename = "version")]
    pub version: String,
    #[serde(rename = "packages")]
    pub packages: BTreeMap<String, PythonPackage>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct PythonPackage {
    #[serde(rename = "version")]
    pub version: String,
    /// One for each of its wheels for Linux and this Python.
    #[serde(rename = "sha256")]
    pub sha256: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct NodeLock {
    /// What the skill asked for.
    #[serde(rename = "dependencies")]
    pub dependencies: Ranges,
    /// By their paths, as in `node_modules/a/node_modules/b`.
    #[serde(rename = "packages")]
    pub packages: BTreeMap<String, NodePackage>,
}

pub type Ranges = BTreeMap<String, String>;

/// What npm needs of an entry of `package-lock.json`, under its names there. Those names are stored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct NodePackage {
    /// Set if it is installed under another name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    pub version: String,
    /// A package that comes inside another has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub integrity: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub in_bundle: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub optional: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub os: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub cpu: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub libc: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub bundle_dependencies: Vec<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub bin: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub dependencies: Ranges,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub optional_dependencies: Ranges,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub peer_dependencies: Ranges,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub peer_dependencies_meta: BTreeMap<String, BTreeMap<String, bool>>,
}

impl Lock {
    /// The name of its environment. It is stored, so what goes into it must not change.
    pub fn id(&self) -> String {
        digest::sha256(serde_json::to_vec(self).expect("its keys are strings"))
    }

    /// Each package with its version.
    pub fn pins(&self) -> BTreeSet<String> {
        let python = self
            .python()
            .into_iter()
            .flat_map(|python| &python.packages);
        let mut pins = BTreeSet::from_iter(
            python.map(|(name, package)| format!("{name} {}", package.version)),
        );
        for (path, package) in self.node().into_iter().flat_map(|node| &node.packages) {
            pins.insert(format!(
                "npm:{} {}",
                package.registry_name(path),
                package.version
            ));
        }
        pins
    }

    pub fn is_empty(&self) -> bool {
        self.pins().is_empty()
    }

    pub(super) fn python(&self) -> Option<&PythonLock> {
        self.0.python.as_ref()
    }

    pub(super) fn node(&self) -> Option<&NodeLock> {
        self.0.node.as_ref()
    }
}

impl TryFrom<Contents> for Lock {
    type Error = String;

    fn try_from(contents: Contents) -> Result<Self, String> {
        contents.python.iter().try_for_each(PythonLock::check)?;
        contents.node.iter().try_for_each(NodeLock::check)?;
        Ok(Self(contents))
    }
}

impl PythonLock {
    pub fn check(&self) -> Result<(), String> {
        let minor = self.version.strip_prefix("3.");
        if !minor.is_some_and(|minor| is_made_of(minor, u8::is_ascii_digit, "")) {
            return Err(refuse(
                &self.version,
                "is no version of Python, such as 3.12",
            ));
        }
        check_count(self.packages.len())?;
        let is_hash =
            |hash: &String| hash.len() == 64 && is_made_of(hash, u8::is_ascii_hexdigit, "");
        for (name, package) in &self.packages {
            if !is_python_name(name) || !is_version(&package.version) {
                return Err(refuse(name, "needs a plain name and one version"));
            } else if package.sha256.is_empty() || !package.sha256.iter().all(is_hash) {
                return Err(refuse(name, "needs the SHA-256 of its wheel"));
            }
        }
        Ok(())
    }
}

impl NodeLock {
    pub fn check(&self) -> Result<(), String> {
        check_count(self.packages.len())?;
        check_ranges(&self.dependencies)?;
        self.packages
            .iter()
            .try_for_each(|(path, package)| package.check(path, self.is_bundled(path)))
    }

    /// Whether `path` is inside a package that brings others in its own tarball.
    fn is_bundled(&self, path: &str) -> bool {
        let mut outer = path
            .match_indices("/node_modules/")
            .filter_map(|(end, _)| self.packages.get(&path[..end]));
        outer.any(|package| !package.bundle_dependencies.is_empty())
    }
}

/// The name by which other packages import the Node package at `path`.
pub fn installed_name(path: &str) -> &str {
    path.rsplit("node_modules/").next().unwrap_or(path)
}

impl NodePackage {
    /// Its name in the registry, if it is installed at `path`.
    pub fn registry_name<'a>(&'a self, path: &'a str) -> &'a str {
        self.name.as_deref().unwrap_or(installed_name(path))
    }

    fn check(&self, path: &str, is_bundled: bool) -> Result<(), String> {
        let is_placed = path
            .strip_prefix("node_modules/")
            .is_some_and(|rest| rest.split("/node_modules/").all(is_node_name));
        let is_hash = |hash: &str| {
            hash.split_once('-').is_some_and(|(algorithm, digest)| {
                ["sha1", "sha256", "sha384", "sha512"].contains(&algorithm)
                    && is_made_of(digest, u8::is_ascii_alphanumeric, "+/=")
            })
        };
        let has_hash = match &self.integrity {
            Some(hashes) => hashes.split(' ').all(is_hash),
            None => self.in_bundle && is_bundled,
        };
        let leads_out =
            |path: &String| path.starts_with('/') || path.split('/').any(|part| part == "..");
        if !is_placed || !is_node_name(self.registry_name(path)) || !is_version(&self.version) {
            return Err(refuse(path, "needs a plain name and one version"));
        } else if !has_hash {
            return Err(refuse(path, "needs the hash of its tarball"));
        } else if self.bin.keys().chain(self.bin.values()).any(leads_out) {
            return Err(refuse(path, "has a command outside its own folder"));
        }
        [
            &self.dependencies,
            &self.optional_dependencies,
            &self.peer_dependencies,
        ]
        .into_iter()
        .try_for_each(check_ranges)
    }
}

fn check_ranges(ranges: &Ranges) -> Result<(), String> {
    let mut all = ranges.iter();
    match all.find(|(name, range)| !is_node_name(name) || !is_node_range(range)) {
        Some((name, _)) => Err(refuse(name, "comes from git, a URL or a path")),
        None => Ok(()),
    }
}

fn check_count(count: usize) -> Result<(), String> {
    if count > MAX_PACKAGES {
        return Err(format!("a lock has at most {MAX_PACKAGES} packages"));
    }
    Ok(())
}

fn is_version(version: &str) -> bool {
    version.starts_with(|first: char| first.is_ascii_digit())
        && is_made_of(version, u8::is_ascii_alphanumeric, ".+!-")
}

fn is_made_of(word: &str, class: fn(&u8) -> bool, others: &str) -> bool {
    (1..=200).contains(&word.len())
        && word
            .bytes()
            .all(|byte| class(&byte) || others.as_bytes().contains(&byte))
}

fn refuse(what: &str, why: &str) -> String {
    format!("among the packages, {:?} {why}", text::shorten(what, 80))
}

#[cfg(test)]
mod tests {
    use super::*;

    const NODE: &str = concat!(
        r#""node":{"dependencies":{"a":"^1"},"packages":{"node_modules/a":"#,
        r#"{"version":"1.2.3","integrity":"sha512-AAAA","bin":{"a":"cli.js"},"dependencies":{"b":"~2"}}}}"#
    );

    fn sample() -> String {
        format!(
            "[python]\nversion = '3.11'\npackages.six = {{ version = '1.17.0', sha256 = ['{}'] }}\n\
             [node]\ndependencies = {{ a = '^1' }}\n\
             [node.packages.'node_modules/a']\nversion = '1.2.3'\nintegrity = 'sha512-AAAA'\n\
             bin = {{ a = 'cli.js' }}\ndependencies = {{ b = '~2' }}\n",
            "0".repeat(64)
        )
    }

    #[test]
    fn a_lock_keeps_its_id_through_toml() {
        let lock: Lock = toml::from_str(&sample()).unwrap();
        let again: Lock = toml::from_str(&toml::to_string(&lock).unwrap()).unwrap();
        assert_eq!((again.id(), again.pins().len()), (lock.id(), 2));
        let stored = format!(
            r#"{{"python":{{"version":"3.11","packages":{{"six":{{"version":"1.17.0","sha256":["{}"]}}}}}},{NODE}}}"#,
            "0".repeat(64)
        );
        assert_eq!(lock.id(), digest::sha256(stored));
        let other: Lock = toml::from_str(&sample().replace("1.17", "1.16")).unwrap();
        assert_ne!(other.id(), lock.id());
    }

    #[test]
    fn a_lock_with_a_url_a_path_an_option_or_no_hash_is_refused() {
        for (good, bad) in [
            ("'3.11'", "'3.11/../..'"),
            ("packages.six", "packages.'-e six'"),
            ("'1.17.0'", "'1.17.0 --index-url x'"),
            ("['0", "['x"),
            ("'^1'", "'git+https://example.com/a'"),
            ("'~2'", "'file:../b'"),
            ("node_modules/a", "node_modules/../a"),
            ("integrity = 'sha512-AAAA'", ""),
            ("integrity = 'sha512-AAAA'", "inBundle = true"),
            (
                "integrity",
                "resolved = 'https://example.com/a.tgz'\nintegrity",
            ),
            ("integrity", "link = true\nintegrity"),
            ("cli.js", "../../cli.js"),
        ] {
            let changed = sample().replace(good, bad);
            assert!(toml::from_str::<Lock>(&changed).is_err(), "{bad}");
        }
    }
}
