//! What `add` keeps in a file beside a skill's own. It is too large for the release's row, which every listing reads.

use std::io::BufReader;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::needs::Needs;
use crate::admin::AdminSession;
use crate::packages::{Lock, Requirements};
use crate::result::{Code, Failure};
use crate::store::{Added, Release};

#[derive(Deserialize, Serialize)]
pub struct Stored {
    #[serde(rename = "needs")]
    pub needs: Needs,
    #[serde(rename = "requirements")]
    pub requirements: Requirements,
    /// `None` if the requirements could not be resolved.
    #[serde(rename = "lock")]
    pub lock: Option<Lock>,
}

impl Stored {
    /// Where it is in the skill's stored folder.
    pub fn path() -> PathBuf {
        Path::new(Added::FOLDER).join("added.json")
    }

    pub fn read(session: &AdminSession, release: &Release) -> Result<Self, Failure> {
        let file = session.source(release)?.folder.file(&Self::path());
        let read = file.and_then(|file| Ok(serde_json::from_reader(BufReader::new(file))?));
        read.map_err(|error| {
            Code::INVALID_MANIFEST.because(format!(
                "cannot read what was stored with {}: {error}",
                release.name()
            ))
        })
    }
}
