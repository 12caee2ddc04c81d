//! Finds the skills in a source. No symlink is followed.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use super::fetch::MAX_ENTRIES;
use crate::author::import::{SKILL_FILES, is_generated};
use crate::base::text;
use crate::manifest::folder::{Folder, is_manifest_name};
use crate::result::{Code, Failure};
use crate::store::Added;

const MAX_SKILLS: usize = 5000;

/// Where one skill is.
#[derive(Clone, PartialEq)]
pub struct Place {
    /// Its folder, relative to the top of the source.
    pub path: PathBuf,
    /// Its manifest's name, if it has no `SKILL.md`. One folder may hold several such skills.
    pub manifest: Option<PathBuf>,
}

pub struct Found {
    /// Those outside dot folders come first, and then the shallower ones. Of two with one name, the first is added.
    pub places: Vec<Place>,
    pub note: Option<String>,
}

/// Searches the folder `under` of `top`, without the canonical paths in `skip`.
pub fn find(top: &Path, under: &str, skip: &[PathBuf]) -> Result<Found, Failure> {
    let refuse = |reason: String| {
        Code::SKILL_NOT_FOUND.because(format!("cannot search the source: {reason}"))
    };
    let start = top.join(under);
    if !fs::canonicalize(&start).is_ok_and(|real| real == start && real.is_dir()) {
        return Err(refuse(format!(
            "it has no folder {under:?}, or a symlink is on the way to it"
        )));
    }
    let is_searched = |entry: &DirEntry| {
        let name = entry.file_name();
        let is_foreign = [".git", "node_modules", Added::FOLDER]
            .iter()
            .any(|other| name == *other)
            || is_generated(entry.path());
        entry.depth() == 0 || !(is_foreign || skip.iter().any(|path| path == entry.path()))
    };
    let mut agent_skills = BTreeSet::new();
    let mut manifests = BTreeSet::new();
    let mut links = Vec::new();
    let mut unread = Vec::new();
    let relative = |path: &Path| path.strip_prefix(top).unwrap_or(path).to_owned();
    for (count, entry) in WalkDir::new(&start)
        .into_iter()
        .filter_entry(is_searched)
        .enumerate()
    {
        if count > MAX_ENTRIES || agent_skills.len() + manifests.len() > MAX_SKILLS {
            return Err(refuse(format!(
                "it holds more than {MAX_ENTRIES} files and folders, or {MAX_SKILLS} skills"
            ))
            .suggest("To add one part of it, name that with --path."));
        }
        let entry = match entry {
            Ok(entry) => entry,
            Err(error) => {
                unread.extend(error.path().map(relative));
                continue;
            }
        };
        let folder = entry.path().parent().unwrap_or(top);
        let is_skill_file = SKILL_FILES.iter().any(|name| entry.file_name() == *name);
        let leads_out = || {
            let inside =
                Folder::open(folder).and_then(|folder| folder.locate(entry.file_name().as_ref()));
            entry.path_is_symlink() && inside.is_err()
        };
        if entry.path_is_symlink() && (entry.path().is_dir() || (is_skill_file && leads_out())) {
            links.push(entry.into_path());
        } else if is_skill_file && !entry.file_type().is_dir() {
            agent_skills.insert(relative(folder));
        } else if is_manifest_name(entry.file_name()) && !entry.file_type().is_dir() {
            manifests.insert(relative(entry.path()));
        }
    }

    let with_manifest = BTreeSet::from_iter(manifests.iter().filter_map(|path| path.parent()));
    let mut places = Vec::from_iter(agent_skills.iter().map(|path| Place {
        path: path.clone(),
        manifest: None,
    }));
    for manifest in &manifests {
        let folder = manifest.parent().unwrap_or(manifest);
        // A manifest below another's folder is a part of that skill, such as a flow's step.
        let is_part = folder
            .ancestors()
            .skip(1)
            .any(|above| with_manifest.contains(above));
        if !is_part && !agent_skills.contains(folder) {
            places.push(Place {
                path: folder.into(),
                manifest: manifest.file_name().map(PathBuf::from),
            });
        }
    }
    let is_dotted = |path: &Path| {
        path.iter()
            .any(|name| name.as_encoded_bytes().starts_with(b"."))
    };
    places.sort_by_key(|place| (is_dotted(&place.path), place.path.iter().count()));

    // Collections link each skill into the folders of several agents. Such a link loses nothing, and one within a skill
    // is named with that skill.
    let folders = BTreeSet::from_iter(places.iter().map(|place| top.join(&place.path)));
    links.retain(|link| {
        let real = fs::canonicalize(link).unwrap_or_default();
        let is_alias =
            real.starts_with(&start) && (real.is_dir() || real.file_name() == link.file_name());
        !is_alias && !link.ancestors().any(|above| folders.contains(above))
    });
    unread.extend(links.iter().map(|link| relative(link)));
    unread.sort();
    let unread = Vec::from_iter(unread.iter().map(|path| path.display().to_string()));
    let note = (!unread.is_empty()).then(|| {
        format!(
            "Not searched, as a symlink or unreadable: {}. To add a skill that is linked, name its real folder",
            text::some_of(&unread)
        )
    });
    Ok(Found { places, note })
}
