//! What a loaded skill is known by. An id alone is the skill's own word, which any can copy; where
//! its manifest is, or that it was published, is the operator's.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use sha2::{Digest, Sha256};

use crate::manifest::Source;

pub struct Names {
    /// In results and records.
    pub id: String,
    pub identity: String,
    pub health: PathBuf,
}

impl Names {
    /// `lineage` is that of a published skill.
    pub fn new(source: &Source, lineage: Option<&str>) -> Self {
        let id = &source.manifest.id;
        let version = &source.manifest.version.0;
        let (place, health) = match lineage {
            Some(lineage) => (lineage.as_bytes(), format!("{id}@{version}").into()),
            None => (source.path.as_os_str().as_bytes(), source.path.clone()),
        };
        Self {
            id: id.to_string(),
            identity: identity(place, source),
            health,
        }
    }

    /// For one of this flow's own skills. No published id has a slash, so it can pass for none.
    pub fn of_part(&self, path: &str, part: &Source) -> Self {
        Self {
            id: format!("{}/{}", self.id, part.manifest.id),
            identity: identity(format!("{}/{path}", self.identity).as_bytes(), part),
            health: if self.health.is_absolute() {
                part.path.clone()
            } else {
                self.health.join(path).components().collect()
            },
        }
    }
}

fn identity(place: &[u8], source: &Source) -> String {
    let id = source.manifest.id.as_str();
    let digest = Sha256::digest([place, b"\0", id.as_bytes()].concat());
    format!("{id}-{}", hex::encode(&digest[..16]))
}
