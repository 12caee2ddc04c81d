//! The paths outside a repository's own folder that its settings make git run or read as settings.

use std::env;
use std::path::{Path, PathBuf};
use std::str::Chars;

use super::protected::Protected;
use crate::base::links::{self, Followed};
use crate::manifest::folder::Folder;

/// The most files of settings that are read for one repository.
const MAX_FILES: usize = 64;

/// A `.git` that is no folder names the folder that has the settings and the hooks.
pub fn is_dot_git(path: &Path) -> bool {
    path.file_name()
        .is_some_and(|name| name.eq_ignore_ascii_case(".git"))
}

/// The paths to freeze for the repository `git_folder`: the files that its settings include, on any condition, the
/// folders that `core.hooksPath` names in any of them, and each symlink on the way to those.
pub fn named_paths(git_folder: &Path, protected: &Protected) -> Vec<PathBuf> {
    let top = match git_folder.parent() {
        Some(top) if is_dot_git(git_folder) => top,
        _ => git_folder,
    };
    let mut files = ["config", "config.worktree"]
        .map(|name| git_folder.join(name))
        .to_vec();
    let mut named = Vec::new();
    let mut done = 0;
    while done < MAX_FILES
        && let Some(file) = files.get(done).cloned()
    {
        done += 1;
        for (section, key, value) in settings(&read(&file).unwrap_or_default()) {
            let (counterpart, base) = match (section.as_str(), key.as_str()) {
                ("core", "hookspath") => ("hooks", top),
                ("include" | "includeif", "path") => ("config", file.parent().unwrap_or(top)),
                _ => continue,
            };
            let path = match value.strip_prefix("~/").zip(env::home_dir()) {
                Some((rest, home)) => home.join(rest),
                None => base.join(&value),
            };
            if protected.is_frozen_in_git_folder(counterpart.as_ref()) {
                let Followed { end, links } = links::follow(&path);
                named.extend(links.into_iter().chain([end]));
            }
            if counterpart == "config" && !files.contains(&path) {
                files.push(path);
            }
        }
    }
    named
}

fn read(file: &Path) -> Option<String> {
    let file = file.canonicalize().ok()?;
    let folder = Folder::open(file.parent()?).ok()?;
    let bytes = folder.read(Path::new(file.file_name()?)).ok()?;
    Some(String::from_utf8_lossy(&bytes).into())
}

/// Each setting that has a value, with its section and its key in lower case. A subsection is left out.
fn settings(config: &str) -> Vec<(String, String, String)> {
    let mut all = Vec::new();
    let mut section = String::new();
    let mut key = String::new();
    let config = config.replace("\r\n", "\n");
    let mut rest = config.chars();
    while let Some(character) = rest.next() {
        match character {
            '[' => section = read_header(&mut rest),
            '=' => {
                let value = read_value(&mut rest);
                if !value.is_empty() {
                    all.push((section.clone(), key.clone(), value));
                }
            }
            '#' | ';' => skip_line(&mut rest),
            '\n' => {}
            _ => {
                key.extend(
                    character
                        .is_ascii_graphic()
                        .then(|| character.to_ascii_lowercase()),
                );
                continue;
            }
        }
        key.clear();
    }
    all
}

fn skip_line(rest: &mut Chars) {
    rest.find(|character| *character == '\n');
}

/// Reads past the `]`, and returns the section's name.
fn read_header(rest: &mut Chars) -> String {
    let mut header = String::new();
    let mut is_quoted = false;
    while let Some(character) = rest.next() {
        match character {
            '"' => is_quoted = !is_quoted,
            '\\' => _ = rest.next(),
            ']' if !is_quoted => break,
            _ if !is_quoted => header.push(character),
            _ => {}
        }
    }
    header.trim().to_ascii_lowercase()
}

/// Reads past the value's last line. Returns it without its quotes, its backslashes and the spaces around it.
fn read_value(rest: &mut Chars) -> String {
    let mut value = String::new();
    let mut is_quoted = false;
    while let Some(character) = rest.next() {
        match character {
            '\n' => break,
            '"' => is_quoted = !is_quoted,
            '\\' => value.extend(rest.next().filter(|escaped| *escaped != '\n')),
            '#' | ';' if !is_quoted => {
                skip_line(rest);
                break;
            }
            _ => value.push(character),
        }
    }
    value.trim().into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_path_is_found_however_its_setting_is_written(
            header in r#"\[(includeIf "[a-z:/\] ]{0,8}a"|INCLUDE)\]( |\n|\r\n\t)"#,
            before in r"(bare|# C:\\|bare ; \[x\\|a = b # \\|a = b\\\\)",
            path in r#"[a-z][a-z/ #;"\\=]{0,8}[a-z]"#,
            end in "( [#;] \"why)?(\n|\r\n)?",
        ) {
            let quoted = path.replace('\\', r"\\").replace('"', "\\\"");
            let config = format!("\u{feff}[core]\n{before}\n{header}Path = \\\n\"{quoted}\"{end}");
            let (section, key, value) = &settings(&config).pop().unwrap();
            prop_assert!(section.starts_with("include"));
            prop_assert_eq!((key.as_str(), value), ("path", &path));
        }

        #[test]
        fn no_text_makes_the_reader_panic(config in r#"[\[\]"\\=#; \né.a]{0,24}"#) {
            settings(&config);
        }
    }
}
