//! The requirements that a skill declares: in PEP 723 blocks, requirements.txt, pyproject.toml and package.json.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::list::{List, Requirement};
use crate::author::import::Script;
use crate::base::text;
use crate::manifest::folder::Folder;
use crate::packages::requirement::normalize;

/// The most files that one requirements file may bring in, with itself.
const MAX_INCLUDED: usize = 20;
/// How much is read of all of a skill's files of requirements together.
const MAX_BYTES: usize = 4 << 20;
pub const INDEX_OPTIONS: [&str; 7] = [
    "-i",
    "--index-url",
    "--extra-index-url",
    "--index",
    "--default-index",
    "-f",
    "--find-links",
];
const PUBLIC_INDEX: &str = "https://pypi.org/simple";
pub const OWN_INDEX: &str = "only the operator chooses the index";
pub const EDITABLE: &str = "an editable install would run its code";

/// Reads the files at the top of the skill's folder, and in each folder on the way to one of its scripts.
pub fn read(list: &mut List, folder: &Folder, scripts: &[&Script]) {
    let mut folders = BTreeSet::from([Path::new("")]);
    for script in scripts {
        folders.extend(script.path.ancestors().skip(1));
        if script.python.is_some() {
            read_script_block(list, script);
        }
    }
    for within in folders {
        read_requirements(list, folder, &within.join("requirements.txt"));
        let path = within.join("pyproject.toml");
        if let Some(text) = read_text(list, folder, &path) {
            read_project(list, &path, &text, Some("project"));
        }
        read_package(list, folder, &within.join("package.json"));
    }
}

/// `None` if there is no such file, or with a note if it cannot be read.
fn read_text(list: &mut List, folder: &Folder, path: &Path) -> Option<String> {
    if list.bytes_read > MAX_BYTES {
        list.note(format!(
            "only {} MiB of its requirements were read",
            MAX_BYTES >> 20
        ));
        return None;
    }
    let read = folder
        .read(path)
        .inspect(|bytes| list.bytes_read += bytes.len());
    let reason = match read {
        Ok(bytes) => match text::decode(&bytes) {
            Ok(text) => return Some(text.replace("\r\n", "\n").replace('\r', "\n")),
            Err(reason) => format!("it {reason}"),
        },
        Err(error) if error.kind() == ErrorKind::NotFound => return None,
        Err(error) => error.to_string(),
    };
    note_unread(list, path, &reason);
    None
}

fn note_unread(list: &mut List, path: &Path, reason: &str) {
    list.note(format!(
        "{}: its requirements were not read: {reason}",
        path.display()
    ));
}

/// Reads a requirements file, and those that it includes. Returns their requirements as they are written.
pub fn read_requirements(list: &mut List, folder: &Folder, first: &Path) -> Vec<String> {
    let mut files: Vec<PathBuf> = vec![first.into()];
    let mut done = 0;
    let mut requirements = Vec::new();
    let mut has_own_index = false;
    while let Some(path) = files.get(done).cloned() {
        done += 1;
        if done > MAX_INCLUDED {
            note_unread(list, &path, "too many files include each other");
            break;
        }
        let Some(text) = read_text(list, folder, &path) else {
            if done > 1
                && folder
                    .locate(&path)
                    .is_err_and(|error| error.kind() == ErrorKind::NotFound)
            {
                note_unread(list, &path, "there is no such file");
            }
            continue;
        };
        let source = path.to_string_lossy();
        for line in text.replace("\\\n", " ").replace('\t', " ").lines() {
            let line = format!(" {line}");
            let line = line.split(" #").next().unwrap_or_default().trim();
            let (option, value) = line.split_once([' ', '=']).unwrap_or((line, ""));
            match option {
                "" => {}
                "-r" | "--requirement" => {
                    let included = path.with_file_name(value.trim());
                    if files.len() <= MAX_INCLUDED && !files.contains(&included) {
                        files.push(included);
                    }
                }
                "-e" | "--editable" => {
                    list.mark_egg_foreign(line);
                    list.refuse(&source, line, EDITABLE);
                }
                _ if INDEX_OPTIONS.contains(&option) => {
                    has_own_index |= !is_public_index(value);
                    list.refuse(&source, line, OWN_INDEX);
                }
                _ if line.starts_with('-') => {
                    list.refuse(&source, line, "a skill cannot give the installer options")
                }
                _ => {
                    let written = line.split(" --hash").next().unwrap_or_default().trim();
                    list.add(&source, written);
                    requirements.push(written.to_owned());
                }
            }
        }
    }
    if has_own_index {
        requirements
            .iter()
            .for_each(|written| list.mark_foreign(written));
    }
    requirements
}

