//! Publishing: the skill's folder is copied, the copy is checked against earlier versions, and then it is stored. None
//! of the skill's code runs.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use serde_json::json;
use uuid::Uuid;

use super::compatibility::breaking_changes;
use super::offer::Offer;
use super::session::AdminSession;
use crate::author::asks;
use crate::base::clock;
use crate::bundle::signature::{self, Verified};
use crate::manifest::Source;
use crate::manifest::search_metadata::SearchMetadata;
use crate::manifest::template::Field;
use crate::policy::{Grants, Terms};
use crate::registry::Skill;
use crate::result::{Code, Failure};
use crate::store::package::snapshot::{self, Snapshot};
use crate::store::{Aliases, Kind, Record, Release, ReleaseFolders, Tx};

const ACTION: &str = "publish";

/// The options with which the operator publishes a version.
#[derive(Default)]
pub struct Publication {
    pub grants: Grants,
    pub permissions: BTreeSet<String>,
    pub audit_fields: BTreeSet<String>,
    pub share_duplicates: bool,
    /// Whether to inherit no permissions, audit fields or `share_duplicates` from other versions.
    pub afresh: bool,
    pub promote: bool,
    pub force: bool,
}

pub struct Published {
    pub release: Release,
    pub is_stable: bool,
    /// Sentences for the operator. The first says what happened.
    pub notes: Vec<String>,
}

/// The store's copy of a skill's folder.
struct StoredFolder {
    digest: String,
    path: PathBuf,
}

/// The releases of a skill that matter to the version being published.
#[derive(Default)]
struct ExistingReleases {
    /// The release that has the same version number.
    same: Option<Release>,
    stable: Option<Release>,
    /// The highest lower version that is not deprecated.
    previous: Option<Release>,
}

