//! Finding the skills in a served folder.

use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use crate::manifest::folder::find_manifests;

/// How far below a served folder a skill may be.
const MAX_DEPTH: usize = 4;

/// The manifests at `root`, or else in the folders below it. No symlink is followed, and no skill's folder is entered.
pub fn manifests_under(root: &Path) -> Vec<PathBuf> {
    search(root).manifests
}

/// What the operator may take for a skill under `root`, and is not served: a symlink to a folder, or a folder with a
/// `SKILL.md` and no manifest.
pub fn skipped_under(root: &Path) -> Vec<PathBuf> {
    search(root).skipped
}

#[derive(Default)]
struct Found {
    manifests: Vec<PathBuf>,
    skipped: Vec<PathBuf>,
}

fn search(root: &Path) -> Found {
    let mut found = Found::default();
    let mut walk = WalkDir::new(root)
        .max_depth(MAX_DEPTH)
        .sort_by_file_name()
        .into_iter();
    while let Some(entry) = walk.next() {
        let Ok(entry) = entry else { continue };
        let name = entry.file_name().to_string_lossy();
        let is_ignored = entry.depth() > 0 && (name.starts_with('.') || name == "node_modules");
        if entry.depth() > 0 && !entry.file_type().is_dir() {
            if !is_ignored && entry.path_is_symlink() && entry.path().is_dir() {
                found.skipped.push(entry.into_path());
            }
            continue;
        }
        let here = if is_ignored {
            Vec::new()
        } else {
            find_manifests(entry.path()).unwrap_or_default()
        };
        let has_skill_md = entry.path().join("SKILL.md").exists();
        if entry.path().is_dir() && (is_ignored || !here.is_empty() || has_skill_md) {
            walk.skip_current_dir();
        }
        if !is_ignored && has_skill_md && here.is_empty() {
            found.skipped.push(entry.into_path());
        }
        found.manifests.extend(here);
    }
    found
}
