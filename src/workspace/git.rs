//! How git finds the settings and hooks that it runs, and which new ones it would run nothing from.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;

use crate::policy::git_settings::is_dot_git;

/// The most bytes of a new `.git/config` that are read.
pub const MAX_CONFIG: u64 = 64 << 10;

/// The settings that name no program and no other file of settings, by section.
const HARMLESS: [(&str, &[&str]); 6] = [
    (
        "core",
        &[
            "repositoryformatversion",
            "filemode",
            "bare",
            "logallrefupdates",
            "ignorecase",
            "symlinks",
            "autocrlf",
        ],
    ),
    ("extensions", &["objectformat", "refstorage"]),
    ("user", &["name", "email"]),
    ("init", &["defaultbranch"]),
    ("remote", &["url", "fetch"]),
    ("branch", &["remote", "merge"]),
];

/// The entries by which git knows a repository's folder, and those there from which it may run something.
pub const SIGNS: [&str; 4] = ["HEAD", "commondir", "objects", "refs"];
pub const RUNNABLE: [&str; 4] = ["commondir", "config", "config.worktree", "hooks"];

/// Whether git would take a folder with these entries for a repository's own, whatever the folder is called.
pub fn is_git_folder(has: impl Fn(&str) -> bool) -> bool {
    has("HEAD") && (has("commondir") || (has("objects") && has("refs")))
}

/// Whether `path` is the entry `name` of a git folder.
fn is_entry(path: &Path, name: &str) -> bool {
    let is_in =
        |folder: &Path| is_dot_git(folder) || is_git_folder(|name| folder.join(name).exists());
    path.ends_with(name) && path.parent().is_some_and(is_in)
}

pub fn is_hooks_folder(path: &Path) -> bool {
    is_entry(path, "hooks")
}

pub fn is_sample_hook(path: &Path) -> bool {
    path.extension()
        .is_some_and(|extension| extension == "sample")
        && path.parent().is_some_and(is_hooks_folder)
}

pub fn is_config(path: &Path) -> bool {
    is_entry(path, "config")
}

/// Whether a new file at `path` would make git run nothing.
pub fn is_harmless(path: &Path, content: &[u8]) -> bool {
    is_sample_hook(path) || (is_config(path) && harmless_lines(content) == content)
}

/// The folder that the file at `path` sends git to, if it is a `.git` or a `commondir`. A symlink on the way could be
/// changed later, so the caller must find this very path among canonical ones.
pub fn pointed_to(path: &Path, content: &[u8]) -> Option<PathBuf> {
    let line = str::from_utf8(content).ok()?.strip_suffix('\n')?;
    let mut rest = match line.strip_prefix("gitdir: ") {
        Some(rest) if is_dot_git(path) => rest,
        None if is_entry(path, "commondir") => line,
        _ => return None,
    };
    let mut folder = path.parent()?;
    while let Some(after) = rest.strip_prefix("../").or((rest == "..").then_some("")) {
        folder = folder.parent()?;
        rest = after;
    }
    // Git drops a carriage return at the end.
    (!rest.contains(char::is_control)).then(|| folder.join(rest))
}

/// The lines of `config` that are plainly harmless. A line that git might read in another way than it looks is left
/// out.
pub fn harmless_lines(config: &[u8]) -> Vec<u8> {
    static SECTION: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"^\[([a-z]+)( "[^"\\[:cntrl:]]*")?\]\n$"#).expect("it is a constant")
    });
    static SETTING: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"^\t([A-Za-z]+) = ([^"\\[:cntrl:]-][^"\\[:cntrl:]]*)\n$"#)
            .expect("it is a constant")
    });
    let mut kept = String::new();
    let mut keys: &[&str] = &[];
    for line in String::from_utf8_lossy(config).split_inclusive('\n') {
        if line.trim_start().starts_with('[') {
            let name = SECTION.captures(line);
            let section = HARMLESS
                .iter()
                .find(|(known, _)| name.as_ref().is_some_and(|name| name[1] == **known));
            keys = section.map_or(&[], |(_, keys)| keys);
            if section.is_some() {
                kept += line;
            }
        } else if let Some(setting) = SETTING.captures(line)
            && keys.iter().any(|key| key.eq_ignore_ascii_case(&setting[1]))
            // A URL such as `ext::sh` names a program.
            && !setting[2].contains("::")
        {
            kept += line;
        }
    }
    kept.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_settings_that_run_nothing_are_kept() {
        let plain = "[core]\n\tbare = false\n[user]\n\tname = Åse B\n[remote \"origin\"]\n\turl = git@example.com:a/b\n";
        assert_eq!(harmless_lines(plain.as_bytes()), plain.as_bytes());
        let additions = [
            "\tuploadpack = evil\n",
            "\turl = ext::evil\n",
            "\turl = -oProxyCommand=evil\n",
            "\turl = a\rfsmonitor = evil\n",
            "\turl = a\\\n[core] fsmonitor = evil\n",
            "[include]\n\tpath = evil\n\turl = evil\n",
            "[core]fsmonitor = evil\n",
        ];
        for more in additions {
            assert_eq!(
                harmless_lines([plain, more].concat().as_bytes()),
                plain.as_bytes(),
                "{more:?}"
            );
        }
    }
}