impl AdminSession<'_> {
    /// Publishes each manifest at `path`, which may be a bundle. One that fails does not stop the others.
    pub fn publish(
        &self,
        path: &Path,
        publication: &Publication,
    ) -> Result<Vec<Result<Published, Failure>>, Failure> {
        self.require_admin(ACTION)?;
        let release_folders = self.store.lock_release_folders()?;
        let opened = self.open_offer(path, &release_folders);
        let Offer {
            manifests,
            verified,
        } = self.record_refusal(ACTION, None, opened)?;
        let mut copy = None;
        let mut publish = |manifest: &PathBuf| {
            let source = self.record_refusal(ACTION, None, Source::read(manifest))?;
            let id = source.manifest.id.to_string();
            self.record_refusal(
                ACTION,
                Some(&id),
                self.publish_source(
                    source,
                    verified.as_ref(),
                    publication,
                    &release_folders,
                    &mut copy,
                ),
            )
        };
        Ok(manifests.iter().map(&mut publish).collect())
    }

    /// The manifests of one folder share `copy`, which the first to need it makes.
    fn publish_source(
        &self,
        source: Source,
        verified: Option<&Verified>,
        publication: &Publication,
        release_folders: &ReleaseFolders,
        copy: &mut Option<Result<StoredFolder, Failure>>,
    ) -> Result<Published, Failure> {
        let existing = self.store.read(|tx| ExistingReleases::find(tx, &source))?;
        let stable = existing.stable.as_ref();
        if let Some(added) = stable.and_then(|stable| stable.added.as_ref()) {
            let name = &added.name;
            return Err(Code::CHANGE_REFUSED
                .because(format!(
                    "{name} is an added skill, from {}",
                    added.origin.source
                ))
                .suggest(format!(
                    "Give this skill another id, or first: sandbox remove {name} --all"
                )));
        }
        let terms = terms(publication, &existing)?;
        let new_requests = stable.and_then(|stable| self.new_requests_note(&source, stable));
        let with_new_requests = |failure: Failure| match &new_requests {
            Some(note) if failure.is(Code::GRANT_REQUIRED) => Failure {
                message: format!("{}. {note}", failure.message),
                ..failure
            },
            _ => failure,
        };
        // The original is loaded before the copy, so that messages name the author's files, and so that paths which its
        // symlinks could redirect are caught.
        let loaded = self.load(source, &terms).map_err(with_new_requests)?;
        let original = &loaded.definition.source;
        let copy = copy
            .get_or_insert_with(|| self.copy_folder(original, release_folders.draft()))
            .as_mut()
            .map_err(|failure| failure.clone())?;
        let name = original.path.file_name().and_then(|name| name.to_str());
        let name =
            name.ok_or_else(|| Code::INVALID_MANIFEST.because("the manifest's name is not UTF-8"))?;
        let skill = self.load(Source::read(&copy.path.join(name))?, &terms)?;
        if !skill.definition.source.has_same_text(original) {
            return Err(
                Code::CHANGE_REFUSED.because("the manifest changed while it was being copied")
            );
        }
        if let Some(verified) = verified
            && (copy.digest != verified.contents.digest()
                || !verified.names.contains(&signature::name_of(original)))
        {
            return Err(Code::CHANGE_REFUSED
                .because(format!("{name} is not what the folder's signature is for")));
        }
        let signer = verified.map(|verified| verified.signer.as_str());
        let release = new_release(&skill, &copy.digest, name, terms, existing.same.as_ref());
        let breaks = match &existing.same {
            Some(same) => {
                check_republish(same, &release, publication.force)?;
                Vec::new()
            }
            None => self.check_callers(&skill, &existing, publication.force)?,
        };
        let mut notes = Vec::from_iter(new_requests);
        notes.extend(signer.map(|signer| format!("It is signed by the key {signer}.")));
        for broken in &breaks {
            notes.push(format!("It breaks callers: {broken}."));
        }
        // A policy in `config.toml` holds for every version.
        let config = self.supervisor.host.config()?;
        let configured = config.settings_of_release(&original.manifest.id);
        if configured.is_none_or(|settings| settings.policy.is_none()) {
            notes.extend(stable.and_then(|stable| policy_change_note(stable, &release)));
        }
        if skill.definition.granted.state && self.store.is_shared() {
            notes.push("Each node has its own $SKILL_STATE.".into());
        }
        drop(skill);

        if copy.path == release_folders.draft() {
            copy.path = release_folders.commit_draft(&copy.digest)?;
        }
        let is_new = existing.same.as_ref() != Some(&release);
        let (is_stable, status_note) = self.store.write_durably(|tx| {
            tx.lock("registry", "")?;
            if tx.release(&release.skill_id, &release.version)? != existing.same {
                return Err(Code::CHANGE_REFUSED
                    .because(format!(
                        "{} was published or changed elsewhere meanwhile",
                        release.name()
                    ))
                    .suggest("Try again."));
            }
            if existing.same.is_some() {
                // Publishing a version again is how its files are restored.
                tx.remove_uploaded_folder(&release.digest)?;
            }
            tx.upload_folder(&release.digest)?;
            if is_new {
                tx.set_release(&release)?;
                tx.append(self.publish_record(&release, &breaks, signer))?;
            }
            self.update_aliases(tx, &release, publication.promote)
        })?;
        let done = if is_new {
            "Published"
        } else {
            "Already published:"
        };
        notes.splice(
            ..0,
            [
                format!("{done} {} ({})", release.name(), &release.digest[..12]),
                status_note,
            ],
        );
        Ok(Published {
            release,
            is_stable,
            notes,
        })
    }

    fn load(&self, source: Source, terms: &Terms) -> Result<Skill, Failure> {
        let host = &self.supervisor.host;
        let grants = Grants::new().for_release(
            terms,
            host.config()?.settings_of_release(&source.manifest.id),
        );
        Skill::load(source, &grants, host)
    }

    fn copy_folder(&self, source: &Source, path: PathBuf) -> Result<StoredFolder, Failure> {
        // A version has the same digest whoever has signed it.
        let mut skip = self.private_folders();
        skip.push(source.folder.path.join(signature::FILE));
        let copied =
            Snapshot::scan(&source.folder, &skip).and_then(|snapshot| snapshot.copy(&path));
        let copied = copied.and_then(|()| {
            Ok(StoredFolder {
                digest: snapshot::digest(&path)?,
                path,
            })
        });
        copied.map_err(|error: io::Error| {
            let is_full =
                [ErrorKind::StorageFull, ErrorKind::QuotaExceeded].contains(&error.kind());
            let code = if is_full {
                Code::STORE_UNAVAILABLE
            } else {
                Code::INVALID_MANIFEST
            };
            code.because(format!(
                "cannot publish {}: {error}",
                source.folder.path.display()
            ))
        })
    }

    /// A note on what `source` asks for that the stable version does not.
    fn new_requests_note(&self, source: &Source, stable: &Release) -> Option<String> {
        let old = self.source(stable).ok()?;
        let more = asks::more(&old.manifest, &source.manifest);
        (!more.is_empty())
            .then(|| format!("Beyond {}, it asks to {}.", stable.version, more.join("; ")))
    }

    /// Lists what `skill` would break for the callers of the stable and the previous version. Unless `force` is set,
    /// any such change is an error.
    fn check_callers(
        &self,
        skill: &Skill,
        existing: &ExistingReleases,
        force: bool,
    ) -> Result<Vec<String>, Failure> {
        let version = &skill.definition.source.manifest.version.0;
        let mut breaks = Vec::new();
        let mut olds: Vec<_> = existing.stable.iter().chain(&existing.previous).collect();
        olds.dedup();
        for old in olds
            .into_iter()
            .filter(|old| old.version.major == version.major && old.version < *version)
        {
            let found = self
                .source(old)
                .and_then(|old| breaking_changes(&old, skill));
            let found = found.unwrap_or_else(|failure| {
                vec![format!("it cannot be compared, as {}", failure.message)]
            });
            breaks.extend(
                found
                    .into_iter()
                    .map(|broken| format!("since {}, {broken}", old.version)),
            );
        }
        if breaks.is_empty() || force {
            return Ok(breaks);
        }
        let failure = Code::BREAKING_CHANGE.because(format!(
            "{}@{version} would break callers: {}",
            skill.id(),
            breaks.join("; ")
        ));
        Err(failure.suggest(format!(
            "Give it the version {}.0.0, or pass --force.",
            version.major.saturating_add(1)
        )))
    }

    fn publish_record(&self, release: &Release, breaks: &[String], signer: Option<&str>) -> Record {
        let terms = &release.terms;
        let mut details = json!({
            "grants": terms.grants.flags(),
            "permissions": release.permissions,
            "audit_fields": terms.audit_fields,
            "share_duplicates": terms.share_duplicates,
            "forced": !breaks.is_empty(),
        });
        if let Some(signer) = signer {
            details["signer"] = signer.into();
        }
        Record {
            digest: Some(release.digest.clone()),
            ..self
                .record(Kind::Publish)
                .about(&release.skill_id, &release.version)
                .with(details)
        }
    }

    /// Makes `release` stable if it is the skill's first or `promote` is set. Returns whether it is stable, and a
    /// sentence that says so.
    pub(super) fn update_aliases(
        &self,
        tx: &Tx,
        release: &Release,
        promote: bool,
    ) -> Result<(bool, String), Failure> {
        let id = &release.skill_id;
        let version = &release.version;
        let first = || Aliases {
            lineage: Uuid::new_v4().to_string(),
            stable: version.clone(),
            former: Vec::new(),
            canary: None,
            trial: None,
            withdrawn: None,
        };
        let mut aliases = tx.aliases(id)?.unwrap_or_else(first);
        if promote {
            self.make_stable(tx, &mut aliases, release)?;
        }
        tx.set_aliases(id, &aliases)?;
        Ok(match aliases.stable {
            stable if stable == *version => (true, "It is stable.".into()),
            stable => (
                false,
                format!(
                    "{stable} is still stable. Next: sandbox canary {id} {version} --percent 10, or sandbox promote {id} {version}"
                ),
            ),
        })
    }
}

