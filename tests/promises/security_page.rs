//! docs/security.md names tests that exist, and CI can run them at each isolation level.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;
use walkdir::WalkDir;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// The path and text of each Rust file under `folder`.
fn sources(folder: &str) -> Vec<(PathBuf, String)> {
    WalkDir::new(Path::new(ROOT).join(folder))
        .into_iter()
        .map(|entry| entry.unwrap().into_path())
        .filter(|path| path.extension().is_some_and(|extension| extension == "rs"))
        .map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
        .collect()
}

/// What the first group of `pattern` matches in `text`.
fn matches(pattern: &Regex, text: &str) -> BTreeSet<String> {
    let found = pattern.captures_iter(text);
    found.map(|groups| groups[1].to_owned()).collect()
}

#[test]
fn each_test_that_the_page_names_exists() {
    // A test's name has three words or more, unlike a key such as `open_files`.
    let name = Regex::new(r"`([a-z0-9]+(?:_[a-z0-9]+){2,})`").unwrap();
    let page = fs::read_to_string(Path::new(ROOT).join("docs/security.md")).unwrap();
    let mut named = matches(&name, &page);
    named.retain(|name| name.parse::<syscalls::Sysno>().is_err());
    assert!(!named.is_empty());

    let test = r"(?m)^ *#\[(?:tokio::)?test\b.*\n(?: *#\[.*\n)* *(?:async )?fn (\w+)";
    let test = Regex::new(test).unwrap();
    let existing: BTreeSet<String> = ["src", "runner/src", "tests"]
        .into_iter()
        .flat_map(sources)
        .flat_map(|(_, text)| matches(&test, &text))
        .collect();
    let missing = Vec::from_iter(named.difference(&existing));
    assert!(missing.is_empty(), "no test is called {missing:?}");
}

/// `.ci/test` repeats `tests/isolation` and `tests/library.rs` whole at each level. Of this binary it repeats only the
/// tests that the page names, and of the others none.
#[test]
fn a_test_that_depends_on_isolation_is_among_those_that_run_at_each_level() {
    let asks_for_a_layer = Regex::new(concat!(
        r#"\b(needs!|has|lacks)\([^)]*"(namespaces|landlock|cgroup|root|vm)"#,
        r"|\b(lacking|root_cannot_idmap|without_call_folder)\(",
    ))
    .unwrap();
    let tests = Path::new(ROOT).join("tests");
    let allowed = ["isolation", "library.rs", "support"].map(|name| tests.join(name));
    let (in_place, misplaced): (Vec<_>, Vec<_>) = sources("tests")
        .into_iter()
        .filter(|(_, text)| asks_for_a_layer.is_match(text))
        .map(|(path, _)| path)
        .partition(|path| allowed.iter().any(|folder| path.starts_with(folder)));
    assert!(!in_place.is_empty());
    assert!(
        misplaced.is_empty(),
        "{misplaced:?} has a test that belongs in tests/isolation"
    );
}
