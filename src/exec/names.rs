//! The names of a loaded skill. A manifest can claim any id, so the keys for stored data also depend on something that
//! the operator controls: the manifest's path, or the fact that the skill was published.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use crate::base::digest::sha256;
use crate::manifest::Source;

pub struct Names {
    /// The id shown in results and records.
    pub id: String,
    /// The key for the skill's claims, cached results and `$SKILL_STATE`. No other skill can have the same one.
    pub identity: String,
    /// The key for the skill's health: `ID@VERSION` if it is published, or else its manifest's path.
    pub health_key: PathBuf,
}

impl Names {
    /// `lineage` is set for a published skill.
    pub fn new(source: &Source, lineage: Option<&str>) -> Self {
        let id = &source.manifest.id;
        let version = &source.manifest.version.0;
        let (origin, health_key) = match lineage {
            Some(lineage) => (lineage.as_bytes(), format!("{id}@{version}").into()),
            None => (source.path.as_os_str().as_bytes(), source.path.clone()),
        };
        Self {
            id: id.to_string(),
            identity: identity(origin, source),
            health_key,
        }
    }

    /// The names of the skill at `path` in this flow's folder. Its id contains a slash, so it cannot be mistaken for a
    /// published id.
    pub fn of_own_skill(&self, path: &str, own: &Source) -> Self {
        Self {
            id: format!("{}/{}", self.id, own.manifest.id),
            identity: identity(format!("{}/{path}", self.identity).as_bytes(), own),
            health_key: if self.health_key.is_absolute() {
                own.path.clone()
            } else {
                self.health_key.join(path).components().collect()
            },
        }
    }
}

fn identity(origin: &[u8], source: &Source) -> String {
    let id = source.manifest.id.as_str();
    let digest = sha256([origin, b"\0", id.as_bytes()].concat());
    format!("{id}-{}", &digest[..32])
}