impl ExistingReleases {
    fn find(tx: &Tx, source: &Source) -> Result<Self, Failure> {
        let id = source.manifest.id.as_str();
        let version = &source.manifest.version.0;
        let Some(aliases) = tx.aliases(id)? else {
            return Ok(Self::default());
        };
        let all = tx.releases(id)?;
        let last = |wanted: &dyn Fn(&Release) -> bool| {
            all.iter().rfind(|release| wanted(release)).cloned()
        };
        Ok(Self {
            same: last(&|release| release.version == *version),
            stable: last(&|release| release.version == aliases.stable),
            previous: last(&|release| release.version < *version && !release.deprecated),
        })
    }
}

/// `same` is the release that has this version already, if there is one.
fn new_release(
    skill: &Skill,
    digest: &str,
    manifest_name: &str,
    terms: Terms,
    same: Option<&Release>,
) -> Release {
    let manifest = &skill.definition.source.manifest;
    Release {
        skill_id: skill.id().into(),
        version: manifest.version.0.clone(),
        digest: digest.into(),
        manifest: manifest_name.into(),
        description: SearchMetadata::description(manifest),
        permissions: manifest
            .permissions
            .iter()
            .chain(&terms.permissions)
            .cloned()
            .collect(),
        search_metadata: SearchMetadata::of(manifest),
        probed: manifest.health.probe.is_some(),
        published: same.map_or_else(clock::now, |same| same.published),
        deprecated: same.is_some_and(|same| same.deprecated),
        terms,
        added: None,
    }
}

