//! Finding the skills in a served folder.

use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use crate::manifest::folder::find_manifests;

/// How far below a served folder a skill may be.
const MAX_DEPTH: usize = 4;

/// The manifests at `root`, or else in the folders below it. No symlink is followed, and no skill's folder is entered.
pub fn manifests_under(root: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    let mut walk = WalkDir::new(root)
        .max_depth(MAX_DEPTH)
        .sort_by_file_name()
        .into_iter();
    while let Some(entry) = walk.next() {
        let Some(entry) = entry
            .ok()
            .filter(|entry| entry.depth() == 0 || entry.file_type().is_dir())
        else {
            continue;
        };
        let name = entry.file_name().to_string_lossy();
        let is_ignored = entry.depth() > 0 && (name.starts_with('.') || name == "node_modules");
        let here = if is_ignored {
            Vec::new()
        } else {
            find_manifests(entry.path()).unwrap_or_default()
        };
        if entry.path().is_dir()
            && (is_ignored || !here.is_empty() || entry.path().join("SKILL.md").exists())
        {
            walk.skip_current_dir();
        }
        found.extend(here);
    }
    found
}
