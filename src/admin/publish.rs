//! Publishing: a copy of the folder is checked against the versions before it, and then kept. None of
//! the skill's code runs.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use serde_json::json;
use uuid::Uuid;

use super::AdminSession;
use crate::author::{asks, cases};
use crate::base::{clock, text};
use crate::exec;
use crate::manifest::Source;
use crate::manifest::blurb::Blurb;
use crate::manifest::folder::find_manifests;
use crate::manifest::template::Field;
use crate::pipeline::contract;
use crate::policy::{Grants, Terms};
use crate::registry::Skill;
use crate::result::{Code, Failure};
use crate::schema::change::{self, Side};
use crate::store::package::snapshot::{self, Snapshot};
use crate::store::{Aliases, Kind, Record, Release, Shelf, Tx};

const WHAT: &str = "publish";

/// What the operator says with a version.
#[derive(Default)]
pub struct Publication {
    pub grants: Grants,
    pub permissions: BTreeSet<String>,
    pub audit_fields: BTreeSet<String>,
    pub share_duplicates: bool,
    /// Whether to leave out the permissions and audit fields that it would inherit.
    pub afresh: bool,
    pub promote: bool,
    pub force: bool,
}

pub struct Published {
    pub release: Release,
    pub is_stable: bool,
    /// What happened, and then what the operator should know.
    pub notes: Vec<String>,
}

/// A folder in the store.
struct Copy {
    digest: String,
    place: PathBuf,
}

/// What the registry has of the skill already.
#[derive(Default)]
struct Earlier {
    same: Option<Release>,
    stable: Option<Release>,
    /// The highest version below it.
    previous: Option<Release>,
}

