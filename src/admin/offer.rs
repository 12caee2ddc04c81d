//! What `publish` is given: a manifest, a folder or a bundle, whose signature is checked before anything else.

use std::fs::File;
use std::path::{Path, PathBuf};

use super::session::AdminSession;
use crate::bundle;
use crate::bundle::signature::{self, Verified};
use crate::exec;
use crate::manifest::folder::{Folder, find_manifests};
use crate::result::{Code, Failure};
use crate::store::ReleaseFolders;

pub(super) struct Offer {
    /// They are all in one folder.
    pub manifests: Vec<PathBuf>,
    /// `None` if that folder is not signed, and need not be.
    pub verified: Option<Verified>,
}

impl AdminSession<'_> {
    pub(super) fn open_offer(
        &self,
        path: &Path,
        release_folders: &ReleaseFolders,
    ) -> Result<Offer, Failure> {
        let shown = path.display().to_string();
        let unreadable =
            |error| Code::INVALID_MANIFEST.because(format!("cannot read {shown}: {error}"));
        let manifests = if bundle::is_bundle(path) {
            let unpacked = release_folders.unpacked();
            File::open(path)
                .and_then(|file| bundle::unpack(file, &unpacked))
                .map_err(unreadable)?;
            find_manifests(&unpacked).map_err(|_| {
                Code::SKILL_NOT_FOUND
                    .because(format!("{shown} holds no skill.toml or flow.yaml"))
                    .suggest("If it holds a SKILL.md, `sandbox add` takes it.")
            })?
        } else {
            find_manifests(path)?
        };
        let folder = Folder::of(&manifests[0]).map_err(unreadable)?;
        let trust = &self.supervisor.host.config()?.trust;
        let verified = signature::verify(&folder, &self.private_folders(), trust, &shown)?;
        Ok(Offer {
            manifests,
            verified,
        })
    }

    /// The canonical paths of the sandbox's own folders, which are no part of any skill.
    pub(super) fn private_folders(&self) -> Vec<PathBuf> {
        let folders = self.supervisor.host.private_folders();
        folders.iter().map(|path| exec::resolve(path)).collect()
    }
}
