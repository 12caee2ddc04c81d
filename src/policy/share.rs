//! How one skill stands to a server's flags, which are shared among all of the skills in its folders.

use std::path::{Path, PathBuf};

use super::settings::SkillSettings;
use crate::manifest::folder::NAMES;
use crate::manifest::grant::{Grant, GrantKind};

/// The kinds of grant that hand over a credential. Any downloaded manifest could ask for one, so among several skills
/// asking is not enough: the operator names the skill.
pub const CREDENTIALS: [GrantKind; 3] = [GrantKind::Secret, GrantKind::Env, GrantKind::Client];

/// The skill gets a shared grant only if it asks for it, and a shared limit is only the most that it may ask for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Share {
    pub manifest: PathBuf,
    /// The grants and limits that the operator gave this very skill. It has them without asking.
    pub own: SkillSettings,
}

impl Share {
    /// The flag that would give this skill `need`.
    pub fn flag(&self, need: &Grant) -> String {
        if !CREDENTIALS.contains(&need.kind()) {
            return need.kind().flag(&need.value());
        }
        let place = place_of(&self.manifest).display();
        need.kind().flag(&format!("{place}:{}", need.value()))
    }
}

/// The path by which an operator names the skill with this manifest.
pub fn place_of(manifest: &Path) -> &Path {
    match manifest.parent() {
        Some(folder) if NAMES.iter().any(|name| manifest.ends_with(name)) => folder,
        _ => manifest,
    }
}

/// Whether `place` is this manifest, or the folder that it is in. A folder further up does not count: a skill that is
/// put there later would gain what was meant for another.
pub fn is_at(manifest: &Path, place: &Path) -> bool {
    let folder_of = |file: &Path| Path::new(".").join(file.parent()?).canonicalize().ok();
    let named_folder = if place.is_dir() {
        place.canonicalize().ok()
    } else if place.file_name() == manifest.file_name() {
        folder_of(place)
    } else {
        None
    };
    named_folder.is_some() && named_folder == folder_of(manifest)
}