impl AdminSession<'_> {
    /// Each manifest at `path`, by itself.
    pub fn publish(
        &self,
        path: &Path,
        publication: &Publication,
    ) -> Result<Vec<Result<Published, Failure>>, Failure> {
        self.require_admin(WHAT)?;
        let manifests = self.on_record(WHAT, None, find_manifests(path))?;
        let shelf = self.store.shelf()?;
        let mut copy = None;
        let mut publish = |manifest: &PathBuf| {
            let source = self.on_record(WHAT, None, Source::read(manifest))?;
            let id = source.manifest.id.to_string();
            self.on_record(
                WHAT,
                Some(&id),
                self.publish_source(source, publication, &shelf, &mut copy),
            )
        };
        Ok(manifests.iter().map(&mut publish).collect())
    }

    /// `copy` is that of its folder, once one of the folder's manifests has needed it.
    fn publish_source(
        &self,
        source: Source,
        publication: &Publication,
        shelf: &Shelf,
        copy: &mut Option<Result<Copy, Failure>>,
    ) -> Result<Published, Failure> {
        let earlier = self.store.read(|tx| Earlier::find(tx, &source))?;
        let like = earlier.stable.as_ref();
        let terms = terms(publication, &earlier)?;
        let mut notes = Vec::from_iter(like.and_then(|stable| self.asks_more(&source, stable)));
        let with_notes = |failure: Failure| match &notes[..] {
            [more] if failure.is(Code::GRANT_REQUIRED) => Failure {
                message: format!("{}. {more}", failure.message),
                ..failure
            },
            _ => failure,
        };
        // The original first, for messages that name it, and for what its symlinks could redirect.
        let loaded = self.load(source, &terms).map_err(with_notes)?;
        let original = &loaded.definition.source;
        let copy = copy
            .get_or_insert_with(|| self.copy(original, shelf.draft()))
            .as_mut()
            .map_err(|failure| failure.clone())?;
        let name = original.path.file_name().and_then(|name| name.to_str());
        let name =
            name.ok_or_else(|| Code::INVALID_MANIFEST.because("the manifest's name is not UTF-8"))?;
        let skill = self.load(Source::read(&copy.place.join(name))?, &terms)?;
        if !skill.definition.source.is_same(&original) {
            return Err(
                Code::CHANGE_REFUSED.because("the manifest changed while it was being copied")
            );
        }
        let manifest = &skill.definition.source.manifest;
        let release = Release {
            skill_id: skill.id().into(),
            version: manifest.version.0.clone(),
            digest: copy.digest.clone(),
            manifest: name.into(),
            description: Blurb::description(manifest),
            permissions: manifest
                .permissions
                .iter()
                .chain(&terms.permissions)
                .cloned()
                .collect(),
            blurb: Blurb::of(manifest),
            probed: manifest.health.probe.is_some(),
            published: earlier
                .same
                .as_ref()
                .map_or_else(clock::now, |same| same.published),
            deprecated: earlier.same.as_ref().is_some_and(|same| same.deprecated),
            terms,
        };
        let breaks = match &earlier.same {
            Some(same) => check_again(same, &release, publication.force).map(|()| Vec::new())?,
            None => self.check_callers(&skill, &earlier, publication.force)?,
        };
        notes.extend(
            breaks
                .iter()
                .map(|broken| format!("It breaks callers: {broken}.")),
        );
        notes.extend(like.and_then(|stable| other_policy(stable, &release)));
        notes.extend(
            (skill.definition.granted.state && self.store.is_shared())
                .then(|| "Each node has its own $SKILL_STATE.".into()),
        );
        drop(skill);

        if copy.place == shelf.draft() {
            copy.place = shelf.keep_draft(&copy.digest)?;
        }
        let is_new = earlier.same.as_ref() != Some(&release);
        let (is_stable, standing) = self.store.write_durably(|tx| {
            tx.lock("registry", "")?;
            if tx.release(&release.skill_id, &release.version)? != earlier.same {
                return Err(Code::CHANGE_REFUSED
                    .because(format!(
                        "{} was published or changed elsewhere meanwhile",
                        release.name()
                    ))
                    .suggest("Try again."));
            }
            tx.share(&release.digest)?;
            if is_new {
                tx.set_release(&release)?;
                tx.append(self.publish_record(&release, &breaks))?;
            }
            self.place(tx, &release, publication.promote)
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
                standing,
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
        let grants = Grants::new().over(terms, host.config()?.skills.get(&source.manifest.id));
        Skill::load(source, &grants, host)
    }

    fn copy(&self, source: &Source, place: PathBuf) -> Result<Copy, Failure> {
        let private: Vec<_> = self
            .supervisor
            .host
            .private_folders()
            .iter()
            .map(|path| exec::resolve(path))
            .collect();
        let copied =
            Snapshot::survey(&source.folder, &private).and_then(|snapshot| snapshot.copy(&place));
        let copied = copied.and_then(|()| {
            Ok(Copy {
                digest: snapshot::digest(&place)?,
                place,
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

    fn asks_more(&self, source: &Source, stable: &Release) -> Option<String> {
        let old = self.source(stable).ok()?;
        let more = asks::more(&old.manifest, &source.manifest);
        (!more.is_empty())
            .then(|| format!("Beyond {}, it asks to {}.", stable.version, more.join("; ")))
    }

    /// What it would break for the callers of `stable`, and of the version before it.
    fn check_callers(
        &self,
        skill: &Skill,
        earlier: &Earlier,
        force: bool,
    ) -> Result<Vec<String>, Failure> {
        let version = &skill.definition.source.manifest.version.0;
        let mut breaks = Vec::new();
        let mut olds: Vec<_> = earlier.stable.iter().chain(&earlier.previous).collect();
        olds.dedup();
        for old in olds
            .into_iter()
            .filter(|old| old.version.major == version.major && old.version < *version)
        {
            let found = self.source(old).and_then(|old| broken(&old, skill));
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

    fn publish_record(&self, release: &Release, breaks: &[String]) -> Record {
        let terms = &release.terms;
        let details = json!({
            "grants": terms.grants.flags(),
            "permissions": release.permissions,
            "audit_fields": terms.audit_fields,
            "share_duplicates": terms.share_duplicates,
            "forced": !breaks.is_empty(),
        });
        Record {
            digest: Some(release.digest.clone()),
            ..self
                .record(Kind::Publish)
                .about(&release.skill_id, &release.version)
                .with(details)
        }
    }

    /// Returns whether it is `stable`, and that in words.
    fn place(&self, tx: &Tx, release: &Release, promote: bool) -> Result<(bool, String), Failure> {
        let id = &release.skill_id;
        let version = &release.version;
        let first = || Aliases {
            lineage: Uuid::new_v4().to_string(),
            stable: version.clone(),
            former: Vec::new(),
            canary: None,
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

impl Earlier {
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

/// What guards a skill passes from one version to the next. What it was given does not: anyone can
/// write its id in a manifest.
fn terms(publication: &Publication, earlier: &Earlier) -> Result<Terms, Failure> {
    let invalid = |message| Code::INVALID_CONFIG.because(message);
    let mut terms = publication.grants.pin().map_err(invalid)?;
    for name in &publication.audit_fields {
        Field::try_from(name.clone()).map_err(invalid)?;
    }
    (terms.permissions, terms.audit_fields) = (
        publication.permissions.clone(),
        publication.audit_fields.clone(),
    );
    terms.share_duplicates = publication.share_duplicates;
    let before = match &earlier.same {
        _ if publication.afresh => vec![],
        Some(same) => vec![same],
        None => earlier.stable.iter().chain(&earlier.previous).collect(),
    };
    for Release { terms: before, .. } in before {
        terms.permissions.extend(before.permissions.clone());
        terms.audit_fields.extend(before.audit_fields.clone());
        terms.share_duplicates |= before.share_duplicates;
    }
    Ok(terms)
}

fn check_again(same: &Release, release: &Release, force: bool) -> Result<(), Failure> {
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

fn other_policy(stable: &Release, release: &Release) -> Option<String> {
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

fn broken(old: &Source, new: &Skill) -> Result<Vec<String>, Failure> {
    let old_input = old.input_schema()?;
    let mut breaks = change::breaks(
        Side::Input,
        old_input.as_ref(),
        new.definition.input.as_ref(),
    );
    breaks.extend(change::breaks(
        Side::Output,
        old.output_schema()?.as_ref(),
        new.definition.output.as_ref(),
    ));
    if old.manifest.output.format != new.definition.source.manifest.output.format {
        breaks.push("the output has another format".into());
    }
    // Cases that cannot be read promised nothing.
    for case in cases::read(old)
        .unwrap_or_default()
        .into_iter()
        .filter(|case| !case.expected.may_be_refused())
    {
        let Ok(input) = contract::parse_input(case.input.as_bytes()) else {
            continue;
        };
        let was_valid = || {
            let mut input = input.clone();
            !old.manifest.input.files.is_empty()
                || old_input.as_ref().is_none_or(|schema| {
                    schema.fill_defaults(&mut input).is_ok() && schema.check(&input).is_ok()
                })
        };
        if let Err(refusal) = contract::conform(new, &[], input.clone())
            && was_valid()
        {
            breaks.push(format!(
                "the test {:?} is refused ({})",
                text::shorten(&case.name, 80),
                text::shorten(&refusal.message, 200)
            ));
        }
    }
    Ok(breaks)
}
