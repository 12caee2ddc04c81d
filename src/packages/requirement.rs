//! What a skill may ask an installer for: a package of the index, by name and version. No URL, path or option fits.

use std::sync::LazyLock;

use regex::Regex;
use serde::{Deserialize, Serialize};

/// The longest requirement, in bytes.
const MAX_LENGTH: usize = 500;
/// Both installers take a word with such an ending for a file.
const ARCHIVES: [&str; 13] = [
    ".whl", ".zip", ".tar", ".gz", ".tgz", ".bz2", ".tbz", ".xz", ".txz", ".lz", ".tlz", ".lzma",
    ".zst",
];
const PYTHON_NAME: &str = "[A-Za-z0-9](?:[A-Za-z0-9._-]*[A-Za-z0-9])?";

static PYTHON: LazyLock<Regex> = LazyLock::new(|| {
    let clause = r"(?:===?|[<>]=?|[!~]=) *v?[0-9][A-Za-z0-9.*+!_-]*";
    let clauses = format!("{clause}(?: *, *{clause})*");
    let extras = format!(r"\[ *{PYTHON_NAME}(?: *, *{PYTHON_NAME})* *\]");
    let marker = r#"(?:[A-Za-z0-9_.,<>=!~()'"* ]|[A-Za-z0-9]-)+"#;
    regex(&format!(
        r"^({PYTHON_NAME}) *(?:{extras})? *(?:{clauses}|\( *{clauses} *\))? *(?:;{marker})?$"
    ))
});
static NODE_NAME: LazyLock<Regex> = LazyLock::new(|| {
    regex(r"^(?:@[A-Za-z0-9][A-Za-z0-9._~-]*/[A-Za-z0-9_]|[A-Za-z0-9])[A-Za-z0-9._~-]*$")
});
static NODE_RANGE: LazyLock<Regex> =
    LazyLock::new(|| regex(r"^(?:[A-Za-z0-9*^~<>= ][A-Za-z0-9*^~<>=|.+ -]*)?$"));

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is constant")
}

/// The packages that a skill asks for. Where two cannot both be had, the earlier is kept.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Requirements {
    #[serde(rename = "python")]
    pub python: Vec<PythonRequirement>,
    /// As in `>=3.10,<3.13`. It is empty if any Python will do.
    #[serde(rename = "requires_python")]
    pub requires_python: String,
    #[serde(rename = "node")]
    pub node: Vec<NodeRequirement>,
}

impl Requirements {
    /// Each package's name in its index.
    pub fn names(&self) -> Vec<String> {
        let python = self.python.iter().map(PythonRequirement::name);
        let node = self
            .node
            .iter()
            .map(|each| match each.range().strip_prefix("npm:") {
                Some(real) => format!("npm:{} (as {})", split_node(real).0, each.name()),
                None => format!("npm:{}", each.name()),
            });
        python.chain(node).collect()
    }
}

/// As in `pandas[excel]>=2; python_version >= "3.10"`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(try_from = "String")]
pub struct PythonRequirement(String);

impl TryFrom<String> for PythonRequirement {
    type Error = &'static str;

    fn try_from(written: String) -> Result<Self, Self::Error> {
        let written = written.trim();
        let found = (written.len() <= MAX_LENGTH).then(|| PYTHON.captures(written));
        match found.flatten() {
            Some(found) if !is_archive(&found[1]) => Ok(Self(written.into())),
            _ => Err(refusal(written)),
        }
    }
}