/// The same, but takes none of them.
pub fn list_requirements(list: &mut List, folder: &Folder, first: &Path) -> Vec<String> {
    let mut unused = List::default();
    unused.bytes_read = list.bytes_read;
    let requirements = read_requirements(&mut unused, folder, first);
    list.bytes_read = unused.bytes_read;
    requirements
}

pub fn is_public_index(url: &str) -> bool {
    url.trim().trim_end_matches('/') == PUBLIC_INDEX
}

fn read_script_block(list: &mut List, script: &Script) {
    let lines = script.code.lines().map(str::trim_end);
    let block = lines.skip_while(|line| *line != "# /// script").skip(1);
    let content = block
        .take_while(|line| *line != "# ///")
        .map_while(|line| line.strip_prefix('#'));
    read_project(
        list,
        &script.path,
        &content.collect::<Vec<_>>().join("\n"),
        None,
    );
}

/// Reads TOML that has `dependencies` and `requires-python`, at its top or in the table `within`.
fn read_project(list: &mut List, path: &Path, text: &str, within: Option<&str>) {
    let whole = match text.parse::<toml::Table>() {
        Ok(table) => toml::Value::Table(table),
        Err(error) => return note_unread(list, path, error.message()),
    };
    let at = |keys: &[&str]| keys.iter().try_fold(&whole, |value, key| value.get(key));
    let field = |key| at(&Vec::from_iter(within.into_iter().chain([key])));
    if let Some(versions) = field("requires-python").and_then(toml::Value::as_str) {
        list.require_python(versions);
    }
    if field("dependencies").is_none() && at(&["tool", "poetry", "dependencies"]).is_some() {
        note_unread(
            list,
            path,
            "they are under [tool.poetry], and not under [project]",
        );
    }
    // The index's package of the same name may be somebody else's.
    let sources = at(&["tool", "uv", "sources"]).and_then(toml::Value::as_table);
    let elsewhere: BTreeSet<_> = sources
        .into_iter()
        .flatten()
        .map(|(name, _)| normalize(name))
        .collect();
    let mut indexes = at(&["tool", "uv", "index"])
        .and_then(toml::Value::as_array)
        .into_iter()
        .flatten();
    // An explicit index serves only what `sources` sends to it.
    let has_own_index = indexes.any(|index| {
        index.get("explicit").and_then(toml::Value::as_bool) != Some(true)
            && !index
                .get("url")
                .and_then(toml::Value::as_str)
                .is_some_and(is_public_index)
    }) || ["index-url", "extra-index-url", "find-links"]
        .iter()
        .any(|key| at(&["tool", "uv", key]).is_some());
    elsewhere.iter().for_each(|name| list.mark_foreign(name));
    let source = path.to_string_lossy();
    let dependencies = field("dependencies").and_then(toml::Value::as_array);
    for written in dependencies
        .into_iter()
        .flatten()
        .filter_map(toml::Value::as_str)
    {
        if Requirement::parse(written).is_ok_and(|each| elsewhere.contains(&each.name())) {
            list.refuse(
                &source,
                written,
                "[tool.uv.sources] takes it from outside the index",
            );
        } else {
            list.add(&source, written);
            if has_own_index {
                list.mark_foreign(written);
            }
        }
    }
}

/// Reads `package.json`. What it needs only for development is left.
fn read_package(list: &mut List, folder: &Folder, path: &Path) {
    let Some(text) = read_text(list, folder, path) else {
        return;
    };
    let package: serde_json::Value = match serde_json::from_str(&text) {
        Ok(package) => package,
        Err(error) => return note_unread(list, path, &error.to_string()),
    };
    let tables = ["dependencies", "optionalDependencies"].map(|key| package[key].as_object());
    for (name, range) in tables.into_iter().flatten().flatten() {
        let range = range.as_str().unwrap_or_default();
        list.add(&path.to_string_lossy(), &format!("npm:{name}@{range}"));
    }
}
