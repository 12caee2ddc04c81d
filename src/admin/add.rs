//! Storing a version of an added skill, which is stable at once.

use std::io;
use std::path::Path;

use semver::Version;
use serde_json::json;

use super::session::AdminSession;
use crate::base::clock;
use crate::manifest::search_metadata::SearchMetadata;
use crate::manifest::skill_toml::Manifest;
use crate::policy::Terms;
use crate::result::{Code, Failure};
use crate::store::package::snapshot;
use crate::store::{Added, Kind, Record, Release};

const ACTION: &str = "add a skill";

pub struct NewVersion<'a> {
    pub added: Added,
    pub manifest: &'a Manifest,
    pub manifest_path: &'a str,
    /// The stable version, which the caller has found to be from the same source. The new one gets its grants.
    pub follows: Option<&'a Release>,
    /// What it is granted beyond those.
    pub grants: &'a Terms,
}

impl AdminSession<'_> {
    /// `write` makes the version's folder at the path that it is given. If an earlier version has the very same files,
    /// that one becomes stable again.
    pub fn store_added(
        &self,
        new: NewVersion,
        write: impl FnOnce(&Path) -> io::Result<()>,
    ) -> Result<Release, Failure> {
        self.require_admin(ACTION)?;
        let id = &new.added.name;
        let release_folders = self.store.lock_release_folders()?;
        let draft = release_folders.draft();
        let digest = write(&draft).and_then(|()| snapshot::digest(&draft));
        let digest = digest.map_err(|error| {
            Code::STORE_UNAVAILABLE.because(format!("cannot store {id}: {error}"))
        })?;
        release_folders.commit_draft(&digest)?;

        self.change(ACTION, Some(id), |tx| {
            let stable = tx.stable_release(id)?;
            let identify = |release: &Release| (release.version.clone(), release.added.clone());
            if stable.as_ref().map(identify) != new.follows.map(identify) {
                return Err(Code::CHANGE_REFUSED.because(format!("{id} was changed elsewhere meanwhile")).suggest("Try again."));
            }
            let mut terms = stable.map(|stable| stable.terms).unwrap_or_default();
            terms.grant(new.grants);
            let earlier = tx.releases(id)?;
            let same = earlier.iter().find(|release| release.digest == digest && release.manifest == new.manifest_path);
            let release = Release {
                skill_id: id.clone(),
                version: same.map_or_else(|| next_version(new.manifest, &earlier), |same| same.version.clone()),
                digest: digest.clone(),
                manifest: new.manifest_path.into(),
                description: SearchMetadata::description(new.manifest),
                search_metadata: SearchMetadata::of(new.manifest),
                permissions: new.manifest.permissions.iter().cloned().collect(),
                // A download does not get to run before somebody calls it.
                probed: false,
                published: same.map_or_else(clock::now, |same| same.published),
                deprecated: false,
                terms,
                added: Some(new.added.clone()),
            };
            if same.is_some() {
                tx.remove_uploaded_folder(&digest)?;
            }
            tx.upload_folder(&digest)?;
            tx.set_release(&release)?;
            let Added { origin, commit, packages, .. } = &new.added;
            let details = json!({"source": origin.source, "commit": commit, "packages": packages, "grants": release.terms.grants.flags()});
            let record = self.record(Kind::Publish).about(id, &release.version).with(details);
            tx.append(Record { digest: Some(digest.clone()), ..record })?;
            self.update_aliases(tx, &release, true)?;
            Ok(release)
        })
    }
}

/// The manifest's version if that is a new highest one. Otherwise the next major version, as nothing has checked that
/// callers keep working.
fn next_version(manifest: &Manifest, earlier: &[Release]) -> Version {
    let highest = earlier
        .last()
        .map_or(Version::new(0, 0, 0), |release| release.version.clone());
    let declared = &manifest.version.0;
    if *declared > highest && declared.major < u64::from(u32::MAX) {
        return declared.clone();
    }
    Version::new(highest.major + 1, 0, 0)
}