impl PythonRequirement {
    /// The name, as the index spells it.
    pub fn name(&self) -> String {
        let is_end = |character: char| !character.is_alphanumeric() && !"._-".contains(character);
        normalize(self.0.split(is_end).next().unwrap_or_default())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// As in `yaml`, or `@scope/name@^2`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(try_from = "String")]
pub struct NodeRequirement(String);

impl TryFrom<String> for NodeRequirement {
    type Error = &'static str;

    fn try_from(written: String) -> Result<Self, Self::Error> {
        let (name, range) = split_node(&written);
        if is_node_name(name) && !is_archive(name) && is_node_range(range) {
            Ok(Self(written))
        } else {
            Err(refusal(&written))
        }
    }
}

impl NodeRequirement {
    pub fn name(&self) -> &str {
        split_node(&self.0).0
    }

    pub fn range(&self) -> &str {
        match split_node(&self.0).1 {
            "" => "*",
            range => range,
        }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

fn refusal(written: &str) -> &'static str {
    if written.contains([':', '/']) || written.starts_with('.') || is_archive(written) {
        "it comes from git, a URL or a path, and only the index's packages are installed"
    } else {
        "it is not a package's name, with or without a version"
    }
}

fn is_archive(word: &str) -> bool {
    let word = word.trim().to_lowercase();
    ARCHIVES.iter().any(|ending| word.ends_with(ending))
}

/// A Python project's name in the one spelling of PEP 503.
pub fn normalize(name: &str) -> String {
    let parts = name.split(['-', '_', '.']).filter(|part| !part.is_empty());
    parts.collect::<Vec<_>>().join("-").to_lowercase()
}

/// Whether `name` is a Python project's, as [`normalize`] spells it.
pub fn is_python_name(name: &str) -> bool {
    PythonRequirement::try_from(name.to_owned()).is_ok_and(|parsed| parsed.name() == name)
}

/// The name and the range of `name@range`.
pub fn split_node(written: &str) -> (&str, &str) {
    match written.match_indices('@').find(|(at, _)| *at > 0) {
        Some((at, _)) => (&written[..at], &written[at + 1..]),
        None => (written, ""),
    }
}

pub fn is_node_name(name: &str) -> bool {
    name.len() <= MAX_LENGTH && NODE_NAME.is_match(name)
}

/// Whether a dependency's value leads to the registry: it is a range or a tag, or an alias such as `npm:other@^1`.
pub fn is_node_range(range: &str) -> bool {
    let (name, range) = range
        .strip_prefix("npm:")
        .map_or(("own", range), split_node);
    is_node_name(name)
        && range.len() <= MAX_LENGTH
        && NODE_RANGE.is_match(range)
        && !range.trim().starts_with('.')
        && !is_archive(range)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn only_a_package_of_the_index_is_a_requirement() {
        let python = |text: &str| PythonRequirement::try_from(text.to_owned());
        let full = "Py_YAML [a, b] (>=5.1, !=6.0.*) ; python_version < '3.13'";
        assert_eq!(python(full).unwrap().name(), "py-yaml");
        for refused in [
            "a @ https://example.com/a.whl",
            "git+https://example.com/a",
            "./a",
            "a-1.0.tar.gz",
            "-e a",
            "a\n-e .",
            "a; os_name == 'posix' --index-url x",
            "<package>",
        ] {
            assert!(python(refused).is_err(), "{refused}");
        }

        let node = |text: &str| NodeRequirement::try_from(text.to_owned());
        let scoped = node("@a/b@>=1.2 <2 || ^3").unwrap();
        assert_eq!((scoped.name(), scoped.range()), ("@a/b", ">=1.2 <2 || ^3"));
        assert!(node("a@npm:@b/c@^1").is_ok());
        for refused in [
            "owner/repo",
            "a@owner/repo",
            "a@github:o/r",
            "a@file:..",
            "a@..",
            "a@x.tgz",
            "-g",
            "a@npm:b@git://h/r",
            "../a",
        ] {
            assert!(node(refused).is_err(), "{refused}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 3000, ..Default::default() })]

        #[test]
        fn no_requirement_holds_a_path_an_option_or_a_second_line(text in "a(==1|;|\\[b\\])?[a1 ;=@:/.#\\\\\n'$-]{0,5}") {
            if let Ok(parsed) = PythonRequirement::try_from(text) {
                let text = parsed.as_str();
                prop_assert!(!text.contains(['\n', '/', ':', '@', '\\', '#', '$']) && !text.contains(" -"));
                prop_assert!(is_python_name(&parsed.name()));
            }
        }
    }
}