/// The terms of a new release. It inherits permissions, audit fields and `share_duplicates`, but never grants: anyone
/// can write a skill's id in a manifest.
fn terms(publication: &Publication, existing: &ExistingReleases) -> Result<Terms, Failure> {
    let invalid = |message| Code::INVALID_CONFIG.because(message);
    let mut terms = publication.grants.to_terms().map_err(invalid)?;
    for name in &publication.audit_fields {
        Field::try_from(name.clone()).map_err(invalid)?;
    }
    terms.permissions = publication.permissions.clone();
    terms.audit_fields = publication.audit_fields.clone();
    terms.share_duplicates = publication.share_duplicates;
    let before = match &existing.same {
        _ if publication.afresh => vec![],
        Some(same) => vec![same],
        None => existing.stable.iter().chain(&existing.previous).collect(),
    };
    for Release { terms: before, .. } in before {
        terms.permissions.extend(before.permissions.clone());
        terms.audit_fields.extend(before.audit_fields.clone());
        terms.share_duplicates |= before.share_duplicates;
    }
    Ok(terms)
}

/// A version may be published again only with the same content. Other terms take `force`.
fn check_republish(same: &Release, release: &Release, force: bool) -> Result<(), Failure> {
    let refuse = |what: &str, remedy: &str| {
        Err(Code::CHANGE_REFUSED
            .because(format!(
                "{} is already published with other {what}",
                same.name()
            ))
            .suggest(remedy))
    };
    if (&same.digest, &same.manifest) != (&release.digest, &release.manifest) {
        refuse(
            "content",
            "A version never changes. Give this one a higher `version` in its manifest.",
        )
    } else if same.terms != release.terms && !force {
        refuse(
            "grants or terms",
            "`sandbox show` has them. Pass --force to replace them.",
        )
    } else {
        Ok(())
    }
}

fn policy_change_note(stable: &Release, release: &Release) -> Option<String> {
    let [old, new] = [stable, release].map(|release| {
        release
            .terms
            .grants
            .policy
            .as_deref()
            .unwrap_or(Path::new("default"))
    });
    (old != new).then(|| {
        format!(
            "Its policy is {}, where that of {} is {}.",
            new.display(),
            stable.version,
            old.display()
        )
    })
}
